"""Convolution with one filter for each channel, computed directly.

A padded plane of the images is split by the remainder of each coordinate over its stride, into
grids of one shape. The features get a grid of that shape too. A tap then reads one grid at a
constant distance from the feature that it serves. So whatever the rank, stride and dilation, it is
one long loop over contiguous memory, at the price of a few useless results between the lines.
"""

import math
from typing import Any

import numpy as np

from ophost import Array, Call, Shape, kernel, parallel_for
from ophost_ops.common.window import Window
from ophost_ops.nn.convolution_columns import ColumnConvolution

_TASK_CELLS = 16384
_MOST_CELLS = 2**23
_VECTORS = 32  # loops are lengthened to a multiple of this, so that they have no scalar tail

# How to move a plane to or from a buffer: rows of (first pixel, first cell, count); pixel step.
Runs = tuple[Array, int]
# Where each tap is in the weight and in the buffer. Those of result grid `g` are at
# `bounds[g] : bounds[g + 1]`.
Taps = tuple[Array, Array, Array]
# The runs of the source, the size of its buffer, the taps, a result grid's size, the result's runs.
Route = tuple[Runs, int, Taps, int, Runs]


@kernel(inline=True)
def _to_buffer(plane: Array, pixel: Any, buffer: Array, cell: Any) -> None:
    buffer[cell] = plane[pixel]


@kernel(inline=True)
def _to_plane(plane: Array, pixel: Any, buffer: Array, cell: Any) -> None:
    plane[pixel] = buffer[cell]


def _mover(transfer: Any) -> Any:
    def move(plane: Array, buffer: Array, runs: Runs) -> None:
        table, step = runs
        for run in range(len(table)):
            pixel, cell, count = table[run, 0], table[run, 1], table[run, 2]
            # Constant steps let the compiler use vectors.
            if step == 1:
                for i in range(count):
                    transfer(plane, pixel + i, buffer, cell + i)
            elif step == 2:
                for i in range(count):
                    transfer(plane, pixel + i + i, buffer, cell + i)
            else:
                for i in range(count):
                    transfer(plane, pixel + i * np.uint64(step), buffer, cell + i)

    return kernel(move)


_pack, _unpack = _mover(_to_buffer), _mover(_to_plane)


@kernel(inline=True)
def _three(weights: Array, taps: Taps, first: int) -> Any:
    """Three taps as a tuple, which stays in registers."""
    w, at = taps[0][first:], taps[1][first:]
    return weights[w[0]], at[0], weights[w[1]], at[1], weights[w[2]], at[2]


@kernel(inline=True, fastmath={"contract"})
def _add_three(total: float, source: Array, i: Any, three: Any) -> Any:
    w0, at0, w1, at1, w2, at2 = three
    return total + w0 * source[at0 + i] + w1 * source[at1 + i] + w2 * source[at2 + i]


@kernel(fastmath={"contract"})
def _add_taps(source: Array, weights: Array, taps: Taps, grid: int, out: Array) -> None:
    tap, stop, count = taps[2][grid], taps[2][grid + 1], np.uint64(len(out))
    while tap + 9 <= stop:
        a, b = _three(weights, taps, tap), _three(weights, taps, tap + 3)
        c = _three(weights, taps, tap + 6)
        for i in range(count):
            total = _add_three(_add_three(out[i], source, i, a), source, i, b)
            out[i] = _add_three(total, source, i, c)
        tap += 9
    while tap + 3 <= stop:
        a = _three(weights, taps, tap)
        for i in range(count):
            out[i] = _add_three(out[i], source, i, a)
        tap += 3
    for last in range(tap, stop):
        weight, at = weights[taps[0][last]], taps[1][last]
        for i in range(count):
            out[i] += weight * source[at + i]


@kernel
def _filter_planes(
    task: int, planes: Array, weight: Array, bias: Array, out: Array, route: Route, share: int
) -> None:
    source_runs, source_size, taps, grid_size, result_runs = route
    grids = len(taps[2]) - 1
    source, result = np.zeros(source_size, out.dtype), np.empty(grids * grid_size, out.dtype)
    for plane in range(task * share, min((task + 1) * share, len(planes))):
        channel = plane % len(weight)
        _pack(planes[plane], source, source_runs)
        result.fill(bias[channel])
        for grid in range(grids):
            part = result[grid * grid_size : (grid + 1) * grid_size]
            _add_taps(source, weight[channel], taps, grid, part)
        _unpack(out[plane], result, result_runs)


@kernel
def _filter(planes: Array, weight: Array, bias: Array, out: Array, route: Route) -> None:
    # Several planes share a task's buffers, whose padding is zeroed once.
    share = max(min(8, len(planes) // 16), _TASK_CELLS // route[1], 1)
    arguments, work = (planes, weight, bias, out, route, share), len(planes) * route[1] * 4
    parallel_for(_filter_planes, -(-len(planes) // share), arguments, work=work)


@kernel(fastmath={"contract", "reassoc"})
def _add_products(source: Array, factors: Array, offsets: Array, totals: Array) -> None:
    """Add to each tap's total the sum of the factors times what the tap reads."""
    last, zero = len(offsets) - 1, factors.dtype.type(0)
    for tap in range(0, last + 1, 3):  # `totals` has room for the surplus of the last three
        at0, at1, at2 = offsets[tap], offsets[min(tap + 1, last)], offsets[min(tap + 2, last)]
        sum0 = sum1 = sum2 = zero
        for i in range(np.uint64(len(factors))):
            sum0 += factors[i] * source[at0 + i]
            sum1 += factors[i] * source[at1 + i]
            sum2 += factors[i] * source[at2 + i]
        totals[tap] += sum0
        totals[tap + 1] += sum1
        totals[tap + 2] += sum2


@kernel
def _correlate_channel(
    channel: int, images: Array, features: Array, weight: Array, route: Route
) -> None:
    image_runs, image_size, taps, grid_size, feature_runs = route
    source, factors = np.zeros(image_size, weight.dtype), np.zeros(grid_size, weight.dtype)
    totals = np.zeros(weight.shape[1] + 2)
    for plane in range(channel, len(images), len(weight)):
        _pack(images[plane], source, image_runs)
        _pack(features[plane], factors, feature_runs)
        _add_products(source, factors, taps[1], totals)
    for tap in range(weight.shape[1]):
        weight[channel, tap] = totals[tap]


@kernel
def _correlate(images: Array, features: Array, weight: Array, route: Route) -> None:
    arguments = (images, features, weight, route)
    parallel_for(_correlate_channel, len(weight), arguments, work=len(images) * route[1] * 4)


def _grid_shape(window: Window) -> Shape:
    axes = zip(window.extents, window.pad, window.stride, strict=True)
    return tuple(-(-(extent + 2 * pad) // stride) for extent, pad, stride in axes)


def _cells(coordinates: Any, stride: Shape, grid: Shape, grid_size: int) -> Array:
    """Where the points with these coordinates, an array for each axis, are in a buffer."""
    places, remainders = zip(*map(np.divmod, coordinates, stride), strict=True)
    which = np.ravel_multi_index(remainders, stride)
    return np.asarray(which * grid_size + np.ravel_multi_index(places, grid))


def _runs(extents: Shape, pad: Shape, stride: Shape, grid: Shape, grid_size: int) -> Runs:
    """Each line of a plane gives a run to each grid of its last axis."""
    starts = np.indices((*extents[:-1], min(stride[-1], extents[-1]))).reshape(len(extents), -1)
    cells = _cells(starts + np.array(pad)[:, None], stride, grid, grid_size)
    counts = -((starts[-1] - extents[-1]) // stride[-1])
    table = np.stack([np.ravel_multi_index(tuple(starts), extents), cells, counts], axis=1)
    return table.astype(np.uint64), stride[-1]


class DepthwiseConvolution:
    """Has the methods of `ColumnConvolution`, for as many groups as channels and filters.

    Going backwards it multiplies by the zeros between the lines, which would turn an infinity into
    NaN where none belongs. Such calls go to `general`.
    """

    is_last = False

    @staticmethod
    def suits(window: Window) -> bool:
        """False if the buffers would be huge, or far larger than the planes."""
        cells = math.prod(_grid_shape(window)) * math.prod(window.stride)
        return cells <= min(4 * (math.prod(window.extents) + window.positions) + 256, _MOST_CELLS)

    def __init__(
        self, window: Window, channels: int, dtype: Any, general: ColumnConvolution
    ) -> None:
        self._general = general
        grid, stride, rank = _grid_shape(window), window.stride, len(window.kernel)
        size, grids = -(-math.prod(grid) // _VECTORS) * _VECTORS, math.prod(stride)
        image_runs = _runs(window.extents, window.pad, stride, grid, size)
        feature_runs = _runs(window.out, (0,) * rank, (1,) * rank, grid, size)
        reach = np.indices(window.kernel).reshape(rank, -1) * np.array(window.dilate)[:, None]
        offsets = _cells(reach, stride, grid, size)
        grid_of_tap, shifts = np.divmod(offsets, size)
        margin = int(shifts.max())

        taps = np.arange(window.taps), offsets.astype(np.uint64), np.array([0, window.taps])
        used = -(-int(feature_runs[0][-1, 1:].sum()) // _VECTORS) * _VECTORS
        self._forward: Route = image_runs, grids * size + margin, taps, used, feature_runs

        # The other way, each grid of the images gathers from the features behind it.
        order = np.argsort(grid_of_tap, kind="stable")
        bounds = np.searchsorted(grid_of_tap[order], np.arange(grids + 1))
        taps = order, (margin - shifts[order]).astype(np.uint64), bounds
        moved_runs = feature_runs[0] + np.array([0, margin, 0], np.uint64), 1
        self._backward: Route = moved_runs, size + margin, taps, size, image_runs

        self._pixels, self._positions = math.prod(window.extents), window.positions
        self._no_bias = np.zeros(channels, dtype)
        self._no_bias.setflags(write=False)  # as a bias is, so that one compiled kernel takes both

    def _filter(
        self, planes: Array, weight: Array, bias: Array | None, out: Array, route: Route
    ) -> None:
        bias = self._no_bias if bias is None else bias
        _filter(planes, weight.reshape(len(bias), -1), bias, out, route)

    def to_features(
        self, images: Array, weight: Array, bias: Array | None, features: Array, call: Call
    ) -> None:
        images, features = images.reshape(-1, self._pixels), features.reshape(-1, self._positions)
        self._filter(images, weight, bias, features, self._forward)

    def to_images(
        self, features: Array, weight: Array, bias: Array | None, images: Array, call: Call
    ) -> None:
        if not np.isfinite(weight).all():
            self._general.to_images(features, weight, bias, images, call)
            return
        images, features = images.reshape(-1, self._pixels), features.reshape(-1, self._positions)
        self._filter(features, weight, bias, images, self._backward)

    def to_weight(self, images: Array, features: Array, weight: Array, call: Call) -> None:
        planes = images.reshape(-1, self._pixels), features.reshape(-1, self._positions)
        _correlate(*planes, weight.reshape(len(weight), -1), self._forward)
        if np.isnan(weight).any():
            self._general.to_weight(images, features, weight, call)
