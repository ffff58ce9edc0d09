"""Convolution with one filter for each channel, computed directly.

A padded plane of the images is split by the remainder of each coordinate over its stride, into
grids of one shape. The features get a grid of that shape too. A tap then reads one grid at a
constant distance from the feature that it serves. So whatever the rank, stride and dilation, it is
one long loop over contiguous memory, at the price of a few useless results between the lines.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary, Shape
from ophost_ops.common.window import Window
from ophost_ops.nn.convolution_columns import ColumnConvolution

_LIBRARY = CLibrary(Path(__file__).with_name("convolution_depthwise.c"))
_MOST_CELLS = 2**23
_GANG = 128  # loops are lengthened to a multiple of this, so that they have no tail

# How to move a plane to or from a buffer: rows of (first pixel, first cell, count); pixel step.
Runs = tuple[Array, int]


class _Side(NamedTuple):
    pixels: int
    cells: int
    runs: Runs


def _route(
    source: _Side, result: _Side, channels: int, taps: Array, bounds: Any, square: Shape
) -> Array:
    """`Route` of the C source. A row of `taps` is a place in the weight and one in the buffer."""
    parts = [source.runs[0].ravel(), result.runs[0].ravel(), taps.ravel(), bounds]
    places = np.cumsum([20, *map(len, parts)])
    head = [
        number
        for (pixels, cells, (runs, step)), place in zip((source, result), places, strict=False)
        for number in (pixels, cells, step, len(runs), place)
    ]
    grids = len(bounds) - 1
    head += [channels, len(taps), grids, result.cells // grids, *places[2:4], *square]
    return np.concatenate([head, *parts]).astype(np.int64)


def _square(window: Window, result: Shape) -> Shape:
    """The last four fields of `Route`."""
    is_square = window.kernel in ((3, 3), (5, 5)) and window.stride == window.dilate == (1, 1)
    return (window.kernel[0], *result, _grid_shape(window)[1]) if is_square else (0,) * 4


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
    return table, stride[-1]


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
        size, grids = -(-math.prod(grid) // _GANG) * _GANG, math.prod(stride)
        image_runs = _runs(window.extents, window.pad, stride, grid, size)
        feature_runs = _runs(window.out, (0,) * rank, (1,) * rank, grid, size)
        reach = np.indices(window.kernel).reshape(rank, -1) * np.array(window.dilate)[:, None]
        offsets = _cells(reach, stride, grid, size)
        grid_of_tap, shifts = np.divmod(offsets, size)
        margin = int(shifts.max())

        pixels, self._channels = math.prod(window.extents), channels
        used = -(-int(feature_runs[0][-1, 1:].sum()) // _GANG) * _GANG
        images = _Side(pixels, grids * size + margin, image_runs)
        features = _Side(window.positions, used, feature_runs)
        taps = np.stack([np.arange(window.taps), offsets], axis=1)
        self._forward = _route(
            images, features, channels, taps, [0, window.taps], _square(window, window.out)
        )

        # The other way, each grid of the images gathers from the features behind it.
        order = np.lexsort((-shifts, grid_of_tap))
        bounds = np.searchsorted(grid_of_tap[order], np.arange(grids + 1))
        moved_runs = feature_runs[0] + np.array([0, margin, 0]), 1
        features = _Side(window.positions, size + margin, moved_runs)
        taps = np.stack([order, margin - shifts[order]], axis=1)
        self._backward = _route(
            features,
            images._replace(cells=grids * size),
            channels,
            taps,
            bounds,
            _square(window, window.extents),
        )

        bits = 8 * dtype.itemsize
        self._filter = getattr(_LIBRARY, f"filter_f{bits}")
        self._correlate = getattr(_LIBRARY, f"correlate_f{bits}")

    def to_features(
        self, images: Array, weight: Array, bias: Array | None, features: Array, call: Call
    ) -> None:
        self._filter(self._forward, len(images) * self._channels, images, weight, bias, features)

    def to_images(
        self, features: Array, weight: Array, bias: Array | None, images: Array, call: Call
    ) -> None:
        if not np.isfinite(weight).all():
            self._general.to_images(features, weight, bias, images, call)
            return
        self._filter(self._backward, len(images) * self._channels, features, weight, bias, images)

    def to_weight(self, images: Array, features: Array, weight: Array, call: Call) -> None:
        self._correlate(self._forward, len(images) * self._channels, images, features, weight)
        if np.isnan(weight).any():
            self._general.to_weight(images, features, weight, call)
