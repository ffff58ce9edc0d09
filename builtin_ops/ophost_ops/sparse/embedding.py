"""Lookup of rows in a table."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    ArrayOp,
    Call,
    DType,
    Param,
    RowSparse,
    Sample,
    ShapeError,
    kernel,
    parallel_for,
    register,
)
from ophost_ops.sparse.rows import gather, look_up, rows_of, sum_by_id, widened

_BLOCK = 8192  # roughly the elements that one task writes


@kernel
def _sum_block(
    block: int, ids: Array, values: Array, table: Array, order: Array, bounds: Array, shift: int
) -> None:
    table[block << shift : (block + 1) << shift].fill(0)
    for i in order[bounds[block] : bounds[block + 1]]:
        source, target = values[i], table[ids[i]]
        for j in range(len(target)):
            target[j] += source[j]


@kernel
def _sum_rows(ids: Array, values: Array, table: Array) -> None:
    """Set each row of the table to the sum of the values that have its id.

    Ids repeat, so a task owns a block of the table's rows rather than of the ids. A stable
    counting sort tells it which ids are its own, which also fixes the order of each sum.
    """
    rows, shift = len(table), 0
    while table.shape[1] << shift < _BLOCK:
        shift += 1
    blocks = ((rows - 1) >> shift) + 1
    # Entry `b + 1` starts as the beginning of block `b` in `order`, and advances to its end.
    bounds, order = np.zeros(blocks + 2, np.intp), np.empty(len(ids), np.intp)
    for i in range(len(ids)):
        bounds[(ids[i] >> shift) + 2] += 1
    for block in range(blocks):
        bounds[block + 2] += bounds[block + 1]
    for i in range(len(ids)):
        entry = (ids[i] >> shift) + 1
        order[bounds[entry]] = i
        bounds[entry] += 1
    arguments = (ids, values, table, order, bounds, shift)
    parallel_for(_sum_block, blocks, arguments, work=values.size + table.size)


class _Lookup(ArrayOp):
    input_dim: Annotated[int, Param("The number of rows in the table.", min=1)]
    output_dim: Annotated[int, Param("The length of each row.", min=1)]
    dtype: Annotated[DType, Param("The dtype of `weight`, unless it has one.")] = np.dtype(
        "float32"
    )
    sparse_grad: Annotated[bool, Param("Make the gradient of `weight` row-sparse.")] = False

    arguments = ("data", "weight")
    non_differentiable = ("data",)
    # Not `widens_float16`, which would convert the whole table to read a few rows of it.
    writes_everything = True

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        return [data, (self.input_dim, self.output_dim)], [(*data, self.output_dim)], []

    def infer_type(self, in_type: Any) -> Any:
        data, weight = in_type
        weight = self.dtype if weight is None else weight
        return [data, weight], [weight], []

    def infer_storage_type(self, in_stype: Any) -> Any:
        return ["default", "row_sparse" if in_stype[1] == "row_sparse" else "default"], [], []

    def infer_storage_type_backward(self, ograd: Any, inputs: Any, *rest: Any) -> Any:
        is_sparse = self.sparse_grad or inputs[1] == "row_sparse"
        return [], [], [], ["default", "row_sparse" if is_sparse else "default"], []

    def forward(self, data: Array, weight: Array, *, call: Call) -> Array:
        return look_up(weight, data, call.output())

    def forward_sparse(self, data: Array, weight: RowSparse, *, call: Call) -> Array:
        return gather(weight.data, weight.find(rows_of(data, self.input_dim)), call.output())

    def backward_sparse(self, grad: Array, data: Array, *, call: Call) -> Any:
        sums, rows = sum_by_id(call, grad, data, self.input_dim)
        return None, RowSparse(sums, rows, (self.input_dim, self.output_dim)).trusted()

    def backward(self, grad: Array, data: Array, *, call: Call) -> Any:
        d_weight, values = call.gradient(1), widened(grad).reshape(-1, self.output_dim)
        is_wide = values.dtype == d_weight.dtype
        sums = d_weight if is_wide else call.scratch(d_weight.shape, values.dtype)
        _sum_rows(rows_of(data, self.input_dim), values, sums)
        if not is_wide:
            with np.errstate(over="ignore"):
                d_weight[...] = sums
        return None, d_weight

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        table, dims = rng.normal(size=(5, 4)), {"input_dim": 5, "output_dim": 4}
        yield Sample("repeated ids", [np.array([[0, 3, 3], [4, 0, 1]]), table], dims)
        yield Sample("float ids, out of range", [np.array([-2, 1.5, 9]), table], dims)
        yield Sample("no ids", [np.empty(0, int), table], dims)
        yield Sample("wrong table", [np.array([0]), table.T], dims, raises=ShapeError)


@register("Embedding")
class Embedding(_Lookup):
    """Look up a row of `weight` for each id in `data`.

    Fractions are dropped. An id out of range takes the nearest row, and NaN takes the first.
    A row-sparse `weight` gives zeros for the rows that it lacks, and has a row-sparse gradient.

    >>> table = nd.array([[5], [7]])
    >>> nd.Embedding(nd.array([0, 9]), table, input_dim=2, output_dim=1).asnumpy().tolist()
    [[5.0], [7.0]]
    """


@register("_contrib_SparseEmbedding")
class SparseEmbedding(Embedding):
    """`Embedding`, with a row-sparse gradient by default.

    An id out of range takes the nearest row, where MXNet raises if the table itself is sparse.

    >>> ids, table = nd.array([1, 0]), nd.array([[5], [7]])
    >>> nd.contrib.SparseEmbedding(ids, table, input_dim=2, output_dim=1).asnumpy().tolist()
    [[7.0], [5.0]]
    """

    sparse_grad: Annotated[bool, Param("Make the gradient of `weight` row-sparse.")] = True
    deterministic: Annotated[bool, Param("Accepted. The gradient always is.")] = False
