"""Operators that exist for sparse storage."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    Array,
    BoundsError,
    Call,
    Csr,
    Param,
    ParameterError,
    RowSparse,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.sparse.base import dense
from ophost_ops.tensor.base import SameShape, TensorOp, axis_of


@register("cast_storage")
class CastStorage(SameShape):
    """A copy in another storage type. A sparse result stores only what is not zero.

    >>> nd.cast_storage(nd.array([[0, 0], [1, 2]]), "row_sparse").indices.asnumpy().tolist()
    [1]
    """

    stype: Annotated[Literal["default", "csr", "row_sparse"], Param("The result's storage type.")]

    def infer_storage_type(self, in_stype: Any) -> Any:
        return in_stype, [self.stype], []

    def infer_storage_type_backward(self, ograd: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
        return ograd, inputs, outputs, ograd, []

    def forward(self, data: Any) -> Any:
        return data  # the host copies it, into the inferred storage type

    def backward(self, grad: Any) -> Any:
        return grad

    forward_sparse, backward_sparse = forward, backward

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3))
        yield Sample("dense", [data], {"stype": "default"})
        yield Sample("no such type", [data], {"stype": "coo"}, raises=ParameterError)


@register("_sparse_retain", aliases=["retain"])
class Retain(TensorOp):
    """Keep the rows of `data` that `indices` names, in any order, and make the others zero.

    The result of a row-sparse array stores exactly those rows, unless that array stores none.

    >>> nd.sparse.retain(nd.ones((3, 1)).tostype("row_sparse"), nd.array([2, 0])).asnumpy().tolist()
    [[1.0], [0.0], [1.0]]
    """

    arguments = ("data", "indices")
    non_differentiable = ("indices",)
    any_device = False

    def output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def infer_storage_type(self, in_stype: Any) -> Any:
        stype = "row_sparse" if in_stype[0] == "row_sparse" else "default"
        return [stype, "default"], [stype], []

    def infer_storage_type_backward(self, ograd: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
        incoming = ograd if ograd == outputs else dense(ograd)
        return incoming, [inputs[0], "default"], outputs, [outputs[0], "default"], []

    def _kept(self, data: Array | RowSparse, indices: Array) -> RowSparse:
        count, wide = data.shape[0], indices.astype(np.float64)
        if not ((wide >= 0) & (wide < count)).all():
            raise BoundsError(f"indices should all be from 0 to {count - 1}, but are {indices}")
        rows = np.unique(indices.astype(np.int64))
        if isinstance(data, np.ndarray):
            return RowSparse(data[rows], rows, data.shape)
        return data.with_keys(rows, data.values_at(rows)) if len(data.data) else data

    def forward(self, data: Array, indices: Array) -> Array:
        return self._kept(data, indices).todense()

    def backward(self, grad: Array, indices: Array) -> Any:
        return self.forward(grad, indices), None

    def forward_sparse(self, data: RowSparse, indices: Array) -> RowSparse:
        return self._kept(data, indices)

    def backward_sparse(self, grad: Array | RowSparse, indices: Array) -> Any:
        return self._kept(grad, indices), None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(4, 3))
        yield Sample("repeated rows", [data, np.array([3, 0, 3])])
        yield Sample("no such row", [data, np.array([4])], raises=BoundsError)


@register("_contrib_getnnz")
class GetNnz(TensorOp):
    """How many values a CSR matrix stores, as int64. A dense one counts those that are not zero.

    >>> nd.contrib.getnnz(nd.array([[0, 1], [2, 3]]).tostype("csr"), axis=1).asnumpy().tolist()
    [1, 2]
    """

    axis: Annotated[int | None, Param("0 counts in each column, and 1 in each row.")] = None
    non_differentiable = ("data",)
    any_device = False

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) != 2:
            raise ShapeError(f"data should be a matrix, but is {shapes[0]}")
        return (1,) if self.axis is None else (shapes[0][1 - axis_of(self.axis, 2)],)

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [np.int64], []

    def infer_storage_type(self, in_stype: Any) -> Any:
        return in_stype if in_stype == ["csr"] else dense(in_stype), ["default"], []

    def forward(self, data: Array) -> Any:
        return (data != 0).sum(self.axis, np.int64)

    def forward_sparse(self, data: Csr, *, call: Call) -> Any:
        if self.axis is None:
            return np.int64(len(data.data))
        return np.bincount(data.positions()[1 - self.axis % 2], minlength=call.out_shapes[0][0])

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = np.arange(6).reshape(2, 3) % 4
        yield Sample("all", [data])
        yield Sample("columns", [data], {"axis": 0})
        yield Sample("a vector", [data[0]], raises=ShapeError)
