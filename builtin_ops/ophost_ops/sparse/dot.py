"""Products of a CSR matrix and a dense or row-sparse array."""

import math
from typing import Any

import numpy as np

from ophost import Array, Call, Csr, RowSparse
from ophost_ops.sparse.base import dense, sparse_kernel
from ophost_ops.sparse.rows import sum_rows
from ophost_ops.sparse.transposed import transposed_product
from ophost_ops.tensor.base import silently


def _stored_rows(table: Array | RowSparse, picks: Array) -> tuple[Array, Array]:
    """The table as a dense one, and where the picked rows are in that."""
    if isinstance(table, np.ndarray):
        return table, picks
    if table.is_full:
        return table.data, picks
    # All the rows that are not stored share one of zeros, after the others.
    zeros, places = np.zeros((1, *table.shape[1:]), table.dtype), table.find(picks)
    return np.concatenate([table.data, zeros]), np.where(places < 0, len(table.data), places)


def _product(call: Call, matrix: Csr, table: Array | RowSparse, is_transposed: bool) -> Any:
    """`matrix @ table`, which is dense, or `matrix.T @ table`, which is row-sparse."""
    if not is_transposed:
        values, picks = _stored_rows(table, matrix.indices)
        return sum_rows(call, values, matrix.indptr, picks, matrix.data)
    if isinstance(table, RowSparse):  # whose missing rows bring no row to the result
        matrix, table = matrix if table.is_full else matrix.take(table.indices), table.data
    return transposed_product(call, matrix, table)


def _as_dense(array: Any) -> Array:
    return array if isinstance(array, np.ndarray) else array.todense()


def _flipped(array: Any) -> Array:
    return np.ascontiguousarray(_as_dense(array).T)


def _is_served(op: Any, shapes: Any) -> bool:
    lhs, rhs = shapes
    return len(lhs) == 2 and (len(rhs) == 2 or not op.transpose_b)


@sparse_kernel("dot", when=_is_served)
class Dot:
    """One operand is kept as CSR, the left one if it can be."""

    transpose_a: bool
    transpose_b: bool
    forward_stype: str | None

    def _taken(self, in_stype: Any) -> list[str]:
        lhs, rhs = in_stype
        if lhs == "csr":
            return [lhs, rhs if rhs == "row_sparse" and not self.transpose_b else "default"]
        return ["default", "csr" if rhs == "csr" else "default"]

    def infer_storage_type(self, in_stype: Any) -> Any:
        result = "default"
        if in_stype[0] == "csr" and in_stype[1] != "csr":
            result = "row_sparse" if self.transpose_a and not self.transpose_b else result
        elif in_stype == ["default", "csr"] and not self.transpose_a:
            result = "csr"
        return self._taken(in_stype), [self.forward_stype or result], []

    def infer_storage_type_backward(self, ograd: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
        if inputs[0] != "csr" or self.transpose_b:
            return dense(ograd), dense(inputs), dense(outputs), dense(inputs), []
        d_rhs = "default" if self.transpose_a else "row_sparse"
        incoming = ograd if ograd == ["row_sparse"] else dense(ograd)
        return incoming, self._taken(inputs), outputs, ["default", d_rhs], []

    def forward_sparse(self, lhs: Any, rhs: Any, *, call: Any) -> Any:
        if isinstance(lhs, Csr):
            return _product(call, lhs, _flipped(rhs) if self.transpose_b else rhs, self.transpose_a)
        if not isinstance(rhs, Csr):  # only the result is sparse
            return call.dense(lhs, rhs)
        table = lhs if self.transpose_a else _flipped(lhs)
        return _flipped(_product(call, rhs, table, not self.transpose_b))

    @silently
    def backward_sparse(self, grad: Any, lhs: Csr, rhs: Any, *, call: Call) -> Any:
        d_lhs = None
        if call.wants(0):  # which is dense, as the zeros have a gradient too
            width = math.prod(rhs.shape[1:])
            left, right = (_as_dense(x).reshape(x.shape[0], width) for x in (grad, rhs))
            left, right = (right, left) if self.transpose_a else (left, right)
            d_lhs = np.matmul(left, right.T, out=call.gradient(0))
        return d_lhs, _product(call, lhs, grad, not self.transpose_a) if call.wants(1) else None
