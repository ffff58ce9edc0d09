"""Each row of `arithmetic` as operators: on two arrays, and on an array and a number."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Annotated, Any, ClassVar

import numpy as np

from ophost import Array, Call, DType, Param, Sample, Shape, ShapeError
from ophost_ops.tensor.arithmetic import BINARY, Binary
from ophost_ops.tensor.base import SameShape, TensorOp, as_float, register_row, silently, store
from ophost_ops.tensor.summation import stretched_axes, sum_into


class _BinaryOp(TensorOp):
    row: ClassVar[Binary]
    #: What the row calls each of the inputs.
    operands: ClassVar[str]
    #: What the row calls each of `backward_needs`.
    kept: ClassVar[tuple[str, ...]]

    def _on_integers(self, a: Any, b: Any, out: Array) -> Array:
        """The result for an integer or boolean `out`. One operand may be a float."""
        a, b = (x.view(np.int8) if x.dtype.kind == "b" else x for x in (a, b))
        is_exact = np.result_type(a, b).kind != "f"
        return store(((is_exact and self.row.exact) or self.row.function)(a, b), out)

    def _slope(self, operand: str, grad: Array, known: dict[str, Any]) -> Any:
        """An operand's gradient, in the output's shape and in floats."""
        side = "ab".index(operand)
        reads = [as_float(known[name]) for name in self.row.reads[side]]
        return self.row.grads[side](as_float(grad), *reads)


class BroadcastOp(_BinaryOp):
    """Two arrays of one dtype, whose shapes are broadcast as in NumPy.

    >>> nd.broadcast_sub(nd.array([[10], [20]]), nd.array([1, 2])).asnumpy().tolist()
    [[9.0, 8.0], [19.0, 18.0]]
    """

    arguments = ("lhs", "rhs")
    operands = "ab"
    inplace = (("lhs", "output"), ("rhs", "output"))

    def infer_type(self, in_type: Any) -> Any:
        inputs, outputs, states = super().infer_type(in_type)
        return [inputs[0] if dtype is None else dtype for dtype in inputs], outputs, states

    def output_shape(self, *shapes: Shape) -> Shape:
        lhs, rhs = shapes
        pairs = list(zip_longest(lhs[::-1], rhs[::-1], fillvalue=1))[::-1]
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ShapeError(
                f"cannot broadcast {lhs} with {rhs}: "
                "counted from the end, two extents should be equal or one of them 1"
            )
        return tuple(b if a == 1 else a for a, b in pairs)

    @silently
    def forward(self, lhs: Array, rhs: Array, *, call: Call) -> Any:
        if lhs.dtype.kind == "f":
            return self.row.function(lhs, rhs, out=call.output())
        return self._on_integers(lhs, rhs, call.output())

    @silently
    def backward(self, grad: Array, *needs: Array, call: Call) -> Any:
        known = dict(zip(self.kept, needs, strict=True))
        return [self._gradient(i, grad, known, call) if call.wants(i) else None for i in (0, 1)]

    def _gradient(self, index: int, grad: Array, known: dict[str, Any], call: Call) -> Any:
        slope, shape = self._slope(self.operands[index], grad, known), call.in_shapes[index]
        if slope.shape == shape and slope.dtype == grad.dtype:
            return slope
        return sum_into(slope, stretched_axes(shape, grad.shape), call.gradient(index))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        lhs, rhs = rng.uniform(0.5, 3, (2, 1, 4)), rng.uniform(0.5, 3, (3, 1))
        yield Sample("both stretched", [lhs, rhs])
        yield Sample("integers", [np.arange(-3, 3).reshape(2, 3), np.array([-2, 0, 3])])
        yield Sample("shapes clash", [lhs, rhs.T], raises=ShapeError)


class ElementwiseOp(SameShape, BroadcastOp):
    """Two arrays of one dtype and one shape.

    >>> nd.elemwise_div(nd.array([-7, 7], dtype="int32"), nd.array([2, 0], dtype="int32")).asnumpy()
    array([-3,  0], dtype=int32)
    """

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        lhs, rhs = rng.uniform(0.5, 3, (2, 2, 3))
        yield Sample("matrices", [lhs, rhs])
        yield Sample("shapes differ", [lhs, rhs[:1]], raises=ShapeError)


class ScalarOp(SameShape, _BinaryOp):
    """An array and a number. The result has the array's dtype.

    With an integer array, MXNet truncates the number first. Here the result is truncated.

    >>> (nd.array([5, -5], dtype="int32") * 0.5).asnumpy().tolist()
    [2, -2]
    """

    scalar: Annotated[int | float, Param("The other operand.", runtime=True)] = 1
    is_int: Annotated[bool, Param("Accepted, and changes nothing.")] = True
    operands = "a"
    inplace = (("data", "output"),)

    @silently
    def forward(self, data: Array, *, call: Call) -> Any:
        is_float = data.dtype.kind == "f"
        number = self.scalar if is_float else _beside_integers(self.scalar, data.dtype)
        a, b = (data, number) if self.operands == "a" else (number, data)
        if is_float:
            return self.row.function(a, b, out=call.output())
        return self._on_integers(a, b, call.output())

    @silently
    def backward(self, grad: Array, *needs: Array, call: Call) -> Any:
        number = (grad.dtype.type if grad.dtype.kind == "f" else np.float64)(self.scalar)
        known = {"a": number, "b": number, **dict(zip(self.kept, needs, strict=True))}
        slope = self._slope(self.operands, grad, known)
        return slope if slope.dtype == grad.dtype else store(slope, call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [rng.uniform(0.5, 3, (2, 3))], {"scalar": 1.75})
        yield Sample("integers", [np.arange(4, dtype=np.uint8)], {"scalar": -2})


def _beside_integers(number: int | float, dtype: DType) -> np.generic:
    """The number in the array's own type if that holds it, else as int64, else as float64."""
    if isinstance(number, int) or number.is_integer():
        for kind in (np.int8 if dtype.kind == "b" else dtype.type, np.int64):
            limits = np.iinfo(kind)
            if limits.min <= number <= limits.max:
                return kind(number)
    return np.float64(number)


def _register(row: Binary, names: str, base: type[_BinaryOp], operands: str, doc: str) -> None:
    arrays = dict(zip(operands, base.arguments, strict=True)) | {"y": "output"}
    sides = [reads for side, reads in zip("ab", row.reads, strict=False) if side in operands]
    kept = tuple(name for name in arrays if any(name in reads for reads in sides))
    name, *aliases = names.split()
    register_row(
        name,
        aliases,
        base,
        f"{row.doc}\n\n{doc}",
        row=row,
        operands=operands,
        kept=kept,
        backward_needs=tuple(arrays[name] for name in kept),
        non_differentiable=() if row.grads else base.arguments,
        # A comparison rounds the number to float16 instead, so that `x == 0.1` can hold.
        widens_float16=bool(row.grads),
    )


_ARRAYS = "`a` is `lhs` and `b` is `rhs`."
_TRUNCATED = "The result is truncated to the dtype of an integer array."

for _row in BINARY:
    _register(_row, _row.broadcast, BroadcastOp, "ab", f"{_ARRAYS} Shapes broadcast as in NumPy.")
    _register(_row, _row.same_shape, ElementwiseOp, "ab", f"{_ARRAYS} They have one shape.")
    _register(_row, _row.scalar, ScalarOp, "a", f"`a` is `data` and `b` is `scalar`. {_TRUNCATED}")
    if _row.reflected:
        _doc = f"`a` is `scalar` and `b` is `data`. {_TRUNCATED}"
        _register(_row, _row.reflected, ScalarOp, "b", _doc)
