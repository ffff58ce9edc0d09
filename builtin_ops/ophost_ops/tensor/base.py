"""What the tensor operators share: base classes, the making of a table's rows, and axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, ArrayOp, ParameterError, Shape, register

#: Decorates a function that may overflow or divide by zero, on which MXNet is silent.
silently = np.errstate(all="ignore")


class TensorOp(ArrayOp):
    """One output, all of it written, whose shape is `output_shape` of the inputs' shapes."""

    writes_everything = True
    any_device = True

    def output_shape(self, *shapes: Any) -> Shape:
        raise NotImplementedError

    def infer_shape(self, in_shape: Any) -> Any:
        return in_shape, [self.output_shape(*in_shape)], []


class SameShape(TensorOp):
    """The inputs and the output all have one shape, so any input tells that of the others."""

    same_shape = True

    def infer_shape(self, in_shape: Any) -> Any:
        shape = next(shape for shape in in_shape if shape is not None)
        return [shape] * len(in_shape), [shape], []


def register_row(
    name: str, aliases: Sequence[str], base: type, doc: str, /, **members: Any
) -> None:
    """Register a subclass of `base` that has these class attributes."""
    members |= {"__doc__": doc, "__module__": base.__module__}
    register(name, aliases=aliases)(type(name, (base,), members))


def store(values: Any, out: Array) -> Array:
    """Broadcast values into `out` and convert them as C would. Call it `silently`."""
    if out.dtype.kind in "iu" and out.itemsize < 4 and np.result_type(values).kind == "f":
        values = values.astype(np.int32)  # so that all processors wrap round alike
    np.copyto(out, values, casting="unsafe")
    return out


def copy_strided(view: Array, out: Array) -> None:
    """`out[...] = view`, for a contiguous `out` and a view of its rank with any strides."""
    if out.size > 4096 and out.shape[-1] <= 4:
        # NumPy's inner loop runs along the last axis, and so short a loop is all overhead.
        view = np.broadcast_to(view, out.shape)
        for column in range(out.shape[-1]):
            out[..., column] = view[..., column]
    else:
        out[...] = view


def filled(out: Array, value: float) -> Array:
    out.fill(value)
    return out


def as_float(values: Array) -> Array:
    """Floats as they are, and integers as float64."""
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def axis_of(axis: int, rank: int, name: str = "axis") -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise ParameterError(f"{name} should be from {-rank} to {rank - 1}, but is {axis}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int, name: str = "axis") -> tuple[int, ...]:
    """Distinct axes, each counted from the front."""
    found = tuple(axis_of(axis, rank, name) for axis in axes)
    if len(set(found)) < len(found):
        raise ParameterError(f"{name} should name each axis at most once, but is {axes}")
    return found


def with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    """The shape with one axis, counted from the front, replaced by any number of others."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


class Reduced(NamedTuple):
    axes: tuple[int, ...]  # ascending
    kept: Shape  # the input's shape, with 1 for each of them
    rest: Shape  # the input's shape without them
    terms: int  # how many elements go into each result


def reduced(shape: Shape, named: tuple[int, ...] | None, exclude: bool = False) -> Reduced:
    chosen = axes_of(named or (), len(shape))
    axes = tuple(axis for axis in range(len(shape)) if not chosen or (axis in chosen) != exclude)
    return Reduced(
        axes,
        tuple(1 if axis in axes else extent for axis, extent in enumerate(shape)),
        tuple(extent for axis, extent in enumerate(shape) if axis not in axes) or (1,),
        math.prod(shape[axis] for axis in axes),
    )
