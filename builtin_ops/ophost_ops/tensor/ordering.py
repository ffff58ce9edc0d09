"""Sorting, and the positions of extremes.

Equal elements keep their order, in either direction. NaN sorts last, in either direction.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from ophost import (
    Array,
    ArrayOp,
    Call,
    CLibrary,
    DataError,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.tensor.base import TensorOp, axis_of, filled, silently, store, with_extent

_LIBRARY = CLibrary(Path(__file__).with_name("best.c"))

Axis = Annotated[int | None, Param("The axis to go along. None flattens the array first.")]
Ascending = Annotated[bool, Param("Put the smallest element first.")]
IndexType = Annotated[DType, Param("The dtype of the positions.")]


def _along(shape: Shape, axis: int | None) -> tuple[Shape, int]:
    return ((math.prod(shape),), 0) if axis is None else (shape, axis_of(axis, len(shape)))


def _lines(array: Array, axis: int | None) -> Array:
    """A view of a contiguous array with that axis last."""
    return array.reshape(-1) if axis is None else array.swapaxes(axis, -1)


def _reversed(values: Array) -> Array:
    """Values whose order is the opposite. It is its own inverse, and never overflows."""
    return -values if values.dtype.kind == "f" else ~values


def _order(lines: Array, count: int, ascending: bool) -> Array:
    """The positions of the first `count` elements of each line, once it is sorted."""
    length = lines.shape[-1]
    if isinstance(lines, np.ndarray) and lines.size and lines.dtype.char in "fd":
        # A heap wins while few are kept. float32 has the better alternative, below.
        share = 32 if lines.itemsize == 4 else 4
        if count <= 4 + length // share:
            order = np.empty((*lines.shape[:-1], count), np.int64)
            sizes = lines.size // length, length, count
            _LIBRARY.best(np.ascontiguousarray(lines), lines.itemsize, order, *sizes, ascending)
            return order
    keys = lines if ascending else _reversed(lines)
    is_packable = isinstance(keys, np.ndarray) and keys.dtype == np.float32 and length < 2**32
    if not is_packable or keys.size < 1024:
        return keys.argsort(kind="stable")[..., :count]
    # NumPy's vectorised sort and partition are many times quicker, but not stable. So they get
    # distinct integers: one that is ordered as the float is, above the position.
    bits = keys.view(np.int32)
    ranks = (bits & 0x7FFFFFFF) * ((bits >> 31) | 1)
    ranks[np.isnan(keys)] = 0x7FFFFFFF
    packed = ranks.astype(np.int64, order="C")
    packed <<= 32
    packed |= np.arange(length)
    if count < length:
        packed.partition(count - 1)
        packed = packed[..., :count]
    packed.sort()
    return packed & 0xFFFFFFFF


@silently
def _store_positions(positions: Array, length: int, out: Array) -> None:
    store(positions, out)
    always_fit = length <= (2**24 if out.itemsize >= 4 else 2)
    if not always_fit and not np.array_equal(out, positions):
        raise DataError(
            f"{out.dtype} cannot hold the position {positions[out != positions][0]}. "
            "Use a wider dtype."
        )


def _placed(values: Any, order: Array, axis: int | None, out: Array) -> Array:
    """Fill `out` with zeros, but for `values` at the positions `order` of each line."""
    np.put_along_axis(_lines(filled(out, 0), axis), order, values, -1)
    return out


def _distinct(rng: np.random.Generator) -> Array:
    """Samples that stay apart in float16."""
    return rng.permutation(24).reshape(2, 3, 4) / 8 - 1


class _Sorting(TensorOp):
    axis: Axis = -1
    is_ascend: Ascending = True

    def output_shape(self, *shapes: Shape) -> Shape:
        return _along(shapes[0], self.axis)[0]

    def _order(self, data: Array) -> Array:
        lines = _lines(data, self.axis)
        return _order(lines, lines.shape[-1], self.is_ascend)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = _distinct(rng)
        yield Sample("last axis", [data])
        yield Sample("descending", [data], {"axis": 0, "is_ascend": False})
        yield Sample("flattened", [data], {"axis": None})
        yield Sample("no such axis", [data], {"axis": 3}, raises=ParameterError)


@register("sort")
class Sort(_Sorting):
    """Sort along an axis. NaN comes last in either direction.

    >>> nd.sort(nd.array([1, np.nan, 3]), is_ascend=False).asnumpy().tolist()
    [3.0, 1.0, nan]
    """

    outputs = ("output0",)  # MXNet's name

    def forward(self, data: Array, *, call: Call) -> Array:
        if call.xp is not np:  # where only contiguous lines can be sorted in place
            out, lines = call.output(), _lines(data, self.axis)
            _lines(out, self.axis)[...] = np.take_along_axis(lines, self._order(data), -1)
            return out
        out = store(data.reshape(call.out_shapes[0]), call.output())
        if self.is_ascend:
            _lines(out, self.axis).sort()
            return out
        keys = _reversed(out)
        _lines(keys, self.axis).sort()
        return store(_reversed(keys), out)

    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        return _placed(_lines(grad, self.axis), self._order(data), self.axis, call.gradient())


@register("argsort")
class ArgSort(_Sorting):
    """The positions that would sort each line. Equal elements keep their order, and NaN is last.

    >>> nd.argsort(nd.array([1, 2, 1, 2]), is_ascend=False).asnumpy().tolist()
    [1.0, 3.0, 0.0, 2.0]
    """

    dtype: IndexType = np.dtype(np.float32)
    non_differentiable = ("data",)

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [self.dtype], []

    def forward(self, data: Array, *, call: Call) -> Array:
        out, order = call.output(), self._order(data)
        _store_positions(order, order.shape[-1], _lines(out, self.axis))
        return out


@register("topk")
class TopK(ArrayOp):
    """The `k` largest (or smallest) elements of each line, best first: by default their positions.

    Of equal elements the earlier comes first, and NaN comes last. Only values have a gradient.

    >>> [y.asnumpy().tolist() for y in nd.topk(nd.array([5, 9, 7]), k=2, ret_typ="both")]
    [[9.0, 7.0], [1.0, 2.0]]
    """

    axis: Axis = -1
    k: Annotated[int, Param("How many to select. Below 1, all of them.")] = 1
    ret_typ: Annotated[
        Literal["both", "indices", "mask", "value"],
        Param("`both` gives values, then positions. `mask` is 1 where `data` is selected, else 0."),
    ] = "indices"
    is_ascend: Ascending = False
    dtype: IndexType = np.dtype(np.float32)
    writes_everything = True
    any_device = True

    @property
    def outputs(self) -> Sequence[str]:
        names = {"both": ("output0", "output1"), "value": ("output0",)}  # MXNet's
        return names.get(self.ret_typ, ("output",))

    @property
    def backward_needs(self) -> Sequence[str]:
        return ("data",) if self.ret_typ in ("value", "both") else ()

    def _selected(self, length: int) -> int:
        return self.k if self.k > 0 else length

    def infer_shape(self, in_shape: Any) -> Any:
        shape, axis = _along(in_shape[0], self.axis)
        if self.k > shape[axis]:
            raise ShapeError(
                f"k should be at most the axis's length {shape[axis]}, but is {self.k}"
            )
        selected = with_extent(shape, axis, self._selected(shape[axis]))
        return in_shape, in_shape if self.ret_typ == "mask" else [selected] * len(self.outputs), []

    def infer_type(self, in_type: Any) -> Any:
        dtypes = {"indices": [self.dtype], "both": [in_type[0], self.dtype]}
        return in_type, dtypes.get(self.ret_typ, in_type), []

    def _order(self, lines: Array) -> Array:
        return _order(lines, self._selected(lines.shape[-1]), self.is_ascend)

    def forward(self, data: Array, *, call: Call) -> Any:
        outputs = [call.output(index) for index in range(len(call.out_shapes))]
        lines = _lines(data, self.axis)
        order = self._order(lines)
        if self.ret_typ == "mask":
            _placed(1, order, self.axis, outputs[0])
        if self.ret_typ in ("value", "both"):
            _lines(outputs[0], self.axis)[...] = np.take_along_axis(lines, order, -1)
        if self.ret_typ in ("indices", "both"):
            _store_positions(order, lines.shape[-1], _lines(outputs[-1], self.axis))
        return outputs

    def backward(self, grad: Array, *others: Array, call: Call) -> Array:
        if not self.backward_needs:
            return filled(call.gradient(), 0)
        order = self._order(_lines(others[-1], self.axis))
        return _placed(_lines(grad, self.axis), order, self.axis, call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = _distinct(rng)
        yield Sample("positions", [data])
        yield Sample("both", [data], {"axis": 1, "k": 2, "ret_typ": "both", "dtype": "int32"})
        yield Sample("all values", [data], {"k": 0, "ret_typ": "value", "is_ascend": True})
        yield Sample("flattened mask", [data], {"axis": None, "k": 5, "ret_typ": "mask"})
        yield Sample("too many", [data], {"k": 5}, raises=ShapeError)


def _searched_shape(shape: Shape, axis: int | None, keepdims: bool) -> Shape:
    searched, place = _along(shape, axis)
    if searched[place] == 0:
        raise ShapeError(f"the axis to search should not be empty, but data is {shape}")
    if not keepdims:
        return with_extent(searched, place) or (1,)
    return (1,) * len(shape) if axis is None else with_extent(shape, place, 1)


def _search(find: str, data: Array, axis: int | None, out: Array) -> Array:
    positions = getattr(data, find)(axis, keepdims=True).reshape(out.shape)
    _store_positions(positions, data.size if axis is None else data.shape[axis], out)
    return out


class _Search(TensorOp):
    axis: Axis = None
    keepdims: Annotated[bool, Param("Leave the axis in the result, with length 1.")] = False
    non_differentiable = ("data",)
    find: ClassVar[str]

    def output_shape(self, *shapes: Shape) -> Shape:
        return _searched_shape(shapes[0], self.axis, self.keepdims)

    def forward(self, data: Array, *, call: Call) -> Array:
        return _search(self.find, data, self.axis, call.output())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = _distinct(rng)
        yield Sample("flattened", [data])
        yield Sample("middle axis", [data], {"axis": -2, "keepdims": True})
        yield Sample("empty axis", [data[:0]], {"axis": 0}, raises=ShapeError)


@register("argmax")
class ArgMax(_Search):
    """The position of the first maximum, or of the first NaN, in the input's dtype.

    >>> nd.argmax(nd.array([[1, 7, 7], [9, 2, 3]]), axis=1).asnumpy().tolist()
    [1.0, 0.0]
    """

    find = "argmax"


@register("argmin")
class ArgMin(_Search):
    """The position of the first minimum, or of the first NaN, in the input's dtype.

    >>> nd.argmin(nd.array([[1, 7, 7], [9, 2, 3]]), axis=0).asnumpy().tolist()
    [0.0, 1.0, 1.0]
    """

    find = "argmin"


@register("argmax_channel")
class ArgMaxChannel(TensorOp):
    """`argmax` along the second axis.

    >>> nd.argmax_channel(nd.array([[1, 7], [9, 2]])).asnumpy().tolist()
    [1.0, 0.0]
    """

    non_differentiable = ("data",)

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) < 2:
            raise ShapeError(f"data should have 2 axes or more, but is {shapes[0]}")
        return _searched_shape(shapes[0], 1, keepdims=False)

    def forward(self, data: Array, *, call: Call) -> Array:
        return _search("argmax", data, 1, call.output())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("three axes", [_distinct(rng)])
        yield Sample("vector", [np.ones(3)], raises=ShapeError)
