"""Operators that repeat elements. Each is a broadcast between two reshapes."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, DType, Param, ParameterError, Sample, Shape, ShapeError, register
from ophost_ops.tensor.base import (
    TensorOp,
    axes_of,
    axis_of,
    copy_strided,
    silently,
    with_extent,
)
from ophost_ops.tensor.summation import stretched_axes, sum_into


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _stretched(shape: Shape, target: Shape) -> Shape:
    """`target`, if an array of this shape can be broadcast to it."""
    pairs = zip(_padded(shape, len(target)), target, strict=False)
    if len(shape) > len(target) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ShapeError(f"cannot broadcast {shape} to {target}: only an extent of 1 can change")
    return target


def _with_extents(shape: Shape, extents: dict[int, int]) -> Shape:
    return _stretched(shape, tuple(extents.get(axis, own) for axis, own in enumerate(shape)))


class _Repeating(TensorOp):
    def broadcast(self, *shapes: Shape) -> tuple[Shape, Shape]:
        """Shapes of one rank for the input and the output, in which one broadcasts to the other."""
        result = self.output_shape(*shapes)
        return _padded(shapes[0], len(result)), result

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        pairs = [pair for pair in zip(*self.broadcast(*in_shapes), strict=True) if pair != (1, 1)]
        narrow, wide = zip(*pairs or [(1, 1)], strict=True)
        return narrow, wide, stretched_axes(narrow, wide)

    def forward(self, data: Array, *models: Array, call: Call) -> Array:
        (narrow, wide, _), out = call.prepared, call.output()
        copy_strided(data.reshape(narrow), out.reshape(wide))
        return out

    @silently
    def backward(self, grad: Array, *, call: Call) -> Any:
        _, wide, axes = call.prepared
        d_data = sum_into(grad.reshape(wide), axes, call.gradient())
        return d_data, *[None] * (len(self.arguments) - 1)


@register("broadcast_to")
class BroadcastTo(_Repeating):
    """Repeat along axes of length 1, and along new leading ones, to reach a shape.

    >>> nd.broadcast_to(nd.array([[1], [2]]), shape=(0, 2)).asnumpy().tolist()
    [[1.0, 1.0], [2.0, 2.0]]
    """

    shape: Annotated[tuple[int, ...], Param("The result's shape. 0 keeps an extent.", min=0)] = ()

    def output_shape(self, *shapes: Shape) -> Shape:
        pairs = zip(self.shape, _padded(shapes[0], len(self.shape)), strict=False)
        return _stretched(shapes[0], tuple(wanted or own for wanted, own in pairs))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(3, 1))
        yield Sample("two axes", [data], {"shape": (2, 0, 4)})
        yield Sample("a long axis", [data], {"shape": (6, 1)}, raises=ShapeError)


@register("broadcast_axis", aliases=["broadcast_axes"])
class BroadcastAxis(_Repeating):
    """Repeat along the given axes, which have length 1.

    >>> nd.broadcast_axis(nd.zeros((1, 2, 1)), axis=(0, 2), size=(3, 4)).shape
    (3, 2, 4)
    """

    axis: Annotated[tuple[int, ...], Param("The axes to lengthen.")] = ()
    size: Annotated[tuple[int, ...], Param("The new length of each.", min=0)] = ()

    def validate(self) -> None:
        if len(self.axis) != len(self.size):
            raise ParameterError(f"size should match axis {self.axis}, but is {self.size}")

    def output_shape(self, *shapes: Shape) -> Shape:
        axes = axes_of(self.axis, len(shapes[0]))
        return _with_extents(shapes[0], dict(zip(axes, self.size, strict=True)))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(1, 3, 1))
        yield Sample("two axes", [data], {"axis": (-1, 0), "size": (4, 2)})
        yield Sample("a long axis", [data], {"axis": 1, "size": 6}, raises=ShapeError)
        yield Sample("no size", [data], {"axis": 0}, raises=ParameterError)


@register("broadcast_like")
class BroadcastLike(_Repeating):
    """Broadcast `lhs` to the shape of `rhs`, or some of its axes to the lengths of some of those.

    >>> nd.broadcast_like(nd.zeros((1, 2)), nd.zeros((3, 4)), lhs_axes=0, rhs_axes=1).shape
    (4, 2)
    """

    lhs_axes: Annotated[tuple[int, ...] | None, Param("The axes to lengthen. By default all.")] = (
        None
    )
    rhs_axes: Annotated[tuple[int, ...] | None, Param("The axis of `rhs` for each of them.")] = None
    arguments = ("lhs", "rhs")
    non_differentiable = ("rhs",)

    def validate(self) -> None:
        if len(self.lhs_axes or ()) != len(self.rhs_axes or ()):
            raise ParameterError(
                f"rhs_axes should match lhs_axes {self.lhs_axes}, but is {self.rhs_axes}"
            )

    def output_shape(self, *shapes: Shape) -> Shape:
        lhs, rhs = shapes
        if not self.lhs_axes or not self.rhs_axes:
            return _stretched(lhs, rhs)
        axes = axes_of(self.lhs_axes, len(lhs), "lhs_axes")
        extents = [rhs[axis_of(axis, len(rhs), "rhs_axes")] for axis in self.rhs_axes]
        return _with_extents(lhs, dict(zip(axes, extents, strict=True)))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, model = rng.normal(size=(1, 3)), np.zeros((2, 3), np.int32)
        yield Sample("whole", [data, model])
        yield Sample("one axis", [data, model.T], {"lhs_axes": 0, "rhs_axes": -1})
        yield Sample("a long axis", [data, model.T], raises=ShapeError)


@register("tile")
class Tile(_Repeating):
    """Repeat the whole array along each axis. The shape and `reps` are matched from the right.

    >>> nd.tile(nd.array([1, 2]), reps=(1, 2)).asnumpy().tolist()
    [[1.0, 2.0, 1.0, 2.0]]
    """

    reps: Annotated[tuple[int, ...], Param("The number of copies along each axis.", min=0)]

    def _pairs(self, shape: Shape) -> list[tuple[int, int]]:
        return list(
            zip(_padded(self.reps, len(shape)), _padded(shape, len(self.reps)), strict=True)
        )

    def output_shape(self, *shapes: Shape) -> Shape:
        return tuple(copies * extent for copies, extent in self._pairs(shapes[0]))

    def broadcast(self, *shapes: Shape) -> tuple[Shape, Shape]:
        pairs = self._pairs(shapes[0])
        return sum(((1, extent) for _, extent in pairs), ()), sum(pairs, ())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3))
        yield Sample("more axes", [data], {"reps": (2, 1, 4)})
        yield Sample("fewer axes", [data], {"reps": 2})
        yield Sample("negative", [data], {"reps": -1}, raises=ParameterError)


@register("repeat")
class Repeat(_Repeating):
    """Repeat each element along an axis.

    >>> nd.repeat(nd.array([[1], [2]]), repeats=2).asnumpy().tolist()
    [1.0, 1.0, 2.0, 2.0]
    """

    repeats: Annotated[int, Param("The number of copies of each element.", min=0)]
    axis: Annotated[int | None, Param("The axis. None flattens the array first.")] = None

    def _along(self, shape: Shape) -> tuple[Shape, int]:
        if self.axis is None:
            return (math.prod(shape),), 0
        return shape, axis_of(self.axis, len(shape))

    def output_shape(self, *shapes: Shape) -> Shape:
        shape, axis = self._along(shapes[0])
        return with_extent(shape, axis, shape[axis] * self.repeats)

    def broadcast(self, *shapes: Shape) -> tuple[Shape, Shape]:
        shape, axis = self._along(shapes[0])
        outer, inner = math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])
        return (outer, 1, inner), (outer, self.repeats, inner)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 4))
        yield Sample("flattened", [data], {"repeats": 2})
        yield Sample("middle axis", [data], {"repeats": 3, "axis": -2})
        yield Sample("no copies", [data], {"repeats": 0, "axis": 0})
