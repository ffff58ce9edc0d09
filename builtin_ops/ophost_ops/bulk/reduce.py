"""Sums and extremes over any axes, as a few sweeps that each reduce one run of axes."""

import math
from itertools import groupby
from pathlib import Path

import numpy as np

from ophost import Array, Call, CLibrary, Shape

_LIBRARY = CLibrary(Path(__file__).with_name("reduce.c"))
_KINDS = ("sum", "max", "min")
_WIDTH = 1024  # as in reduce.c
_PIECE = 16384  # elements
_FEWEST_TERMS = 64  # of a piece, so that the pieces' results are few beside the input


class Reduction:
    """Of contiguous float32 or float64 arrays of one shape, which alone fixes the order."""

    def __init__(self, kind: str, shape: Shape, axes: tuple[int, ...], divisor: int = 1) -> None:
        self._kind, self._divisor = _KINDS.index(kind), divisor
        long = [axis for axis, extent in enumerate(shape) if extent != 1]
        extents, reduced = list[int](), list[int]()
        for is_reduced, run in groupby(long, axes.__contains__):
            reduced += [len(extents)] * is_reduced
            extents.append(math.prod(shape[axis] for axis in run))
        self._sweeps: list[tuple[int, int, int, int]] = []
        # The longest run first, as it leaves the least for the others.
        for run_index in sorted(reduced, key=lambda index: -extents[index]) if all(shape) else ():
            outer, inner = math.prod(extents[:run_index]), math.prod(extents[run_index + 1 :])
            while (terms := extents[run_index]) > 1:
                piece = max(_PIECE // min(inner, _WIDTH), _FEWEST_TERMS)
                pieces = max(terms // piece, 1)
                piece = -(-terms // pieces)
                self._sweeps.append((outer, terms, inner, piece))
                extents[run_index] = -(-terms // piece)
        if all(shape) and not self._sweeps:
            self._sweeps.append((1, 1, math.prod(shape), 1))

    def __call__(self, values: Array, out: Array, call: Call) -> Array:
        if not self._sweeps:  # a sum of nothing
            out.fill(0)
        for number, (outer, terms, inner, piece) in enumerate(self._sweeps, 1):
            target, divisor = out, self._divisor
            if number < len(self._sweeps):
                dtype = values.dtype if self._kind else np.float64
                target, divisor = call.scratch((outer, -(-terms // piece), inner), dtype), 1
            arrays = values, values.itemsize, target, target.itemsize
            _LIBRARY.reduce(self._kind, *arrays, outer, terms, inner, piece, divisor)
            values = target
        return out
