"""Sampling a map along a grid of points, as a spatial transformer does."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    Call,
    Param,
    Sample,
    ShapeError,
    kernel,
    parallel_for,
    register,
)
from ophost_ops.common.bilinear import zero_padded_neighbours
from ophost_ops.vision.sampling.maps import MapOp, check_maps

_POINTS = 256  # located at a time, and then used on each channel
_CHANNELS = 16  # of the data's gradient in a task, which has to locate all points for them

# Kernels take planes and grids flat: (N, C, pixels) and (N, 2, points).
# A located point's `factors` are its weights (top, bottom, left, right), then its slopes likewise.


@kernel(inline=True)
def _locate(
    grid: Array, image: int, start: int, extents: tuple[int, int], places: Array, factors: Array
) -> int:
    """Locate the points of a block that touch the map, and count them.

    A row of `places` is the point's number, then its four pixels in reading order.
    """
    real, (height, width), count = factors.dtype.type, extents, 0
    y_scale, x_scale = real((height - 1) / 2), real((width - 1) / 2)
    for point in range(start, min(start + _POINTS, grid.shape[2])):
        x = zero_padded_neighbours((grid[image, 0, point] + real(1)) * x_scale, width)
        y = zero_padded_neighbours((grid[image, 1, point] + real(1)) * y_scale, height)
        places[count, 0] = point
        places[count, 1], places[count, 2] = y.low * width + x.low, y.low * width + x.high
        places[count, 3], places[count, 4] = y.high * width + x.low, y.high * width + x.high
        factors[count, 0], factors[count, 1] = y.low_weight, y.high_weight
        factors[count, 2], factors[count, 3] = x.low_weight, x.high_weight
        factors[count, 4], factors[count, 5] = y.low_slope * y_scale, y.high_slope * y_scale
        factors[count, 6], factors[count, 7] = x.low_slope * x_scale, x.high_slope * x_scale
        count += x.inside & y.inside
    return count


@kernel(inline=True, fastmath={"contract"})
def _blend(plane: Array, places: Array, factors: Array, k: int, y: int, x: int) -> Any:
    """Point `k`'s four pixels, by the pairs of factors that start at columns `y` and `x`."""
    top = factors[k, x] * plane[places[k, 1]] + factors[k, x + 1] * plane[places[k, 2]]
    bottom = factors[k, x] * plane[places[k, 3]] + factors[k, x + 1] * plane[places[k, 4]]
    return factors[k, y] * top + factors[k, y + 1] * bottom


@kernel(inline=True)
def _tables(like: Array) -> tuple[Array, Array]:
    return np.empty((_POINTS, 5), np.uint32), np.empty((_POINTS, 8), like.dtype)


@kernel
def _sample_block(
    task: int, blocks: int, data: Array, grid: Array, extents: tuple[int, int], out: Array
) -> None:
    image, start = task // blocks, task % blocks * _POINTS
    places, factors = _tables(out)
    count = _locate(grid, image, start, extents, places, factors)
    end = min(start + _POINTS, grid.shape[2])
    for channel in range(data.shape[1]):
        plane, samples = data[image, channel], out[image, channel]
        if count < end - start:
            for point in range(start, end):
                samples[point] = 0
        for k in range(count):
            samples[places[k, 0]] = _blend(plane, places, factors, k, 0, 2)


@kernel
def _sample(data: Array, grid: Array, extents: tuple[int, int], out: Array) -> None:
    blocks = -(-grid.shape[2] // _POINTS)
    arguments = (blocks, data, grid, extents, out)
    parallel_for(_sample_block, len(data) * blocks, arguments, work=8 * out.size)


@kernel
def _grid_gradient_block(
    task: int,
    blocks: int,
    grad: Array,
    data: Array,
    grid: Array,
    extents: tuple[int, int],
    d_grid: Array,
) -> None:
    image, start = task // blocks, task % blocks * _POINTS
    places, factors = _tables(d_grid)
    count = _locate(grid, image, start, extents, places, factors)
    d_x, d_y = d_grid[image, 0], d_grid[image, 1]
    for point in range(start, min(start + _POINTS, grid.shape[2])):
        d_x[point] = d_y[point] = 0
    for channel in range(data.shape[1]):
        plane, incoming = data[image, channel], grad[image, channel]
        for k in range(count):
            at = places[k, 0]
            d_x[at] += incoming[at] * _blend(plane, places, factors, k, 0, 6)
            d_y[at] += incoming[at] * _blend(plane, places, factors, k, 4, 2)


@kernel
def _grid_gradient(
    grad: Array, data: Array, grid: Array, extents: tuple[int, int], d_grid: Array
) -> None:
    blocks = -(-grid.shape[2] // _POINTS)
    arguments = (blocks, grad, data, grid, extents, d_grid)
    parallel_for(_grid_gradient_block, len(data) * blocks, arguments, work=16 * grad.size)


@kernel(fastmath={"contract"})
def _data_gradient_planes(
    task: int, groups: int, grad: Array, grid: Array, extents: tuple[int, int], d_data: Array
) -> None:
    # Split by channels, not by points: any two points may touch the same pixel.
    image, first = task // groups, task % groups * _CHANNELS
    end = min(first + _CHANNELS, grad.shape[1])
    places, factors = _tables(d_data)
    for channel in range(first, end):
        for pixel in range(d_data.shape[2]):
            d_data[image, channel, pixel] = 0
    for start in range(0, grid.shape[2], _POINTS):
        count = _locate(grid, image, start, extents, places, factors)
        for channel in range(first, end):
            plane, incoming = d_data[image, channel], grad[image, channel]
            for k in range(count):
                top = incoming[places[k, 0]] * factors[k, 0]
                bottom = incoming[places[k, 0]] * factors[k, 1]
                plane[places[k, 1]] += top * factors[k, 2]
                plane[places[k, 2]] += top * factors[k, 3]
                plane[places[k, 3]] += bottom * factors[k, 2]
                plane[places[k, 4]] += bottom * factors[k, 3]


@kernel
def _data_gradient(grad: Array, grid: Array, extents: tuple[int, int], d_data: Array) -> None:
    groups = -(-grad.shape[1] // _CHANNELS)
    arguments = (groups, grad, grid, extents, d_data)
    work = 8 * grad.size + d_data.size
    parallel_for(_data_gradient_planes, len(grad) * groups, arguments, work=work)


def _flat(maps: Array) -> Array:
    images, channels, height, width = maps.shape
    return maps.reshape(images, channels, height * width)


@register("BilinearSampler")
class BilinearSampler(MapOp):
    """Sample (N, C, H, W) data at the points of a grid (N, 2, h, w), giving (N, C, h, w).

    The grid holds x, then y. -1 is the centre of the first pixel and 1 that of the last. Pixels off
    the map count as 0, and a point that is NaN gives 0. `GridGenerator` makes such grids.

    >>> row, grid = nd.array([[[[2, 4]]]]), nd.array([[[[-1, 0, 2]], [[0, 0, 0]]]])
    >>> nd.BilinearSampler(row, grid).asnumpy().tolist()
    [[[[2.0, 3.0, 2.0]]]]
    """

    cudnn_off: Annotated[bool | None, Param("Changes nothing.")] = None
    arguments = ("data", "grid")

    def infer_shape(self, in_shape: Any) -> Any:
        data, grid = in_shape
        check_maps("data", data)
        check_maps("grid", grid)
        if min(data[2:]) < 1:
            raise ShapeError(f"data should have pixels to sample, but is {data}")
        return [data, (data[0], 2, *grid[2:])], [(*data[:2], *grid[2:])], []

    def forward(self, data: Array, grid: Array, *, call: Call) -> Array:
        out = call.output()
        _sample(_flat(data), _flat(grid), data.shape[2:], _flat(out))
        return out

    def backward(self, grad: Array, data: Array, grid: Array, *, call: Call) -> Any:
        d_data = d_grid = None
        if call.wants(0):
            d_data = call.gradient(0)
            _data_gradient(_flat(grad), _flat(grid), data.shape[2:], _flat(d_data))
        if call.wants(1):
            d_grid = call.gradient(1)
            _grid_gradient(_flat(grad), _flat(data), _flat(grid), data.shape[2:], _flat(d_grid))
        return d_data, d_grid

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, grid = rng.normal(size=(3, 4, 5, 8)), rng.uniform(-1.6, 1.6, size=(3, 2, 6, 7))
        yield Sample("partly outside", [data, grid])
        yield Sample("no points", [data, grid[:, :, :0]])
        yield Sample("other batch", [data, grid[:2]], raises=ShapeError)
