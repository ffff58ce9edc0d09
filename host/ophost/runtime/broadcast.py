"""Where broadcast inputs keep the elements that belong to each element of the result."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ophost.runtime.dtypes import Array, Shape
from ophost.runtime.kernel import kernel


class Layout(NamedTuple):
    """The result's axes, merged where all inputs allow, and each input's strides in elements."""

    extents: Array
    strides: Array


def layout_of(shapes: Sequence[Shape], result: Shape) -> Layout:
    padded = [(1,) * (len(result) - len(shape)) + tuple(shape) for shape in shapes]
    axes = [axis for axis, extent in enumerate(result) if extent != 1]
    # `gather` wants two axes at least.
    merged = [([1] * len(shapes), 1)] * 2
    for spans, group in groupby(axes, lambda axis: [int(s[axis] != 1) for s in padded]):
        merged.append((spans, math.prod(result[axis] for axis in group)))
    extents = np.array([extent for _, extent in merged], np.int64)
    strides = np.zeros((len(shapes), len(merged)), np.int64)
    steps = [1] * len(shapes)
    for axis, (spans, extent) in reversed(list(enumerate(merged))):
        for index in np.flatnonzero(spans):
            strides[index, axis] = steps[index]
            steps[index] *= extent
    return Layout(extents, strides)


@kernel
def gather(source: Array, extents: Array, strides: Array, start: int, out: Array) -> None:
    """Fill `out` with the broadcast source's elements from position `start` on."""
    rows, width = extents[-2], extents[-1]
    done = 0
    while done < out.size:
        rest, column = divmod(start + done, width)
        rest, row = divmod(rest, rows)
        offset = 0
        for axis in range(extents.size - 3, -1, -1):
            rest, index = divmod(rest, extents[axis])
            offset += index * strides[axis]
        while row < rows and done < out.size:
            count = min(width - column, out.size - done)
            # Unsigned indices spare numba's test for negative ones, which stops vectors.
            first = np.uint64(offset + row * strides[-2] + column * strides[-1])
            target = np.uint64(done)
            if strides[-1]:
                for i in range(count):
                    out[target + np.uint64(i)] = source[first + np.uint64(i)]
            else:
                value = source[first]
                for i in range(count):
                    out[target + np.uint64(i)] = value
            done, row, column = done + count, row + 1, 0
