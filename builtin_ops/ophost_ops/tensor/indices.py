"""Turn NumPy arrays of indices, of any dtype, into positions in one pass."""

from pathlib import Path

import numpy as np

from ophost import Array, CLibrary, Shape

_LIBRARY = CLibrary(Path(__file__).with_name("indices.c"))


def _as_reals(indices: Array) -> tuple[Array, int]:
    # An integer that float64 would round is beyond any axis.
    reals = np.ascontiguousarray(indices, None if indices.dtype == np.float32 else np.float64)
    return reals, reals.itemsize


def clipped(indices: Array, extent: int) -> Array:
    """The nearest positions in `range(extent)`, which is not empty, flat. NaN gives 0."""
    positions = np.empty(indices.size, np.int64)
    _LIBRARY.clip(*_as_reals(indices), positions, positions.size, extent)
    return positions


def joined(indices: Array, shape: Shape) -> Array | None:
    """Flat positions from a row of indices for each leading axis. None if one is out of range."""
    rank = len(indices)
    positions = np.empty(indices.size // rank, np.int64)
    _LIBRARY.join(*_as_reals(indices), positions, positions.size, np.array(shape, np.int64), rank)
    return None if positions.size and positions[0] < 0 else positions


def mark(indices: Array, on_and_off: Array, out: Array) -> Array:
    """Fill `out`, which has one more axis and the dtype of the two values, as `one_hot` does."""
    _LIBRARY.mark(*_as_reals(indices), out, on_and_off, out.itemsize, indices.size, out.shape[-1])
    return out
