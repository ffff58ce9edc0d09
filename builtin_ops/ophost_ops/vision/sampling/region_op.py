"""What the operators that pool regions share. They differ only in their taps: see taps.py."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from ophost import (
    Array,
    BoundsError,
    Call,
    CLibrary,
    DType,
    Param,
    Shape,
    ShapeError,
)
from ophost_ops.common.transpose import transpose_matrices
from ophost_ops.vision.sampling.maps import MapOp, check_maps
from ophost_ops.vision.sampling.taps import survey

_LIBRARY = CLibrary(Path(__file__).with_name("regions.c"))
SUM, SUM_GRADIENT, MAX, MAX_GRADIENT = range(4)
MOST_SAMPLES = 1024
_SMALL_TABLE = 4096

SpatialScale = Annotated[
    float, Param("The map's size over the image's: 1 / the total stride.", min=0, max=1)
]
PooledShape = Annotated[tuple[int, int], Param("The bins of a region: (down, across).", min=1)]


class Grid(NamedTuple):
    """How an operator cuts up a region and the channels."""

    bins: tuple[int, int]
    #: Each cell of bins reads channels of its own: output `c` reads `c * all cells + cell`.
    cells: tuple[int, int] = (1, 1)
    #: The samples along a bin's side, or 0 if they grow with it.
    samples: int = 0
    #: If not 0, the outputs form this many classes, and each bin of each has runs of its own.
    classes: int = 0


class Geometry(NamedTuple):
    """All that follows from parameters, shapes and dtypes."""

    grid: Grid
    images: int
    extents: tuple[int, int]
    runs: int
    scale: Any  # in the data's dtype
    layout: Array  # `Layout` in regions.c


class Taps(NamedTuple):
    """One call's regions, as `pool_regions` in regions.c takes them."""

    order: Array
    starts: Array
    slots: int
    pixels: Array
    y_weights: Array
    x_weights: Array


class RegionOp(MapOp):
    """Pools each region `(image, x1, y1, x2, y2)` of a map into a grid of bins."""

    arguments: ClassVar[tuple[str, ...]] = ("data", "rois")
    non_differentiable = ("rois",)
    #: Whether an image index past the batch gives zeros, as a negative one does, or an error.
    ignores_strays: ClassVar[bool] = False
    #: How a bin combines its pixels.
    operation: ClassVar[int] = SUM

    def grid(self, in_shapes: list[Shape]) -> Grid:
        """The grid for these shapes, or a `ShapeError` if they fit none."""
        raise NotImplementedError

    def fill(
        self, geometry: Geometry, pixels: Array, weights: Array, *rest: Any, **named: Any
    ) -> None:
        """Write the tables of taps. The `rest` are the inputs after the data."""
        raise NotImplementedError

    def infer_shape(self, in_shape: Any) -> Any:
        data, rois = in_shape[:2]
        check_maps("data", data)
        if len(rois) != 2 or rois[1] != 5:
            raise ShapeError(f"rois should be rows of (image, x1, y1, x2, y2), but is {rois}")
        grid = self.grid(in_shape)
        channels = data[1] // (grid.cells[0] * grid.cells[1])
        return in_shape, [(rois[0], channels, *grid.bins)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Geometry:
        (images, channels, height, width), dtype = in_shapes[0], in_dtypes[0]
        grid = self.grid(in_shapes)
        (down, across), classes = grid.bins, grid.classes or 1
        class_channels = channels // (grid.cells[0] * grid.cells[1] * classes)
        layout = (dtype.itemsize, images, height, width, in_shapes[1][0], classes, class_channels)
        return Geometry(
            grid,
            images,
            (height, width),
            2 * classes * down * across if grid.classes else down + across,
            dtype.type(self.spatial_scale),  # type: ignore[attr-defined]  # its place varies
            np.array((*layout, *grid.bins, *grid.cells, grid.classes > 0), np.int64),
        )

    def forward(self, data: Array, *inputs: Any, call: Call) -> Array:
        out = call.output()
        if not data.size or not out.size:
            return zeroed(out)
        return pool(self.operation, self.taps(call, *inputs), data, out, call)

    def backward(self, grad: Array, rois: Array, *, call: Call) -> Any:
        return self.map_gradient(SUM_GRADIENT, grad, None, call, rois), None

    def map_gradient(
        self, operation: int, grad: Array, data: Array | None, call: Call, *inputs: Any
    ) -> Array:
        d_data, geometry = call.gradient(0), call.prepared
        if not d_data.size or not grad.size:
            return zeroed(d_data)
        if geometry.grid.cells != (1, 1):
            by_bins = grad.reshape(1, -1, grad.shape[2] * grad.shape[3])
            grad = transpose_matrices(by_bins, call.scratch(grad.shape, grad.dtype))
        taps = self.taps(call, *inputs)
        _LIBRARY.pool_regions(operation, geometry.layout, *taps, data, grad, d_data)
        return d_data

    def taps(self, call: Call, rois: Array, *others: Any, **options: Any) -> Taps:
        geometry, dtype = call.prepared, call.in_dtypes[0]
        if rois.dtype != dtype:
            with np.errstate(over="ignore"):
                rois = rois.astype(dtype)
            rois.setflags(write=False)  # or numba would compile again
        order, starts = np.empty(len(rois), np.int64), np.empty(geometry.images + 1, np.int64)
        longest, stray = survey(rois, geometry.grid.bins, order, starts)
        if stray >= 0 and not self.ignores_strays:
            raise stray_region(stray, rois[stray, 0], geometry.images)
        # Rounded corners, rounded edges and neighbours each widen a bin by at most 2.
        room = min(int(longest * float(geometry.scale)) + 6, max(geometry.extents))
        slots = 1 + min(room, 2 * geometry.grid.samples or room)
        shape = (geometry.runs, len(rois), slots)
        empty: Any = np.empty if geometry.runs * len(rois) * slots < _SMALL_TABLE else call.scratch
        pixels, weights = empty(shape, np.int32), empty(shape, dtype)
        self.fill(geometry, pixels, weights, rois, *others, **options)
        return Taps(order, starts, slots, pixels, weights, weights)


def pool(operation: int, taps: Taps, data: Array, out: Array, call: Call) -> Array:
    """Fill `out` with the bins."""
    geometry = call.prepared
    if geometry.grid.cells == (1, 1):
        _LIBRARY.pool_regions(operation, geometry.layout, *taps, data, None, out)
        return out
    regions, channels, down, across = out.shape
    by_bins = call.scratch((1, down * across, regions * channels), out.dtype)
    _LIBRARY.pool_regions(operation, geometry.layout, *taps, data, None, by_bins)
    return transpose_matrices(by_bins, out)


def stray_region(region: int, image: float, images: int) -> BoundsError:
    return BoundsError(
        f"region {region} is of image {image:g}, but the batch has {images}. "
        "Use -1 for a row that is only padding."
    )


def zeroed(array: Array) -> Array:
    array.fill(0)
    return array


def check_channels(data: Shape, output_dim: int, groups: int) -> None:
    if data[1] != output_dim * groups**2:
        raise ShapeError(
            f"data should have {output_dim * groups**2} channels, from output_dim={output_dim} "
            f"and {groups} x {groups} groups, but is {data}"
        )


def sample_regions() -> Array:
    """For samples on two maps of 7 by 9 at scale 0.5: inside, overhanging, tiny, and padding."""
    return np.array(
        [
            [1, 1.3, 2.2, 14.1, 10.7],
            [0, -3.4, 5.1, 21.2, 17.3],
            [1, 6.2, 4.4, 6.9, 5.3],
            [-1, 0.0, 0.0, 8.0, 8.0],
        ]
    )
