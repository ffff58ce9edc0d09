"""Position-sensitive region pooling whose bins move by learnt offsets."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, Param, Sample, Shape, ShapeError, kernel, parallel_for, register
from ophost_ops.common.bilinear import half_pixel_neighbours
from ophost_ops.vision.sampling.region_op import (
    MOST_SAMPLES,
    SUM,
    SUM_GRADIENT,
    Geometry,
    Grid,
    RegionOp,
    SpatialScale,
    check_channels,
    pool,
    sample_regions,
    zeroed,
)
from ophost_ops.vision.sampling.taps import add_tap, corners, is_usable, rounded_span, shared_run


@kernel
def _fill_run(
    run: int,
    pixels: Array,
    weights: Array,
    room: int,
    rois: Array,
    trans: Array,
    images: int,
    extents: tuple[int, int],
    bins: int,
    scale: Any,
    samples: int,
    trans_std: Any,
    slopes: bool,
) -> None:
    """With `slopes`, the weights are replaced by their derivatives by the bin's offset."""
    real = type(scale)
    classes, parts = trans.shape[1] // 2, trans.shape[2]
    i, j, planes = run // bins % bins, run % bins, run // (bins * bins)
    if classes:
        axis = planes // classes
        index = j if axis else i
        channel = 2 * (planes % classes) + 1 - axis  # x comes first
    else:
        (axis, index), channel = shared_run(run, (bins, bins)), 0
    part_i, part_j, extent = i * parts // bins, j * parts // bins, extents[axis]

    for region in range(len(rois)):
        at = (run * len(rois) + region) * (room + 1)
        pixels[at] = 0
        if not is_usable(rois, region, images):
            continue
        first, last = corners(rois, region, axis)
        start, side = rounded_span(first, last, scale, real(-0.5))
        size = side / real(bins)
        edge, spacing, counted = real(index) * size + start, size / real(samples), 0
        if classes:
            edge += trans[region, channel, part_i, part_j] * trans_std * side
        for sample in range(samples):
            near = half_pixel_neighbours(edge + real(sample) * spacing, extent)
            if near.inside:
                counted += 1
                low = near.low_slope if slopes else near.low_weight
                high = near.high_slope if slopes else near.high_weight
                add_tap(pixels, weights, at, room, near.low, low)
                add_tap(pixels, weights, at, room, near.high, high)
        share = (trans_std * side if slopes else real(1)) / real(counted)
        for tap in range(pixels[at]):
            weights[at + 1 + tap] *= share


@kernel
def _fill(pixels: Array, weights: Array, *arguments: Any) -> None:
    tables = (pixels.ravel(), weights.ravel(), pixels.shape[2] - 1)
    parallel_for(_fill_run, len(pixels), tables + arguments, work=8 * pixels.size)


@kernel
def _sum_region(region: int, grad: Array, slope: Array, first: int, d_trans: Array) -> None:
    _, channels, bins, _ = grad.shape
    classes, parts = d_trans.shape[1] // 2, d_trans.shape[2]
    class_channels = channels // classes
    for i in range(bins):
        for j in range(bins):
            part_i, part_j = i * parts // bins, j * parts // bins
            for class_ in range(classes):
                total = 0.0
                for c in range(class_ * class_channels, (class_ + 1) * class_channels):
                    total += grad[region, c, i, j] * slope[region, c, i, j]
                d_trans[region, 2 * class_ + first, part_i, part_j] += total


@kernel
def _add_offset_gradient(grad: Array, slope: Array, first: int, d_trans: Array) -> None:
    """Add `grad * slope` to every second channel of `d_trans`, from `first`."""
    parallel_for(_sum_region, len(grad), (grad, slope, first, d_trans), work=2 * grad.size)


@register("_contrib_DeformablePSROIPooling")
class DeformablePSROIPooling(RegionOp):
    """`PSROIPooling` by bilinear samples, with each bin moved by an offset from `trans`.

    Regions and channels are those of `PSROIPooling`, but a region is moved back by half a pixel.
    `trans` is `(regions, 2 * classes, part_size, part_size)`, with x before y, in units of
    `trans_std` times the region's side. The classes split the output's channels into equal runs,
    and bin `i` of `P` takes part `i * part_size // P`.

    Samples start at a bin's corner. One more than half a pixel off the map is left out of the mean,
    and a bin with none gives 0. So does a negative image index, or a coordinate that is NaN or
    beyond 1e18. An index past the batch is an error. For a sample exactly on a pixel, the gradient
    of `trans` takes the slope towards the next one, where MXNet takes 0.

    >>> row, box = nd.array([[[[0, 10, 20, 30]]]]), nd.array([[0, 1, 0, 2, 0]])
    >>> right = nd.array([[[[0.5]], [[0]]]])
    >>> nd.contrib.DeformablePSROIPooling(row, box, right, 1.0, 1, 1, 1, trans_std=1).asscalar()
    np.float32(15.0)
    """

    spatial_scale: SpatialScale
    output_dim: Annotated[int, Param("The channels of the output.", min=1)]
    group_size: Annotated[int, Param("The groups of bins along a side.", min=1)]
    pooled_size: Annotated[int, Param("The bins along a region's side.", min=1)]
    part_size: Annotated[int, Param("The offsets along a side; 0 means pooled_size.", min=0)] = 0
    sample_per_part: Annotated[
        int, Param("The samples along a bin's side.", min=1, max=MOST_SAMPLES)
    ] = 1
    trans_std: Annotated[float, Param("Scales the offsets.", min=0, max=1)] = 0.0
    no_trans: Annotated[bool, Param("Take no offsets, and leave the bins in place.")] = False
    arguments = ("data", "rois", "trans")

    def list_arguments(self) -> list[str]:
        return ["data", "rois"] if self.no_trans else ["data", "rois", "trans"]

    def infer_shape(self, in_shape: Any) -> Any:
        _, outputs, _ = super().infer_shape(in_shape)
        if self.no_trans:
            return in_shape, outputs, []
        parts = self.part_size or self.pooled_size
        trans = (in_shape[1][0], 2 * self._classes(in_shape[2]), parts, parts)
        return [*in_shape[:2], trans], outputs, []

    def _classes(self, trans: Shape | None) -> int:
        if trans is None or len(trans) != 4:
            return 1
        if not trans[1] or trans[1] % 2 or self.output_dim % (trans[1] // 2):
            raise ShapeError(
                "trans should have 2 channels for each class, and the classes should divide "
                f"output_dim={self.output_dim}, but trans is {trans}"
            )
        return trans[1] // 2

    def grid(self, in_shapes: list[Shape]) -> Grid:
        check_channels(in_shapes[0], self.output_dim, self.group_size)
        bins, groups = self.pooled_size, self.group_size
        classes = 0 if self.no_trans else self._classes(in_shapes[2])
        return Grid((bins, bins), (groups, groups), self.sample_per_part, classes)

    def fill(
        self,
        geometry: Geometry,
        pixels: Array,
        weights: Array,
        rois: Array,
        trans: Array | None,
        slopes: bool = False,
    ) -> None:
        if trans is None:
            trans = np.empty((0, 0, 0, 0), weights.dtype)
            trans.setflags(write=False)  # as a given one is, or numba would compile again
        where = (geometry.images, geometry.extents, self.pooled_size, geometry.scale)
        std = weights.dtype.type(self.trans_std)
        _fill(pixels, weights, rois, trans, *where, self.sample_per_part, std, slopes)

    def backward(self, grad: Array, rois: Array, data: Array, trans: Any, *, call: Call) -> Any:  # type: ignore[override]
        d_data = d_trans = None
        if call.wants(0):
            d_data = self.map_gradient(SUM_GRADIENT, grad, None, call, rois, trans)
        if trans is not None and call.wants(2):
            d_trans = zeroed(call.gradient(2))
            if data.size and grad.size:
                # A bin's derivative by an offset is the same pooling, with slopes on that axis.
                taps = self.taps(call, rois, trans)
                slopes = self.taps(call, rois, trans, slopes=True).x_weights
                slope = call.scratch(grad.shape, grad.dtype)
                by_x, by_y = taps._replace(x_weights=slopes), taps._replace(y_weights=slopes)
                for first, sloped in enumerate((by_x, by_y)):
                    pool(SUM, sloped, data, slope, call)
                    _add_offset_gradient(grad, slope, first, d_trans)
        return d_data, None, d_trans

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, rois = rng.normal(size=(2, 40, 7, 9)), sample_regions()
        trans = rng.normal(size=(4, 4, 3, 3))
        usual = {"spatial_scale": 0.5, "output_dim": 10, "group_size": 2, "pooled_size": 3}
        moved = usual | {"sample_per_part": 2, "trans_std": 0.1}
        yield Sample("two classes", [data, rois, trans], moved)
        yield Sample("shared parts", [data, rois, trans[:, :2, :2, :2]], moved | {"part_size": 2})
        yield Sample("no offsets", [data, rois], usual | {"no_trans": True})
        yield Sample("no regions", [data, rois[:0], trans[:0]], moved)
        yield Sample("odd offsets", [data, rois, trans[:, :3]], moved, raises=ShapeError)
        yield Sample("offsets of other regions", [data, rois, trans[1:]], moved, raises=ShapeError)
