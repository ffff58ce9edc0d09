"""The layout of the packed copy of a convolution's input, in which every tap has a stride of 1.

On each axis the padded input is dealt out into planes, each of which holds every `stride`-th cell.
All planes share one grid, so a tap reads the cell at a fixed offset from the flat position of its
output. The grid is wider than the output: sums at the positions in between are thrown away.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ophost import Array, Shape, ShapeError
from ophost_ops.common.window import Window


class _Axis(NamedTuple):
    origins: list[int]  # the input's coordinate at each plane's first cell
    length: int
    taps: list[tuple[int, int]]  # the plane that each tap reads, and how far along it


def _deal(size: int, stride: int, dilate: int, pad: int, out: int) -> _Axis:
    reaches = [tap * dilate for tap in range(size)]
    phases = sorted({reach % stride for reach in reaches})
    length = out + reaches[-1] // stride
    if len(phases) * length >= size * out:
        # The taps lie so far apart that a plane for each is smaller.
        return _Axis([reach - pad for reach in reaches], out, [(tap, 0) for tap in range(size)])
    planes = {phase: plane for plane, phase in enumerate(phases)}
    taps = [(planes[reach % stride], reach // stride) for reach in reaches]
    return _Axis([phase - pad for phase in phases], length, taps)


def _flat(index: Shape, extents: Shape) -> int:
    return (index[0] * extents[1] + index[1]) * extents[2] + index[2]


class PackedLayout:
    """The planes for a window of rank 3."""

    def __init__(self, window: Window) -> None:
        self._window = window
        geometry = window.kernel, window.stride, window.dilate, window.pad, window.out
        self._axes = [_deal(*axis) for axis in zip(*geometry, strict=True)]
        self._grid = tuple(axis.length for axis in self._axes)
        #: The flat positions up to the last output's.
        self.positions = _flat(tuple(extent - 1 for extent in window.out), self._grid) + 1

    def table(self, images: int, groups: int, channels: int, filters: int, out: Shape) -> Array:
        """The `Layout` of int8_image.h. `channels` and `filters` are those of one group."""
        window, grid = self._window, self._grid
        counts = tuple(len(axis.origins) for axis in self._axes)
        cells = math.prod(counts) * math.prod(grid)
        if max(images, 1) * groups * channels * cells >= 2**56:
            raise ShapeError(f"the input is too large with pad {window.pad}")
        offsets = []
        for tap in itertools.product(*(axis.taps for axis in self._axes)):
            plane, shift = zip(*tap, strict=True)
            offsets.append(_flat(plane, counts) * math.prod(grid) + _flat(shift, grid))
        origins = itertools.product(*(axis.origins for axis in self._axes))
        sizes = images, groups, channels, filters, window.taps, math.prod(counts), self.positions
        parts = sizes, window.extents, window.stride, grid, out, offsets, *origins
        return np.fromiter(itertools.chain(*parts), np.int64)
