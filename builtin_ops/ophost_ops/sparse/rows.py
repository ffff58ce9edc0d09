"""Moves and sums of a table's rows, on the host's threads. Only ids may be out of range."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary

_LIBRARY = CLibrary(Path(__file__).with_name("rows.c"))
_FROM_THE_HEAP = 1 << 17  # bytes below which malloc maps no fresh pages, and beats the pool
_ID_KINDS = {np.dtype(name): kind for kind, name in enumerate(["i4", "i8", "f4", "f8"])}


def new_rows(call: Call, count: int, row_shape: tuple[int, ...], dtype: Any) -> Array:
    """Uninitialised rows from the pool. Counts differ from call to call, so they are rounded up."""
    step = 1 << max(count.bit_length() - 3, 0)
    return call.scratch((-(-count // step) * step, *row_shape), dtype)[:count]


def widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _row_bytes(table: Array) -> int:
    return math.prod(table.shape[1:]) * table.itemsize


def gather(table: Array, rows: Array, out: Array) -> Array:
    """`out[i] = table[rows[i]]`, or zeros for a negative row."""
    _LIBRARY.gather_rows(table, rows, out, rows.size, _row_bytes(table))
    return out


def gathered(call: Call, table: Array, rows: Array) -> Array:
    return gather(table, rows, new_rows(call, len(rows), table.shape[1:], table.dtype))


def scatter(table: Array, rows: Array, values: Array) -> None:
    """`table[rows] = values`, for distinct rows."""
    values = values.astype(table.dtype, copy=False)
    _LIBRARY.scatter_rows(table, rows, values, len(rows), _row_bytes(table))


class Groups(NamedTuple):
    """The places of the key `keys[g]` are `order[starts[g]:starts[g + 1]]`, ascending."""

    keys: Array
    starts: Array
    order: Array


def grouped(keys: Array, bound: int) -> Groups:
    """Group keys that are below `bound`, in a time that does not grow with it."""
    count = len(keys)
    order, distinct, starts = np.empty((3, count + 1), np.int64)
    scratch = np.empty(4 * count, np.int64)
    groups = _LIBRARY.group_keys(keys, count, bound, order, distinct, starts, scratch)
    return Groups(distinct[:groups], starts[: groups + 1], order[:count])


def sum_rows(
    call: Call,
    table: Array,
    starts: Array,
    picks: Array,
    weights: Array | None = None,
    order: Array | None = None,
) -> Array:
    """Sum `weights[order[k]] * table[picks[k]]` over each run of `k` between two `starts`."""
    if table.dtype == np.float16:
        wide = None if weights is None else widened(weights)
        with np.errstate(over="ignore"):
            return sum_rows(call, widened(table), starts, picks, wide, order).astype(table.dtype)
    count, row_shape = len(starts) - 1, table.shape[1:]
    if table.dtype.kind != "f":
        import scipy.sparse

        factors = np.ones(len(picks), table.dtype) if weights is None else weights
        parts = factors if order is None else factors[order], picks, starts
        matrix = scipy.sparse.csr_array(parts, shape=(count, len(table)))
        sums: Array = matrix @ table.reshape(len(table), math.prod(row_shape))
        return sums.astype(table.dtype).reshape(count, *row_shape)
    out = new_rows(call, count, row_shape, table.dtype)
    sizes = count, len(table), math.prod(row_shape), table.itemsize
    _LIBRARY.sum_rows(starts, picks, weights, order, table, out, *sizes)
    return out


def _described(ids: Array) -> tuple[Array, int, int]:
    """The ids in a dtype that the C reads, its number for that, and their count."""
    kind = _ID_KINDS.get(ids.dtype)
    return _described(ids.astype(np.float64)) if kind is None else (ids, kind, ids.size)


def rows_of(ids: Array, bound: int) -> Array:
    """The row that each id names. One out of range takes the nearest, and NaN the first."""
    rows = np.empty(ids.size, np.int64)
    _LIBRARY.rows_of_ids(*_described(ids), bound, rows)
    return rows


def look_up(table: Array, ids: Array, out: Array) -> Array:
    """`gather` for the rows of a matrix that the ids name."""
    bound, width = table.shape
    _LIBRARY.look_up(*_described(ids), bound, table, out, width * table.itemsize)
    return out


def sum_by_id(call: Call, values: Array, ids: Array, bound: int) -> tuple[Array, Array]:
    """The sum of each id's vector in `values` for each row that is named, and those rows."""
    count, width = ids.size, values.shape[-1]
    if values.dtype.char not in "fd":
        rows, starts, order = grouped(rows_of(ids, bound), bound)
        return sum_rows(call, values.reshape(count, width), starts, order), rows
    most = min(count, bound)
    allocate = np.empty if most * width * values.itemsize < _FROM_THE_HEAP else call.scratch
    sums, rows = allocate((most, width), values.dtype), np.empty(most + 1, np.int64)
    scratch = np.empty(7 * count + 1, np.int64)
    found = _LIBRARY.sum_by_id(
        *_described(ids), bound, values, rows, sums, width, values.itemsize, scratch
    )
    return sums[:found], rows[:found]
