"""The kernels of `sum`, `mean`, `max` and `min`."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from ophost import Array, ArrayOp, Call, DType, Shape
from ophost_ops.bulk.blocks import Program
from ophost_ops.bulk.reduce import Reduction
from ophost_ops.bulk.tracing import Trace
from ophost_ops.tensor.base import Reduced


class _Reducing(ArrayOp):
    kind: ClassVar[str] = "sum"

    def divisor(self, over: Reduced) -> int:
        return 1

    def slope(self, over: Reduced, grad: Any, data: Any, output: Any) -> Any:
        return grad

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        over, (shape,) = super().prepare(in_shapes, in_dtypes), in_shapes

        @functools.cache
        def gradient() -> Callable[..., Array]:
            trace = Trace(in_dtypes[0])
            slope = self.slope(over, *(trace.add("array", detail=number) for number in range(3)))
            return Program(trace, slope, [over.kept, shape, over.kept], shape)

        return Reduction(self.kind, shape, over.axes, self.divisor(over)), gradient

    def forward(self, data: Array, *, call: Call) -> Any:
        return call.prepared[0](data, call.output(), call)

    def backward(self, *arrays: Array, call: Call) -> Any:
        return call.prepared[1]()(arrays, call.gradient())


class Sum(_Reducing):
    backward_needs = ()


class Mean(Sum):
    def divisor(self, over: Reduced) -> int:
        return over.terms

    def slope(self, over: Reduced, grad: Any, data: Any, output: Any) -> Any:
        return grad / over.terms


class Max(_Reducing):
    kind = "max"
    backward_needs = ("data", "output")

    def slope(self, over: Reduced, grad: Any, data: Any, output: Any) -> Any:
        return grad * (data == output)


class Min(Max):
    kind = "min"
