"""Region pooling over whole pixels: the maximum of Fast R-CNN, and the mean of R-FCN."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, Param, Sample, Shape, ShapeError, kernel, parallel_for, register
from ophost_ops.vision.sampling.region_op import (
    MAX,
    MAX_GRADIENT,
    Geometry,
    Grid,
    PooledShape,
    RegionOp,
    SpatialScale,
    check_channels,
    sample_regions,
)
from ophost_ops.vision.sampling.taps import (
    corners,
    is_usable,
    round_half_away,
    rounded_span,
    set_range,
    shared_run,
)


@kernel(inline=True)
def _max_bin(first: Any, last: Any, scale: Any, index: int, bins: int) -> tuple[Any, Any]:
    real = type(scale)
    start = round_half_away(first * scale)
    size = max(round_half_away(last * scale) - start + real(1), real(1)) / real(bins)
    return start + np.floor(real(index) * size), start + np.ceil(real(index + 1) * size)


@kernel(inline=True)
def _mean_bin(first: Any, last: Any, scale: Any, index: int, bins: int) -> tuple[Any, Any]:
    real = type(scale)
    start, side = rounded_span(first, last, scale, real(0))
    size = side / real(bins)
    return np.floor(real(index) * size + start), np.ceil(real(index + 1) * size + start)


@kernel
def _fill_run(
    run: int,
    pixels: Array,
    weights: Array,
    room: int,
    rois: Array,
    images: int,
    extents: tuple[int, int],
    bins: tuple[int, int],
    scale: Any,
    takes_max: bool,
) -> None:
    axis, index = shared_run(run, bins)
    for region in range(len(rois)):
        at = (run * len(rois) + region) * (room + 1)
        pixels[at] = 0
        if is_usable(rois, region, images):
            first, last = corners(rois, region, axis)
            if takes_max:
                start, end = _max_bin(first, last, scale, index, bins[axis])
            else:
                start, end = _mean_bin(first, last, scale, index, bins[axis])
            set_range(pixels, weights, at, room, start, end, extents[axis])


@kernel
def _fill(pixels: Array, weights: Array, *arguments: Any) -> None:
    tables = (pixels.ravel(), weights.ravel(), pixels.shape[2] - 1)
    parallel_for(_fill_run, len(pixels), tables + arguments, work=4 * pixels.size)


class _WholePixels(RegionOp):
    def fill(self, geometry: Geometry, pixels: Array, weights: Array, rois: Array) -> None:
        where = (geometry.images, geometry.extents, geometry.grid.bins, geometry.scale)
        _fill(pixels, weights, rois, *where, self.operation == MAX)


@register("ROIPooling")
class ROIPooling(_WholePixels):
    """The largest pixel in each bin of each region.

    `rois` holds rows `(image, x1, y1, x2, y2)` and gets no gradient. Corners are scaled, then
    rounded with halves away from zero, and both belong to the region. A bin is widened to whole
    pixels, so bins may overlap. The first of equal maxima takes the gradient; NaN never wins.

    A bin off the map gives 0. So does a region whose image is not in the batch, or with a
    coordinate that is NaN or beyond 1e18.

    >>> ramp, box = nd.array(np.arange(16).reshape(1, 1, 4, 4)), nd.array([[0, 0, 0, 3, 3]])
    >>> nd.ROIPooling(ramp, box, (2, 2), 1.0).asnumpy().tolist()
    [[[[5.0, 7.0], [13.0, 15.0]]]]
    """

    pooled_size: PooledShape
    spatial_scale: SpatialScale
    ignores_strays = True
    operation = MAX

    def grid(self, in_shapes: list[Shape]) -> Grid:
        return Grid(self.pooled_size)

    # Finding the maxima again costs less than writing their places out and reading them back.
    def backward(self, grad: Array, rois: Array, data: Array, *, call: Call) -> Any:  # type: ignore[override]
        return self.map_gradient(MAX_GRADIENT, grad, data, call, rois), None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, rois = rng.normal(size=(2, 11, 7, 9)), sample_regions()
        usual = {"pooled_size": (3, 2), "spatial_scale": 0.5}
        yield Sample("many channels", [data, rois], usual)
        yield Sample("image past the batch", [data[:1, :3], rois], usual)
        yield Sample("no regions", [data, rois[:0]], usual)
        yield Sample("no batch axis", [data[0], rois], usual, raises=ShapeError)


@register("_contrib_PSROIPooling")
class PSROIPooling(_WholePixels):
    """The mean of each bin of each region, where each group of bins reads its own channels.

    With `G` groups and `P` bins along a side, bin `(i, j)` of output `c` reads channel
    `(c * G + i * G // P) * G + j * G // P`. `rois` holds rows `(image, x1, y1, x2, y2)` and gets no
    gradient. A side runs from `round(x1)` to `round(x2) + 1`, both then scaled, and a bin is
    widened to whole pixels.

    A bin off the map gives 0. So does a negative image index, or a coordinate that is NaN or
    beyond 1e18. An index past the batch is an error.

    >>> data, box = nd.array(np.arange(16).reshape(1, 4, 2, 2)), nd.array([[0, 0, 0, 1, 1]])
    >>> nd.contrib.PSROIPooling(data, box, 1.0, output_dim=1, pooled_size=2).asnumpy().tolist()
    [[[[0.0, 5.0], [10.0, 15.0]]]]
    """

    spatial_scale: SpatialScale
    output_dim: Annotated[int, Param("The channels of the output.", min=1)]
    pooled_size: Annotated[int, Param("The bins along a region's side.", min=1)]
    group_size: Annotated[int, Param("The groups along a side; 0 means pooled_size.", min=0)] = 0

    def grid(self, in_shapes: list[Shape]) -> Grid:
        groups = self.group_size or self.pooled_size
        check_channels(in_shapes[0], self.output_dim, groups)
        return Grid((self.pooled_size, self.pooled_size), (groups, groups))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, rois = rng.normal(size=(2, 36, 7, 9)), sample_regions()
        usual = {"spatial_scale": 0.5, "output_dim": 4, "pooled_size": 3}
        yield Sample("a group for each bin", [data, rois], usual)
        yield Sample("fewer groups", [data, rois], usual | {"output_dim": 9, "group_size": 2})
        yield Sample("no regions", [data, rois[:0]], usual)
        yield Sample("too few channels", [data[:, 1:], rois], usual, raises=ShapeError)
