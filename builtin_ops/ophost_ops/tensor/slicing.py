"""Operators that select a range along some axes."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    BoundsError,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.tensor.base import TensorOp, axes_of, axis_of, filled

_ALL = slice(None)


class _Slicing(TensorOp):
    def ranges(self, *shapes: Shape) -> dict[int, slice]:
        """What is selected along each axis that is not taken whole."""
        raise NotImplementedError

    def _key(self, *shapes: Shape) -> tuple[slice, ...]:
        ranges = self.ranges(*shapes)
        return tuple(ranges.get(axis, _ALL) for axis in range(len(shapes[0])))

    def output_shape(self, *shapes: Shape) -> Shape:
        pairs = zip(shapes[0], self._key(*shapes), strict=True)
        return tuple(len(range(extent)[part]) for extent, part in pairs)

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        return self._key(*in_shapes)

    def forward(self, data: Array, *models: Array, call: Call) -> Any:
        return data[call.prepared]  # the host copies a view of an input

    def backward(self, grad: Array, *, call: Call) -> Any:
        d_data = call.gradient() if grad.shape == call.in_shapes[0] else filled(call.gradient(), 0)
        d_data[call.prepared] = grad
        return d_data, *[None] * (len(self.arguments) - 1)


@register("slice", aliases=["crop"])
class Slice(_Slicing):
    """`data[begin[0]:end[0]:step[0], begin[1]:end[1]:step[1], ...]`, by Python's rules.

    >>> nd.slice(nd.array([[1, 2, 3], [4, 5, 6]]), (1, None), (2, None), (1, -2)).asnumpy().tolist()
    [[6.0, 4.0]]
    """

    begin: Annotated[tuple[int | None, ...], Param("The first index along each leading axis.")]
    end: Annotated[tuple[int | None, ...], Param("The index at which to stop along each.")]
    step: Annotated[tuple[int | None, ...], Param("The step along each. By default 1.")] = ()

    def validate(self) -> None:
        if len(self.end) != len(self.begin) or len(self.step) not in (0, len(self.begin)):
            raise ParameterError(
                "begin, end and step should be equally long, "
                f"but are {self.begin}, {self.end} and {self.step}"
            )
        if 0 in self.step:
            raise ParameterError(f"step should hold no 0, but is {self.step}")

    def ranges(self, *shapes: Shape) -> dict[int, slice]:
        if len(self.begin) > len(shapes[0]):
            raise ShapeError(f"begin is for {len(self.begin)} axes, but data is {shapes[0]}")
        return dict(enumerate(map(slice, self.begin, self.end, self.step or [1] * len(self.end))))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, bounds = rng.normal(size=(3, 5, 2)), {"begin": (1, None), "end": (9, 0)}
        yield Sample("backwards", [data], bounds | {"step": (None, -3)})
        yield Sample("nothing", [data], bounds)
        yield Sample("no step", [data], bounds | {"step": (1, 0)}, raises=ParameterError)
        yield Sample("too few axes", [data.ravel()], bounds, raises=ShapeError)


@register("slice_axis")
class SliceAxis(_Slicing):
    """The range `begin:end` along one axis. Unlike in `slice`, it must lie within the axis.

    >>> nd.slice_axis(nd.array([[1, 2, 3]]), axis=1, begin=-2, end=None).asnumpy().tolist()
    [[2.0, 3.0]]
    """

    axis: Annotated[int, Param("The axis to cut.")]
    begin: Annotated[int, Param("The first index. A negative one counts from the end.")]
    end: Annotated[int | None, Param("The index after the last. None goes to the end.")]

    def ranges(self, *shapes: Shape) -> dict[int, slice]:
        axis = axis_of(self.axis, len(shapes[0]))
        extent = shapes[0][axis]
        bounds = self.begin, extent if self.end is None else self.end
        start, stop = (index + extent * (index < 0) for index in bounds)
        if not 0 <= start <= stop <= extent:
            raise BoundsError(
                f"{self.begin}:{self.end} should be a range within axis {axis} of {shapes[0]}"
            )
        return {axis: slice(start, stop)}

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 5, 3))
        yield Sample("middle", [data], {"axis": -2, "begin": 1, "end": -1})
        yield Sample("too far", [data], {"axis": 0, "begin": 1, "end": 3}, raises=BoundsError)


@register("slice_like")
class SliceLike(_Slicing):
    """The leading part of `data` that is as long as `shape_like` along the given axes.

    >>> nd.slice_like(nd.zeros((4, 5)), nd.zeros((2, 3)), axes=1).shape
    (4, 3)
    """

    axes: Annotated[tuple[int, ...], Param("The axes of `data` to cut. By default all.")] = ()
    arguments = ("data", "shape_like")
    non_differentiable = ("shape_like",)

    def ranges(self, *shapes: Shape) -> dict[int, slice]:
        shape, model = shapes
        axes = [axis_of(axis, len(shape), "axes") for axis in self.axes or range(len(shape))]
        if max(axes) >= len(model) or (not self.axes and len(model) != len(shape)):
            raise ShapeError(f"shape_like should have the axes of data {shape}, but is {model}")
        if any(model[axis] > shape[axis] for axis in axes):
            raise ShapeError(f"shape_like should be no longer than data {shape}, but is {model}")
        return {axis: slice(model[axis]) for axis in axes}

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, model = rng.normal(size=(3, 5)), np.zeros((4, 2), np.int32)
        yield Sample("one axis", [data, model], {"axes": -1})
        yield Sample("larger model", [data, model], raises=ShapeError)


@register("reverse", aliases=["flip"])
class Reverse(_Slicing):
    """Reverse the order of the elements along some axes.

    >>> nd.flip(nd.array([[1, 2], [3, 4]]), axis=1).asnumpy().tolist()
    [[2.0, 1.0], [4.0, 3.0]]
    """

    axis: Annotated[tuple[int, ...], Param("The axes to reverse.")]
    same_shape = True

    def ranges(self, *shapes: Shape) -> dict[int, slice]:
        return dict.fromkeys(axes_of(self.axis, len(shapes[0])), slice(None, None, -1))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 4))
        yield Sample("two axes", [data], {"axis": (0, -1)})
        yield Sample("no such axis", [data], {"axis": 3}, raises=ParameterError)
