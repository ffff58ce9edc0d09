"""The kernels of the regression outputs and of `SequenceMask`."""

import functools
import math
from typing import Any

from ophost import Array, ArrayOp, Call, DType, Shape
from ophost_ops.bulk.blocks import Program
from ophost_ops.bulk.tracing import Trace, Traced, TracedCall


class Regression(ArrayOp):
    def prepare(self: Any, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        trace, shape = Trace(in_dtypes[0]), in_shapes[0]
        data, label = (trace.add("array", detail=number) for number in range(2))
        output = super().forward(data, label, call=TracedCall(trace, 2))
        slope = self._slope(data, label, math.prod(shape[1:]), Traced(trace))
        forward = None if output is data else Program(trace, output, [shape], shape)
        return forward, Program(trace, slope, [shape, shape], shape)

    def forward(self, data: Array, label: Array, *, call: Call) -> Any:
        return call.prepared[0]([data], call.output()) if call.prepared[0] else data

    def backward(self, output: Array, label: Array, *, call: Call) -> Any:
        if label.dtype != output.dtype:
            return super().backward(output, label, call=call)
        return call.prepared[1]([output, label], call.gradient()), None


@functools.lru_cache(maxsize=256)
def _masking(shape: Shape, dtype: DType) -> Program:
    trace = Trace(dtype)
    is_kept, source = (trace.add("array", detail=number) for number in range(2))
    masked = trace.add("where", [is_kept, source, trace.add("field", detail=0)])
    return Program(trace, masked, [shape[:2] + (1,) * (len(shape) - 2), shape], shape)


class SequenceMask(ArrayOp):
    def _mask(self: Any, source: Array, lengths: Array, value: float, out: Array) -> Array:
        is_kept = self._time_first(self._is_kept(out, lengths)).astype(out.dtype, order="C")
        return _masking(out.shape, out.dtype)([is_kept, source], out, (value, 0))
