"""Sums and linear maps by channel, each in one pass over an array with its channels on any axis.

The array is read as rows that consist of slots. A slot is a run of values of one channel. If the
channel axis is followed by many values, vectors go along those. Otherwise each value of a row is
a slot of its own, and vectors go across the slots.
"""

import functools
import math
from pathlib import Path

import numpy as np

from ophost import Array, CLibrary, Shape

#: The functions of batch_norm.h, by the size of an element.
LIBRARIES = {
    size: CLibrary(Path(__file__).with_name(f"channelwise_float{8 * size}.c")) for size in (4, 8)
}

_SHORTEST_RUN = 32
_SHORTEST_ROW = 256  # shorter rows of single values are joined, so that they fill vectors
_TILE_SLOTS = 1024  # of single values: their sums stay in the first-level cache
_TILE_VALUES = 16384
_MOST_BANDS = 32  # each band of rows has sums of its own, which one thread then adds up

# In int64: the array's size, its channels, the values after the channel axis, the slots in a row,
# the values in a slot, and a tile's slots and rows.
Tiling = Array


@functools.lru_cache(maxsize=256)
def tiling_of(shape: Shape, axis: int) -> Tiling:
    """How to share an array of this shape out among tasks."""
    channels, inner = shape[axis], max(math.prod(shape[axis + 1 :]), 1)
    width = max(channels, 1) * inner
    if inner >= _SHORTEST_RUN:
        run, tile_slots, fewest_rows = inner, -(-_TILE_VALUES // inner), 1
    else:
        width *= max(_SHORTEST_ROW // width, 1)
        if width < _SHORTEST_ROW:
            width *= 8 // math.gcd(width, 8)  # leaves no scalar tail
        run, tile_slots, fewest_rows = 1, _TILE_SLOTS, 64
    slots = width // run if channels else 0
    rows = -(-math.prod(shape) // width)
    tile_width = min(tile_slots * run, width)
    tile_rows = max(fewest_rows, _TILE_VALUES // tile_width, -(-rows // _MOST_BANDS))
    tiling = np.array(
        [math.prod(shape), channels, inner, slots, run, tile_slots, tile_rows], np.int64
    )
    tiling.setflags(write=False)
    return tiling


def channel_sums(data: Array, axis: int, out: Array) -> Array:
    """Fill `out` with the sums over all other axes, and return it. Both are float32 or float64.

    >>> channel_sums(np.ones((2, 3, 4)), 1, np.empty(3)).tolist()
    [8.0, 8.0, 8.0]
    """
    LIBRARIES[data.itemsize].channel_sums(tiling_of(data.shape, axis), data, out)
    return out
