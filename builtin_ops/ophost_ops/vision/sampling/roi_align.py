"""Region pooling by bilinear samples, from Mask R-CNN."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from ophost import (
    Array,
    BoundsError,
    Param,
    Sample,
    Shape,
    ShapeError,
    kernel,
    parallel_for,
    register,
)
from ophost_ops.common.bilinear import roi_align_neighbours
from ophost_ops.vision.sampling.region_op import (
    MOST_SAMPLES,
    Geometry,
    Grid,
    PooledShape,
    RegionOp,
    SpatialScale,
    sample_regions,
)
from ophost_ops.vision.sampling.taps import add_tap, corners, is_usable, shared_run


@kernel(inline=True)
def _samples_near_map(edge: Any, size: Any, samples: Any, extent: int) -> tuple[float, int]:
    """The first of a bin's samples that may count, and how many may.

    A huge bin has as many samples as pixels, but all that count lie within a pixel of the map.
    """
    if samples <= MOST_SAMPLES:
        return 0.0, int(samples)
    spacing = np.float64(size) / samples
    first = min(max(np.floor((-2 - np.float64(edge)) / spacing), 0.0), np.float64(samples))
    return first, int(min(samples - first, (extent + 4) / spacing))


class BinSamples(NamedTuple):
    """The evenly spaced samples of one bin, along one axis."""

    edge: Any
    size: Any
    total: Any  # how many there are, as a float
    share: Any  # the weight of each
    skipped: float  # those before the first that may count
    length: int  # those that may count


@kernel(inline=True)
def bin_samples(
    first: Any, last: Any, scale: Any, index: int, bins: int, extent: int, ratio: int, aligned: bool
) -> BinSamples:
    """For a region's side from `first` to `last`. Any device can compile it."""
    real = type(scale)
    shift = real(0.5 if aligned else 0)
    start = first * scale - shift
    side = (last * scale - shift) - start
    size = (side if aligned else max(side, real(1))) / real(bins)
    total = real(ratio) if ratio > 0 else max(np.ceil(size), real(0))
    edge = start + real(index) * size
    if size < 0:  # a reversed bin has the same samples, and taps must rise
        edge, size = edge + size, -size
    skipped, length = _samples_near_map(edge, size, total, extent)
    return BinSamples(edge, size, total, real(1) / total, skipped, length)


@kernel(inline=True)
def sample_position(samples: BinSamples, index: int) -> Any:
    real = type(samples.edge)
    return samples.edge + real(samples.skipped + index + 0.5) * samples.size / samples.total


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
    ratio: int,
    aligned: bool,
) -> None:
    axis, index = shared_run(run, bins)
    extent = extents[axis]
    for region in range(len(rois)):
        at = (run * len(rois) + region) * (room + 1)
        pixels[at] = 0
        if not is_usable(rois, region, images):
            continue
        first, last = corners(rois, region, axis)
        samples = bin_samples(first, last, scale, index, bins[axis], extent, ratio, aligned)
        for sample in range(samples.length):
            near = roi_align_neighbours(sample_position(samples, sample), extent)
            if near.inside:
                add_tap(pixels, weights, at, room, near.low, near.low_weight * samples.share)
                add_tap(pixels, weights, at, room, near.high, near.high_weight * samples.share)


@kernel
def _fill(pixels: Array, weights: Array, *arguments: Any) -> None:
    tables = (pixels.ravel(), weights.ravel(), pixels.shape[2] - 1)
    parallel_for(_fill_run, len(pixels), tables + arguments, work=8 * pixels.size)


@register("_contrib_ROIAlign")
class ROIAlign(RegionOp):
    """Average evenly spaced bilinear samples in each bin of each region.

    `rois` holds rows `(image, x1, y1, x2, y2)` and gets no gradient. Nothing is rounded, and a
    side is `x2 - x1`, with no +1. A sample more than a pixel before the first pixel or after the
    last counts as 0; a nearer one reads the border.

    A negative image index marks padding, and gives zeros. So does a coordinate that is NaN or
    beyond 1e18. An index past the batch is an error.

    >>> ramp, box = nd.array(np.arange(16).reshape(1, 1, 4, 4)), nd.array([[0, 0, 0, 3, 3]])
    >>> nd.contrib.ROIAlign(ramp, box, (2, 2), 1.0, sample_ratio=2).asnumpy().tolist()
    [[[[3.75, 5.25], [9.75, 11.25]]]]
    """

    pooled_size: PooledShape
    spatial_scale: SpatialScale
    sample_ratio: Annotated[
        int,
        Param(
            "Samples along a bin's side; if not positive, its size rounded up.", max=MOST_SAMPLES
        ),
    ] = -1
    position_sensitive: Annotated[
        bool, Param("Bin `b` of output `c` reads channel `c * all bins + b`.")
    ] = False
    aligned: Annotated[
        bool, Param("Move regions back by half a pixel, and let them be smaller than one.")
    ] = False

    def grid(self, in_shapes: list[Shape]) -> Grid:
        cells = self.pooled_size if self.position_sensitive else (1, 1)
        if in_shapes[0][1] % (cells[0] * cells[1]):
            raise ShapeError(
                f"with position_sensitive, data's channels should be a multiple of the "
                f"{cells[0]} x {cells[1]} bins, but data is {in_shapes[0]}"
            )
        return Grid(self.pooled_size, cells, max(self.sample_ratio, 0))

    def fill(self, geometry: Geometry, pixels: Array, weights: Array, rois: Array) -> None:
        where = (geometry.images, geometry.extents, self.pooled_size, geometry.scale)
        _fill(pixels, weights, rois, *where, self.sample_ratio, self.aligned)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, rois = rng.normal(size=(2, 18, 7, 9)), sample_regions()
        usual = {"pooled_size": (3, 2), "spatial_scale": 0.5}
        yield Sample("adaptive", [data, rois], usual)
        yield Sample("aligned", [data[:, :3], rois], usual | {"sample_ratio": 2, "aligned": True})
        yield Sample("position sensitive", [data, rois], usual | {"position_sensitive": True})
        yield Sample("no regions", [data, rois[:0]], usual)
        yield Sample("four columns", [data, rois[:, 1:]], usual, raises=ShapeError)
        yield Sample("image past the batch", [data[:1], rois], usual, raises=BoundsError)
