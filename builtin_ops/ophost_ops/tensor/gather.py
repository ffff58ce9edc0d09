"""Operators that read or write at positions given by an array.

Indices may have any dtype, and get no gradient. A fraction is truncated, and NaN is out of range.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    Array,
    BoundsError,
    Call,
    DType,
    Param,
    Sample,
    Shape,
    ShapeError,
    kernel,
    register,
)
from ophost_ops.tensor.base import TensorOp, axis_of, filled, silently, store, with_extent
from ophost_ops.tensor.indices import clipped, joined, mark

_FAR = 2**62


def _whole(indices: Array) -> Array:
    """The indices as a flat int64 array. Those too large for it stay out of every range."""
    if indices.dtype.kind == "f":
        indices = np.fmin(np.fmax(indices, -_FAR, dtype=np.float64), _FAR)
    elif indices.dtype == np.uint64:
        indices = np.minimum(indices, _FAR)
    return indices.astype(np.int64, copy=False).ravel()


def _positions(indices: Array, extent: int, mode: str, lowest: int = 0) -> Any:
    """Flat int64 positions, all in `range(extent)`. "raise" accepts indices from `lowest` on."""
    if mode == "clip" and extent and isinstance(indices, np.ndarray):
        return clipped(indices, extent)
    whole = _whole(indices)
    if whole.size and (mode == "raise" or extent == 0):
        is_bad = (whole < lowest) | (whole >= extent)
        if is_bad.any():
            found = indices.ravel()[is_bad.argmax()]
            raise BoundsError(f"the index {found} is out of range for an axis of length {extent}")
    return whole.clip(0, extent - 1) if mode == "clip" else whole % max(extent, 1)


def _joint_positions(indices: Array, shape: Shape) -> Any:
    """Positions in the flattened leading axes of `shape`, from one row of indices for each."""
    if isinstance(indices, np.ndarray) and (found := joined(indices, shape)) is not None:
        return found
    positions = 0  # on a device, or to tell which index is out of range
    for row, extent in zip(indices, shape, strict=False):
        positions = positions * extent + _positions(row, extent, "raise", lowest=-extent)
    return positions


def _split_at(shape: Shape, start: int, stop: int) -> Shape:
    """The shape with the axes before `start`, those up to `stop`, and the rest each merged."""
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def _gathered_shape(shape: Shape, indices: Shape) -> Shape:
    if len(indices) < 2 or not 1 <= indices[0] <= len(shape):
        raise ShapeError(
            f"indices should be (M, ...) with 2 axes or more, and M from 1 to the {len(shape)} "
            f"axes of {shape}, but is {indices}"
        )
    return indices[1:] + shape[indices[0] :]


@kernel
def _add_rows(positions: Array, rows: Array, table: Array) -> None:
    # Serial on purpose: positions repeat, so two threads could update the same row.
    for outer in range(rows.shape[0]):
        for index in range(rows.shape[1]):
            source, target = rows[outer, index], table[outer, positions[index]]
            for inner in range(len(source)):
                target[inner] += source[inner]


class _Gather(TensorOp):
    """Reads the data as (outer, extent, inner), which `prepare` returns, and selects rows."""

    non_differentiable = ("indices",)
    backward_needs: Any = ("indices",)

    def positions(self, indices: Array, call: Call) -> Any:
        """A flat int64 array, with every element in `range(extent)`."""
        raise NotImplementedError

    def forward(self, data: Array, indices: Array, *, call: Call) -> Array:
        out, positions = call.output(), self.positions(indices, call)
        outer, _, inner = call.prepared
        if call.xp is not np:
            return data.reshape(call.prepared)[:, positions].reshape(out.shape)
        if out.size:
            # NumPy's default mode would copy the result once more.
            rows = out.reshape(outer, positions.size, inner)
            data.reshape(call.prepared).take(positions, 1, rows, "clip")
        return out

    @silently
    def backward(self, grad: Array, indices: Array, *, call: Call) -> Any:
        d_data, positions = call.gradient(), self.positions(indices, call)
        outer, _, inner = call.prepared
        if grad.dtype == np.float16:  # only here, as forward need not widen a whole table
            grad = grad.astype(np.float32)
        sums = d_data if grad.dtype == d_data.dtype else call.scratch(d_data.shape, grad.dtype)
        rows = grad.reshape(outer, positions.size, inner)
        table = filled(sums, 0).reshape(call.prepared)
        if call.xp is np:
            _add_rows(positions, rows, table)
        else:
            key: Any = slice(None), positions
            np.add.at(table, key, rows)
        return (d_data if sums is d_data else store(sums, d_data)), None


@register("take")
class Take(_Gather):
    """The slices of `a` along an axis at `indices`, whose axes take the place of that one.

    By default an index out of range, even -1, takes the nearest slice.

    >>> nd.take(nd.array([[1, 2], [3, 4]]), nd.array([1, -1])).asnumpy().tolist()
    [[3.0, 4.0], [1.0, 2.0]]
    """

    axis: Annotated[int, Param("The axis that is indexed.")] = 0
    mode: Annotated[
        Literal["clip", "raise", "wrap"], Param("What becomes of an index out of range.")
    ] = "clip"
    arguments = ("a", "indices")

    def output_shape(self, *shapes: Shape) -> Shape:
        shape, indices = shapes
        return with_extent(shape, axis_of(self.axis, len(shape)), *indices)

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Shape:
        axis = axis_of(self.axis, len(in_shapes[0]))
        return _split_at(in_shapes[0], axis, axis + 1)

    def positions(self, indices: Array, call: Call) -> Any:
        return _positions(indices, call.prepared[1], self.mode)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, indices = rng.normal(size=(2, 5, 3)), np.array([[0, 4, 4, -1], [7, 2, 1, 1.5]])
        yield Sample("clipped", [data, indices], {"axis": 1})
        yield Sample("wrapped", [data, indices.astype(np.int32)], {"axis": -1, "mode": "wrap"})
        yield Sample("refused", [data, indices], {"mode": "raise"}, raises=BoundsError)


@register("gather_nd")
class GatherND(_Gather):
    """`data[indices[0], indices[1], ...]`. A negative index counts from the end.

    >>> nd.gather_nd(nd.array([[1, 2], [3, 4]]), nd.array([[1, 0], [0, -1]])).asnumpy().tolist()
    [3.0, 2.0]
    """

    arguments = ("data", "indices")

    def output_shape(self, *shapes: Shape) -> Shape:
        return _gathered_shape(*shapes)

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Shape:
        return _split_at(in_shapes[0], 0, in_shapes[1][0])

    def positions(self, indices: Array, call: Call) -> Any:
        return _joint_positions(indices, call.in_shapes[0])

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, indices = rng.normal(size=(3, 4, 5)), np.array([[0, 2, 2], [-1, 1, 1]])
        yield Sample("repeated rows", [data, indices])
        yield Sample("out of range", [data, indices + 1], raises=BoundsError)
        yield Sample("too many axes", [data.ravel(), indices], raises=ShapeError)


def _picked_positions(indices: Array, layout: Shape, mode: str, xp: Any) -> Any:
    """In a flattened (outer, extent, inner) array, the positions of one index for each line."""
    outer, extent, inner = layout
    along = _positions(indices, extent, mode).reshape(outer, inner)
    return ((xp.arange(outer)[:, None] * extent + along) * inner + xp.arange(inner)).ravel()


class _Picking(_Gather):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Shape:
        return 1, math.prod(in_shapes[0]), 1


@register("pick", aliases=["choose_element_0index"])
class Pick(_Picking):
    """One element from each line along an axis. `index` has the shape of `data` without that axis.

    >>> nd.pick(nd.array([[1, 2], [3, 4]]), nd.array([0, 9])).asnumpy().tolist()
    [1.0, 4.0]
    """

    axis: Annotated[int, Param("The axis that is indexed.")] = -1
    keepdims: Annotated[bool, Param("Leave the axis in the result, with length 1.")] = False
    mode: Annotated[Literal["clip", "wrap"], Param("What becomes of an index out of range.")] = (
        "clip"
    )
    arguments = ("data", "index")
    non_differentiable = backward_needs = ("index",)

    def infer_shape(self, in_shape: Any) -> Any:
        shape, given = in_shape
        axis = axis_of(self.axis, len(shape))
        kept, rest = with_extent(shape, axis, 1), with_extent(shape, axis) or (1,)
        index = kept if given is not None and len(given) == len(kept) else rest
        return [shape, index], [kept if self.keepdims else rest], []

    def positions(self, indices: Array, call: Call) -> Any:
        shape = call.in_shapes[0]
        axis = self.axis % len(shape)
        return _picked_positions(indices, _split_at(shape, axis, axis + 1), self.mode, call.xp)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, index = rng.normal(size=(2, 3, 4)), rng.integers(-2, 5, (2, 4))
        yield Sample("middle axis", [data, index], {"axis": 1, "keepdims": True})
        yield Sample("wrapped", [data, index[:, None] * 1.0], {"axis": -2, "mode": "wrap"})
        yield Sample("wrong index", [data, index], raises=ShapeError)


@register("batch_take")
class BatchTake(_Picking):
    """One element from each line along the last axis, in the shape of `indices`. They are clipped.

    >>> nd.batch_take(nd.array([[1, 2], [3, 4]]), nd.array([1, 0])).asnumpy().tolist()
    [2.0, 3.0]
    """

    arguments = ("a", "indices")

    def infer_shape(self, in_shape: Any) -> Any:
        shape, given = in_shape
        lines = shape[:-1] or (1,)
        indices = given if given is not None and math.prod(given) == math.prod(lines) else lines
        return [shape, indices], [indices], []

    def positions(self, indices: Array, call: Call) -> Any:
        return _picked_positions(indices, (indices.size, call.in_shapes[0][-1], 1), "clip", call.xp)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(3, 4))
        yield Sample("matrix", [data, np.array([3, -1, 9], np.int32)])
        yield Sample("too few indices", [data, np.array([0])], raises=ShapeError)


@register("scatter_nd")
class ScatterND(TensorOp):
    """Zeros, but for `out[indices[0], indices[1], ...] = data`.

    Of the values for one position the last stays, though each gets its gradient, as in MXNet.

    >>> nd.scatter_nd(nd.array([5, 7]), nd.array([[1, 0], [0, 1]]), (2, 2)).asnumpy().tolist()
    [[0.0, 7.0], [5.0, 0.0]]
    """

    shape: Annotated[tuple[int, ...], Param("The result's shape.", min=0)]
    arguments = ("data", "indices")
    non_differentiable = ("indices",)

    def infer_shape(self, in_shape: Any) -> Any:
        indices = in_shape[1]
        return [_gathered_shape(self.shape, indices), indices], [self.shape], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Shape:
        return _split_at(self.shape, 0, in_shapes[1][0])[1:]

    def forward(self, data: Array, indices: Array, *, call: Call) -> Array:
        out, positions = filled(call.output(), 0), _joint_positions(indices, self.shape)
        out.reshape(call.prepared)[positions] = data.reshape(positions.size, call.prepared[1])
        return out

    def backward(self, grad: Array, indices: Array, *, call: Call) -> Any:
        rows = grad.reshape(call.prepared)[_joint_positions(indices, self.shape)]
        return rows.reshape(call.in_shapes[0]), None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, indices = rng.normal(size=(3, 5)), np.array([[0, 1, 1], [-1, 1, 2]])
        yield Sample("rows", [data, indices], {"shape": (2, 4, 5)})
        yield Sample("out of range", [data, indices], {"shape": (2, 2, 5)}, raises=BoundsError)
        yield Sample("wrong data", [data, indices], {"shape": (2, 4)}, raises=ShapeError)


@register("one_hot")
class OneHot(TensorOp):
    """Add a last axis that marks each index. One that is out of range, such as -1, marks nothing.

    >>> nd.one_hot(nd.array([2, -1]), depth=3).asnumpy().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """

    depth: Annotated[int, Param("The length of the new axis.", min=0)]
    on_value: Annotated[int | float, Param("The value at the index.")] = 1
    off_value: Annotated[int | float, Param("The value everywhere else.")] = 0
    dtype: Annotated[DType, Param("The result's dtype.")] = np.dtype(np.float32)
    arguments = non_differentiable = ("indices",)

    def output_shape(self, *shapes: Shape) -> Shape:
        return *shapes[0], self.depth

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [self.dtype], []

    @silently
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        values = self.on_value, self.off_value
        return np.array([store(np.array(value), np.empty((), self.dtype)) for value in values])

    def forward(self, indices: Array, *, call: Call) -> Array:
        if call.xp is np:
            return mark(indices, call.prepared, call.output())
        (on, off), whole = call.prepared, _whole(indices)
        out, rows = filled(call.output(), off), np.flatnonzero((whole >= 0) & (whole < self.depth))
        out.reshape(whole.size, self.depth)[rows, whole[rows]] = on
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        indices = np.array([[0, 3, 4], [-1, 1.5, np.nan]])
        yield Sample("some out of range", [indices], {"depth": 4})
        yield Sample("integers", [indices], {"depth": 5, "off_value": -1, "dtype": "int8"})
