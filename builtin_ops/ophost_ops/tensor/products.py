"""Matrix products. A transposed operand is read in place."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import FLOATS, Array, Call, DType, Param, Sample, Shape, ShapeError, register
from ophost_ops.common.matmul import product
from ophost_ops.tensor.base import TensorOp, axis_of, silently

_matmul = silently(np.matmul)


def _multiply(left: Array, right: Array, out: Array, call: Call) -> None:
    """Matrices go to the pool. BLAS keeps products with a vector, which it has routines for."""
    if call.xp is not np or out.ndim > 4 or 1 in out.shape[-2:]:
        _matmul(left, right, out=out)
    elif out.flags.c_contiguous:
        product(left, right, out)
    else:
        product(right.mT, left.mT, out.mT)


class _Product(TensorOp):
    transpose_a: Annotated[bool, Param("Transpose the first operand.")] = False
    transpose_b: Annotated[bool, Param("Transpose the second operand.")] = False
    widens_float16 = True

    def matrices(self, array: Array, index: int, call: Call) -> Array:
        """A view with rows and columns last, of an input (0, 1) or of the output (2)."""
        return array

    def _operand(self, array: Array, index: int, call: Call) -> Array:
        view = self.matrices(array, index, call)
        return view.swapaxes(-1, -2) if (self.transpose_a, self.transpose_b)[index] else view

    def _check_inner(self, left: int, right: int, shapes: tuple[Shape, ...]) -> None:
        if left != right:
            raise ShapeError(
                f"the extents to sum over should be equal, but are {left} and {right}, from "
                f"{shapes[0]} and {shapes[1]} with transpose_a={self.transpose_a} and "
                f"transpose_b={self.transpose_b}"
            )

    def _batched_shape(self, shapes: tuple[Shape, ...], row_axis: int) -> Shape:
        lhs, rhs = (list(shape) for shape in shapes)
        if len(lhs) != len(rhs) or len(lhs) < 2:
            raise ShapeError(f"the operands should have one rank, at least 2, but are {shapes}")
        axis = axis_of(row_axis, len(lhs))
        if axis == len(lhs) - 1:
            raise ShapeError(f"the rows of {shapes[0]} cannot be along its last axis")
        rows, left = (lhs.pop(axis), lhs.pop())[:: -1 if self.transpose_a else 1]
        right, columns = (rhs.pop(axis), rhs.pop())[:: -1 if self.transpose_b else 1]
        if lhs != rhs:
            raise ShapeError(f"the operands should have equal batch extents, but are {shapes}")
        self._check_inner(left, right, shapes)
        return (*lhs[:axis], rows, *lhs[axis:], columns)

    def forward(self, lhs: Array, rhs: Array, *, call: Call) -> Array:
        out, left, right = call.output(), self._operand(lhs, 0, call), self._operand(rhs, 1, call)
        _multiply(left, right, self.matrices(out, 2, call), call)
        return out

    def backward(self, grad: Array, lhs: Array, rhs: Array, *, call: Call) -> Any:
        grad = self.matrices(grad, 2, call)
        d_lhs, d_rhs = (call.gradient(index) if call.wants(index) else None for index in (0, 1))
        if d_lhs is not None:
            right = self._operand(rhs, 1, call).swapaxes(-1, -2)
            _multiply(grad, right, self._operand(d_lhs, 0, call), call)
        if d_rhs is not None:
            left = self._operand(lhs, 0, call).swapaxes(-1, -2)
            _multiply(left, grad, self._operand(d_rhs, 1, call), call)
        return d_lhs, d_rhs


class _Dot(_Product):
    forward_stype: Annotated[
        Literal["default", "csr", "row_sparse"] | None,
        Param("How `dot` stores its result, if an operand is sparse."),
    ] = None
    arguments = ("lhs", "rhs")


@register("dot")
class Dot(_Dot):
    """Sum over the last axis of `lhs` and the first of `rhs`. Two vectors give the shape (1,).

    `transpose_a` sums over the first axis of `lhs` instead, and `transpose_b` over the last of
    `rhs`. The other axes keep their order.

    >>> nd.dot(nd.array([[1, 2], [3, 4]]), nd.array([10, 1])).asnumpy().tolist()
    [12.0, 34.0]
    """

    def _free_extents(self, lhs: Shape, rhs: Shape) -> tuple[Shape, Shape]:
        return lhs[1:] if self.transpose_a else lhs[:-1], rhs[:-1] if self.transpose_b else rhs[1:]

    def output_shape(self, *shapes: Shape) -> Shape:
        lhs, rhs = shapes
        self._check_inner(lhs[0 if self.transpose_a else -1], rhs[-self.transpose_b], shapes)
        rows, columns = self._free_extents(lhs, rhs)
        return rows + columns or (1,)

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> list[Shape]:
        rows, columns = map(math.prod, self._free_extents(*in_shapes))
        inner = in_shapes[0][0 if self.transpose_a else -1]
        return [
            (inner, rows) if self.transpose_a else (rows, inner),
            (columns, inner) if self.transpose_b else (inner, columns),
            (rows, columns),
        ]

    def matrices(self, array: Array, index: int, call: Call) -> Any:
        return array.reshape(call.prepared[index])

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        lhs, rhs = rng.normal(size=(2, 3, 4)), rng.normal(size=(4, 5, 2))
        yield Sample("three axes", [lhs, rhs])
        yield Sample("transposed", [lhs, rhs], {"transpose_a": True, "transpose_b": True})
        yield Sample("vectors", [lhs[0, 0], lhs[0, 1]])
        yield Sample("integers", [np.arange(6).reshape(2, 3), np.arange(3)])
        yield Sample("extents differ", [lhs, lhs], raises=ShapeError)


@register("batch_dot")
class BatchDot(_Dot):
    """The products of the matrices in the last two axes. The other extents must be equal.

    >>> nd.batch_dot(nd.ones((5, 2, 3)), nd.ones((5, 4, 3)), transpose_b=True).shape
    (5, 2, 4)
    """

    def output_shape(self, *shapes: Shape) -> Shape:
        return self._batched_shape(shapes, -2)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        lhs, rhs = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 4, 5))
        yield Sample("plain", [lhs, rhs])
        yield Sample("transposed", [rhs, lhs], {"transpose_a": True, "transpose_b": True})
        yield Sample("batches differ", [lhs, rhs[:1]], raises=ShapeError)


@register("_linalg_gemm2", aliases=["linalg_gemm2"])
class Gemm2(_Product):
    """`alpha` times the products of the matrices in `A` and `B`.

    >>> nd.linalg_gemm2(nd.array([[1, 2]]), nd.array([[3], [4]]), alpha=2).asnumpy().tolist()
    [[22.0]]
    """

    alpha: Annotated[float, Param("The factor.", runtime=True)] = 1.0
    axis: Annotated[int, Param("The axis of the matrices' rows. Columns are the last.")] = -2
    arguments = backward_needs = ("A", "B")
    dtypes = FLOATS

    def output_shape(self, *shapes: Shape) -> Shape:
        return self._batched_shape(shapes, self.axis)

    def matrices(self, array: Array, index: int, call: Call) -> Array:
        return array.swapaxes(self.axis, -2)

    @silently
    def _scaled(self, array: Array | None) -> Any:
        return array if array is None or self.alpha == 1 else np.multiply(array, self.alpha, array)

    def forward(self, lhs: Array, rhs: Array, *, call: Call) -> Any:
        return self._scaled(super().forward(lhs, rhs, call=call))

    def backward(self, grad: Array, lhs: Array, rhs: Array, *, call: Call) -> Any:
        return [self._scaled(each) for each in super().backward(grad, lhs, rhs, call=call)]

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        lhs, rhs = rng.normal(size=(3, 2, 4)), rng.normal(size=(5, 2, 4))
        yield Sample("rows first", [lhs, rhs], {"transpose_b": True, "alpha": -0.5, "axis": 0})
        yield Sample("matrices", [lhs[0], rhs[0]], {"transpose_a": True})
        yield Sample("vectors", [lhs[0, 0], rhs[0, 0]], raises=ShapeError)
