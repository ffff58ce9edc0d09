"""The product of a CSR matrix's transpose and a dense table, as a row-sparse array."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary, Csr, RowSparse, get_num_threads
from ophost_ops.sparse.rows import Groups, grouped, new_rows, sum_rows

_LIBRARY = CLibrary(Path(__file__).with_name("transposed.c"))
_MOST_COLUMNS = 256  # for each entry. With more, a bitmap of them costs more than a sort
_MOST_SUMS = 4  # for each entry. Up to there, a vector's product has room for every column
_LEAST_SPAN = 4  # entries of an average row in each band, as a band has to search every row


class _Ranks(NamedTuple):
    """The columns that occur in a matrix, and what `transposed.c` needs to find their ranks."""

    columns: Array
    words: Array
    spans: Array
    firsts: Array


def _run_ranking(function: Callable[..., int], matrix: Csr, columns: Array, *more: Any) -> _Ranks:
    (rows, extent), entries = matrix.shape, len(matrix.indices)
    bands = max(min(get_num_threads(), entries // (_LEAST_SPAN * rows + 1)), 1)
    words, spans = np.empty((-(-extent // 64), 2), np.int64), np.empty((bands, rows, 2), np.int64)
    firsts, sizes = np.empty(bands + 1, np.int64), (rows, len(words), bands)
    count = function(matrix.indptr, matrix.indices, words, spans, firsts, columns, *sizes, *more)
    return _Ranks(columns[:count], words, spans, firsts)


def _ranks(matrix: Csr) -> _Ranks:
    columns = np.empty(min(len(matrix.indices), matrix.shape[1]), np.int64)
    return _run_ranking(_LIBRARY.rank_columns, matrix, columns)


def _by_vector(call: Call, matrix: Csr, vector: Array) -> tuple[Array, Array]:
    """The sums and their columns, in one pass: ranking alone would take nearly as long."""
    extent = matrix.shape[1]
    most = min(len(matrix.indices), extent)
    room, out = (
        new_rows(call, most, (), np.int64),
        new_rows(call, most, vector.shape[1:], np.float32),
    )
    arrays = matrix.data, vector, call.scratch((-(-extent // 64), 64), np.float32), out
    columns = _run_ranking(_LIBRARY.multiply_vector, matrix, room, *arrays).columns
    return out[: len(columns)], columns


def _sorted(matrix: Csr) -> tuple[Groups, Array]:
    """The entries column by column, and the row of each."""
    groups = grouped(matrix.indices, matrix.shape[1])
    return groups, matrix.positions()[0].take(groups.order)


def transposed_product(call: Call, matrix: Csr, table: Array) -> RowSparse:
    """`matrix.T @ table`, which stores a row for each column that occurs."""
    (rows, extent), entries, row_shape = matrix.shape, len(matrix.data), table.shape[1:]
    width, kind = math.prod(row_shape), table.dtype.char
    if kind == "f" and width == 1 and extent <= _MOST_SUMS * entries:
        sums, columns = _by_vector(call, matrix, table)
    elif kind in "fd" and extent <= _MOST_COLUMNS * entries:
        columns, words, spans, firsts = matrix.derived(_ranks)
        sums = new_rows(call, len(columns), row_shape, table.dtype)
        sizes = rows, len(spans), entries, width, table.itemsize
        _LIBRARY.scatter_products(
            matrix.indices, words, spans, firsts, matrix.data, table, sums, *sizes
        )
    else:
        (columns, starts, order), picks = matrix.derived(_sorted)
        sums = sum_rows(call, table, starts, picks, matrix.data, order)
    return RowSparse(sums, columns, (extent, *row_shape)).trusted()
