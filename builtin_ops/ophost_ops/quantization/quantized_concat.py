"""Joining arrays of 8-bit levels, each of its own range."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, InputError, Param, Sample, ShapeError, register
from ophost_ops.quantization.levels import (
    INT8,
    SOURCES,
    TOP_LEVEL,
    UINT8,
    QuantizedOp,
    conversions,
    magnitude,
    read_range,
    sample_levels,
    sample_range,
    shared_dtype,
    with_range,
)
from ophost_ops.tensor.joining import Concat


@register("_contrib_quantized_concat")
class QuantizedConcat(QuantizedOp):
    """`Concat` of levels, in which level 0 stands for 0. The arrays' ranges follow them, in pairs.

    All are rescaled to the widest range. The result is int8 if any of them is.

    >>> x, ends = nd.array([[100]], dtype="int8"), [nd.array([end]) for end in (-1, 1, -2, 2)]
    >>> nd.contrib.quantized_concat(x, x, *ends, num_args=2)[0].asnumpy().tolist()
    [[50, 100]]
    """

    num_args: Annotated[int | None, Param("The number of arrays, if it is given.", min=1)] = None
    dim: Annotated[int, Param("The axis along which the arrays may differ.")] = 1
    arguments = ("*data",)

    def _arrays(self) -> int:
        inputs = len(self.list_arguments())
        # A symbol made without num_args is given the number of all its inputs.
        if inputs % 3 or self.num_args not in (None, inputs // 3, inputs):
            raise InputError(
                f"expected {self.num_args or 'some'} arrays and then the two ends of each one's "
                f"range, but got {inputs} inputs"
            )
        return inputs // 3

    def is_end(self, name: str) -> bool:
        return int(name.removeprefix("arg")) >= self._arrays()

    def infer_shape(self, in_shape: Any) -> Any:
        shapes = list(in_shape[: self._arrays()])
        if None in shapes:
            return self.shapes(shapes, None)
        return self.shapes(shapes, Concat(dim=self.dim).output_shape(*shapes))

    def infer_type(self, in_type: Any) -> Any:
        inputs, outputs, states = super().infer_type(in_type)
        return inputs, [shared_dtype(inputs[: self._arrays()]), *outputs[1:]], states

    def forward(self, *inputs: Array, call: Call) -> tuple[Array, ...]:
        count, out = len(inputs) // 3, call.output()
        ends = zip(inputs[count::2], inputs[count + 1 :: 2], strict=True)
        ranges = [read_range(low, high, f"arg{i}") for i, (low, high) in enumerate(ends)]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        reach, top = magnitude(low, high), TOP_LEVEL[out.dtype]
        parts = []
        for data, own in zip(inputs, ranges, strict=False):
            scale = magnitude(*own) / reach * (top / TOP_LEVEL[data.dtype]) if reach else 0.0
            part = data
            if scale != 1 or data.dtype != out.dtype:
                part, lowest = call.scratch(data.shape, out.dtype), -top * (out.dtype == INT8)
                conversions.quantize(data, SOURCES[data.dtype], part, lowest, data.size, 0, scale)
            parts.append(part)
        np.concatenate(parts, self.dim, out=out)
        return with_range(call, out, *((low, high) if out.dtype == INT8 else (0, reach)))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        signed, unsigned = sample_levels(rng, INT8, 2, 3, 5), sample_levels(rng, UINT8, 2, 4, 5)
        ends = [*sample_range(-1, 2), *sample_range(0, 3)]
        yield Sample("mixed", [signed, unsigned, *ends], {"num_args": 2})
        yield Sample("last axis", [unsigned, unsigned, *ends], {"dim": -1})
        yield Sample("misfit", [signed, unsigned, *ends], {"dim": 0}, raises=ShapeError)
        yield Sample("a range missing", [signed, unsigned, *ends[:2]], raises=InputError)
