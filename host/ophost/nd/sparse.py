"""Sparse arrays, and every operator of the current host: all of them take such arrays."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost.array.sparse import BaseSparseNDArray, CSRNDArray, RowSparseNDArray
from ophost.array.sparse_creation import array, csr_matrix, empty, row_sparse_array, zeros
from ophost.namespace import offer_operators as _offer_operators
from ophost.nd.functions import function_for as _function_for
from ophost.nd.methods import binary_function as _binary_function
from ophost.operator_table import BINARY as _BINARY

__all__ = [
    "BaseSparseNDArray",
    "CSRNDArray",
    "RowSparseNDArray",
    "array",
    "csr_matrix",
    "empty",
    "row_sparse_array",
    "zeros",
]

globals().update({row.function: _binary_function(row) for row in _BINARY})
_offer_operators(_sys.modules[__name__], _function_for)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
