"""Copies that rearrange or convert, planned once for their shapes. All arrays are contiguous."""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ophost import Array, CLibrary, DType, Shape

_MOVE = CLibrary(Path(__file__).with_name("move.c"))
_CAST = CLibrary(Path(__file__).with_name("cast.c"))
_MOST_PARTS = 8
# In the order of the enum in cast.c.
_CASTS = [np.dtype(name) for name in ("float16", "float64", "uint8", "int8", "int32", "int64")]


def strides_of(shape: Shape) -> list[int]:
    """Those of a contiguous array, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class StridedCopy:
    """Copies a view, of this shape and these strides and offset in elements, out of an array."""

    def __init__(
        self, shape: Shape, strides: Sequence[int], itemsize: int, offset: int = 0
    ) -> None:
        axes = [[itemsize, 1, 1]]  # an extent, and the strides in the source and in the target
        for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
            inner, source, target = axes[0]
            if stride * itemsize == inner * source:
                axes[0][0] *= extent
            elif extent != 1:
                axes.insert(0, [extent, stride * itemsize, inner * target])
        *outer, columns, run = [[1, 0, 0]] * (3 - len(axes)) + axes
        # Rows that repeat the source would read nothing new, so they come last.
        rows = min(range(len(outer)), key=lambda axis: (abs(outer[axis][1]) or math.inf, -axis))
        outer.append(outer.pop(rows))
        self._axes = np.array([*outer, columns, run], np.int64)
        self._offset = offset * itemsize

    def __call__(self, source: Array, out: Array) -> Array:
        if out.size:
            _MOVE.copy_strided(source, self._offset, out, self._axes, len(self._axes))
        return out


class Parts:
    """Moves between an array and its parts, which lie side by side in each of `rows` rows."""

    def __init__(self, rows: int, sizes: Sequence[int], itemsize: int) -> None:
        bounds = list(accumulate((size // max(rows, 1) * itemsize for size in sizes), initial=0))
        self._groups = []
        for first in range(0, len(sizes), _MOST_PARTS):
            own = bounds[first : first + _MOST_PARTS + 1]
            if own[-1] > own[0]:
                count = len(own) - 1
                layout = np.array(own, np.int64), count, rows, bounds[-1]
                unused = [None] * (_MOST_PARTS - count)
                self._groups.append((slice(first, first + count), layout, unused))

    def join(self, parts: Sequence[Array], out: Array) -> Array:
        for group, layout, unused in self._groups:
            _MOVE.join(out, *layout, *parts[group], *unused)
        return out

    def split(self, whole: Array, outs: list[Array]) -> list[Array]:
        for group, layout, unused in self._groups:
            _MOVE.split(whole, *layout, *outs[group], *unused)
        return outs


def converter(size: int, source: DType, target: DType) -> Any:
    """A function `(array, out)` that converts between two dtypes, or None if there is none."""
    if source == target:
        return StridedCopy((size,), (1,), source.itemsize)
    other = source if target == np.float32 else target
    if np.float32 not in (source, target) or other not in _CASTS:
        return None
    options = size, _CASTS.index(other), other == source

    def convert(array: Array, out: Array) -> Array:
        _CAST.cast(array, out, *options)
        return out

    return convert
