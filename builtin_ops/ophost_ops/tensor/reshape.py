"""Operators that keep the elements in their order. Each returns a copy, as in MXNet."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
    reshaped,
)
from ophost_ops.tensor.base import SameShape, TensorOp, axes_of, axis_of, silently, store


class _Reshaping(TensorOp):
    def forward(self, data: Array, *models: Array, call: Call) -> Array:
        return data.reshape(call.out_shapes[0])  # the host copies a view of an input

    def backward(self, grad: Array, *, call: Call) -> Any:
        return grad.reshape(call.in_shapes[0]), *[None] * (len(self.arguments) - 1)


@register("_copy", aliases=["identity"])
class Copy(SameShape, _Reshaping):
    """A copy of the input.

    >>> nd.identity(nd.array([1, 2])).asnumpy().tolist()
    [1.0, 2.0]
    """

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [rng.normal(size=(2, 3))])


@register("BlockGrad", aliases=["stop_gradient"])
class BlockGrad(Copy):
    """A copy of the input, through which no gradient flows.

    >>> x = nd.array([3])
    >>> x.attach_grad()
    >>> with autograd.record():
    ...     y = x * nd.BlockGrad(x)
    >>> y.backward()
    >>> x.grad.asnumpy().tolist()
    [3.0]
    """

    non_differentiable = ("data",)


@register("Cast", aliases=["cast"])
class Cast(SameShape):
    """Convert to another dtype. Fractions are truncated, and integers out of range wrap round.

    >>> nd.cast(nd.array([1.9, -1, 300]), dtype="uint8").asnumpy().tolist()
    [1, 255, 44]
    """

    dtype: Annotated[DType, Param("The result's dtype.")]

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [self.dtype], []

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        return store(data, call.output())

    @silently
    def backward(self, grad: Array, *, call: Call) -> Array:
        return store(grad, call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("to float64", [rng.normal(size=(2, 3))], {"dtype": "float64"})
        yield Sample("from integers", [np.arange(3)], {"dtype": "float16"})
        yield Sample("no such dtype", [np.arange(3)], {"dtype": "real"}, raises=ParameterError)


@register("Reshape", aliases=["reshape"])
class Reshape(_Reshaping):
    """The same elements in another shape.

    In `shape`, 0 copies an extent, -1 is inferred, -2 copies all that remain, -3 merges two, and
    -4 splits one into the two numbers that follow it.

    >>> nd.reshape(nd.zeros((2, 3, 4)), shape=(-4, 1, -1, -3)).shape
    (1, 2, 12)
    """

    shape: Annotated[tuple[int, ...], Param("The new shape.", min=-4)] = ()
    reverse: Annotated[bool, Param("Match the special extents from the right.")] = False
    target_shape: Annotated[
        tuple[int, ...], Param("Used only without `shape`. An extent of 0 is inferred.", min=0)
    ] = ()
    keep_highest: Annotated[bool, Param("With `target_shape`, keep the first extent.")] = False

    def output_shape(self, *shapes: Shape) -> Shape:
        if self.shape:
            return reshaped(shapes[0], self.shape, self.reverse)
        if not self.target_shape:
            raise ParameterError("the parameter shape is required, and should not be empty")
        target = [extent or -1 for extent in self.target_shape]
        return reshaped(shapes[0], [0, *target[1:]] if self.keep_highest else target)

    def refine_shapes(self, in_shape: list[Any], out_shape: list[Any]) -> Any:
        """The size is kept, which tells one unknown extent of the data."""
        (data,), (out,) = in_shape, out_shape
        if out is None and self.shape and min(self.shape) >= -1:
            out = tuple(extent if extent > 0 else None for extent in self.shape)
        if data and out and None not in out and data.count(None) == 1:
            others = math.prod(extent for extent in data if extent is not None)
            if others and math.prod(out) % others == 0:
                data = tuple(math.prod(out) // others if n is None else n for n in data)
        return [data], [out]

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 4))
        yield Sample("special extents", [data], {"shape": (-1, 0), "reverse": True})
        yield Sample("target_shape", [data], {"target_shape": (0, 0), "keep_highest": True})
        yield Sample("another size", [data], {"shape": (5, 5)}, raises=ShapeError)
        yield Sample("no shape", [data], raises=ParameterError)


@register("reshape_like")
class ReshapeLike(_Reshaping):
    """Reshape `lhs` to the shape of `rhs`, or a range of its axes to a range of those of `rhs`.

    >>> nd.reshape_like(nd.zeros((5, 6)), nd.zeros((2, 3)), lhs_begin=1).shape
    (5, 2, 3)
    """

    lhs_begin: Annotated[int | None, Param("The first axis of `lhs` to replace.")] = None
    lhs_end: Annotated[int | None, Param("The axis after the last to replace.")] = None
    rhs_begin: Annotated[int | None, Param("The first axis of `rhs` to use.")] = None
    rhs_end: Annotated[int | None, Param("The axis after the last to use.")] = None
    arguments = ("lhs", "rhs")
    non_differentiable = ("rhs",)

    def output_shape(self, *shapes: Shape) -> Shape:
        lhs, rhs = shapes
        old = _axis_range("lhs", self.lhs_begin, self.lhs_end, len(lhs))
        new = rhs[_axis_range("rhs", self.rhs_begin, self.rhs_end, len(rhs))]
        if math.prod(lhs[old]) != math.prod(new):
            raise ShapeError(f"cannot reshape the extents {lhs[old]} of lhs to {new} of rhs")
        return (*lhs[: old.start], *new, *lhs[old.stop :])

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 6))
        yield Sample("whole", [data, np.zeros((3, 4), np.int32)])
        yield Sample("part", [data, np.zeros((5, 3, 2))], {"lhs_begin": -1, "rhs_begin": 1})
        yield Sample("another size", [data, np.zeros(5)], raises=ShapeError)


def _axis_range(name: str, begin: int | None, end: int | None, rank: int) -> slice:
    start = axis_of(begin or 0, rank, f"{name}_begin")
    stop = rank if end is None else end + rank * (end < 0)
    if not start < stop <= rank:
        raise ParameterError(f"{name}_end should be from {start + 1} to {rank}, but is {end}")
    return slice(start, stop)


@register("Flatten", aliases=["flatten"])
class Flatten(_Reshaping):
    """Merge all axes but the first. A vector becomes a column.

    >>> nd.flatten(nd.zeros((2, 3, 4))).shape
    (2, 12)
    """

    def output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0][0], math.prod(shapes[0][1:])

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("three axes", [rng.normal(size=(2, 3, 4))])
        yield Sample("vector", [rng.normal(size=3)])


@register("expand_dims")
class ExpandDims(_Reshaping):
    """Insert an axis of length 1.

    >>> nd.expand_dims(nd.zeros((2, 3)), axis=-1).shape
    (2, 3, 1)
    """

    axis: Annotated[int, Param("The new axis's place in the result.")]

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        axis = axis_of(self.axis, len(shape) + 1)
        return (*shape[:axis], 1, *shape[axis:])

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3))
        yield Sample("in the middle", [data], {"axis": -2})
        yield Sample("no such axis", [data], {"axis": 3}, raises=ParameterError)


@register("squeeze")
class Squeeze(_Reshaping):
    """Remove axes of length 1. If no axis is left, the shape is (1,).

    >>> nd.squeeze(nd.zeros((1, 3, 1))).shape
    (3,)
    """

    axis: Annotated[tuple[int, ...] | None, Param("Which ones. By default all.")] = None

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        if self.axis is None:
            return tuple(extent for extent in shape if extent != 1) or (1,)
        axes = axes_of(self.axis, len(shape))
        if any(shape[axis] != 1 for axis in axes):
            raise ShapeError(f"data should have length 1 along {self.axis}, but is {shape}")
        return tuple(extent for axis, extent in enumerate(shape) if axis not in axes) or (1,)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(1, 3, 1))
        yield Sample("all", [data])
        yield Sample("the last", [data], {"axis": -1})
        yield Sample("a long axis", [data], {"axis": 1}, raises=ShapeError)
