"""The product of a CSR matrix's transpose and a dense table, as a row-sparse array."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary, Csr, RowSparse, get_num_threads
from ophost_ops.sparse.rows import Groups, grouped, new_rows, sum_rows

_LIBRARY = CLibrary(Path(__file__).with_name("transposed.c"))
_MOST_COLUMNS = 256  # for each entry. With more, a bitmap of them costs more than a sort
_LEAST_SPAN = 4  # entries of an average row in each band, as a band has to search every row


class _Ranks(NamedTuple):
    """The columns that occur in a matrix, and what `transposed.c` needs to find their ranks."""

    columns: Array
    words: Array
    spans: Array
    firsts: Array


def _ranks(matrix: Csr) -> _Ranks:
    (rows, extent), entries = matrix.shape, len(matrix.indices)
    bands = max(min(get_num_threads(), entries // (_LEAST_SPAN * rows + 1)), 1)
    words, spans = np.empty((-(-extent // 64), 2), np.int64), np.empty((bands, rows, 2), np.int64)
    firsts, columns = np.empty(bands + 1, np.int64), np.empty(min(entries, extent), np.int64)
    count = _LIBRARY.rank_columns(
        matrix.indptr, matrix.indices, words, spans, firsts, columns, rows, len(words), bands
    )
    return _Ranks(columns[:count], words, spans, firsts)


def _sorted(matrix: Csr) -> tuple[Groups, Array]:
    """The entries column by column, and the row of each."""
    groups = grouped(matrix.indices, matrix.shape[1])
    return groups, matrix.positions()[0].take(groups.order)


def transposed_product(call: Call, matrix: Csr, table: Array) -> RowSparse:
    """`matrix.T @ table`, which stores a row for each column that occurs."""
    (rows, extent), entries, row_shape = matrix.shape, len(matrix.data), table.shape[1:]
    if table.dtype.char in "fd" and extent <= _MOST_COLUMNS * entries:
        columns, words, spans, firsts = matrix.derived(_ranks)
        sums = new_rows(call, len(columns), row_shape, table.dtype)
        sizes = rows, len(spans), entries, math.prod(row_shape), table.itemsize
        _LIBRARY.scatter_products(
            matrix.indices, words, spans, firsts, matrix.data, table, sums, *sizes
        )
    else:
        (columns, starts, order), picks = matrix.derived(_sorted)
        sums = sum_rows(call, table, starts, picks, matrix.data, order)
    return RowSparse(sums, columns, (extent, *row_shape)).trusted()
