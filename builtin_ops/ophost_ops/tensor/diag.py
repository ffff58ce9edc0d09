"""Diagonals."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, Param, ParameterError, Sample, Shape, register
from ophost_ops.tensor.base import TensorOp, axes_of, filled


@register("diag")
class Diag(TensorOp):
    """A diagonal of a matrix, or the square matrix that has a vector as its diagonal.

    With more axes, the diagonal of two of them becomes the last axis.

    >>> nd.diag(nd.array([[1, 2, 3], [4, 5, 6]]), k=1).asnumpy().tolist()
    [2.0, 6.0]
    """

    k: Annotated[int, Param("How far above the main diagonal.", min=-(2**31), max=2**31 - 1)] = 0
    axis1: Annotated[int, Param("The axis of the rows. Not used for a vector.")] = 0
    axis2: Annotated[int, Param("The axis of the columns. Not used for a vector.")] = 1

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        if len(shape) == 1:
            return (shape[0] + abs(self.k),) * 2
        rows, columns = axes_of((self.axis1, self.axis2), len(shape), "(axis1, axis2)")
        length = min(shape[rows] + min(self.k, 0), shape[columns] - max(self.k, 0))
        others = (extent for axis, extent in enumerate(shape) if axis not in (rows, columns))
        return *others, max(length, 0)

    def _diagonal(self, matrices: Array, call: Call) -> Array:
        axes = (0, 1) if len(call.in_shapes[0]) == 1 else (self.axis1, self.axis2)
        return matrices.diagonal(self.k, *axes)

    def _embedded(self, values: Array, out: Array, call: Call) -> Array:
        diagonal = self._diagonal(filled(out, 0), call)
        if call.xp is np:
            diagonal.setflags(write=True)  # NumPy hands out diagonals read-only
        diagonal[...] = values
        return out

    def forward(self, data: Array, *, call: Call) -> Any:
        if data.ndim == 1:
            return self._embedded(data, call.output(), call)
        return self._diagonal(data, call)

    def backward(self, grad: Array, *, call: Call) -> Any:
        if len(call.in_shapes[0]) == 1:
            return self._diagonal(grad, call)
        return self._embedded(grad, call.gradient(), call)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(3, 2, 4))
        yield Sample("vector", [data[0, 0]], {"k": -1})
        yield Sample("three axes", [data], {"k": 1, "axis1": -1, "axis2": 0})
        yield Sample("beyond the corner", [data], {"k": 5})
        yield Sample("one axis twice", [data], {"axis1": 1}, raises=ParameterError)
