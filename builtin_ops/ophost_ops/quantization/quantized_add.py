"""The sum of two arrays of 8-bit levels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ophost import Array, Call, DType, DTypeError, Sample, ShapeError, register
from ophost_ops.quantization.levels import (
    INT8,
    INT32,
    TOP_LEVEL,
    UINT8,
    conversions,
    magnitude,
    read_range,
    sample_levels,
    sample_range,
    shared_dtype,
    with_range,
)
from ophost_ops.quantization.quantize import Calibrated, CalibratedHigh, CalibratedLow, to_levels


def sum_factors(dtypes: Sequence[DType], reaches: Sequence[float]) -> list[int]:
    """How many int32 levels a level of each term is worth, in the sum of their ranges."""
    total = sum(reaches) or 1
    return [
        int(reach / total * TOP_LEVEL[INT32] / TOP_LEVEL[dtype])
        for dtype, reach in zip(dtypes, reaches, strict=True)
    ]


@register("_contrib_quantized_elemwise_add")
class QuantizedAdd(Calibrated):
    """Add 8-bit levels of two ranges, in which level 0 stands for 0.

    The result is int32, in a range that is the sum of the two. With a calibrated range it is
    requantized: to uint8 if both terms are, and else to int8.

    >>> x, ends = nd.array([127, -64], dtype="int8"), [nd.array([end]) for end in (-1, 1, -2, 2)]
    >>> out = nd.contrib.quantized_elemwise_add(x, x, *ends, min_calib_range=0, max_calib_range=4)
    >>> out[0].asnumpy().tolist()
    [95, -48]
    """

    min_calib_range: CalibratedLow = None
    max_calib_range: CalibratedHigh = None
    arguments = ("lhs", "rhs", "lhs_min", "lhs_max", "rhs_min", "rhs_max")

    def infer_shape(self, in_shape: Any) -> Any:
        return self.shapes([in_shape[0]] * 2, in_shape[0])

    def infer_type(self, in_type: Any) -> Any:
        inputs, outputs, states = super().infer_type(in_type)
        dtype = shared_dtype(inputs[:2]) if self.calibration() else INT32
        return inputs, [dtype, *outputs[1:]], states

    def forward(self, lhs: Array, rhs: Array, *ends: Array, call: Call) -> tuple[Array, ...]:
        ranges = read_range(ends[0], ends[1], "lhs"), read_range(ends[2], ends[3], "rhs")
        reaches, calibration = [magnitude(*each) for each in ranges], self.calibration()
        left, right = sum_factors((lhs.dtype, rhs.dtype), reaches)
        out = call.scratch(lhs.shape, INT32) if calibration else call.output()
        conversions.add_levels(
            lhs, lhs.dtype == INT8, left, rhs, rhs.dtype == INT8, right, out, out.size
        )
        if calibration:
            return to_levels(call, out, 0, magnitude(*calibration), sum(reaches) / TOP_LEVEL[INT32])
        return with_range(call, out, -sum(reaches), sum(reaches))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        signed, unsigned = sample_levels(rng, INT8, 3, 5), sample_levels(rng, UINT8, 3, 5)
        ends = [*sample_range(-1, 2), *sample_range(0, 3)]
        yield Sample("mixed", [signed, unsigned, *ends])
        calibrated = {"min_calib_range": 0, "max_calib_range": 4}
        yield Sample("calibrated", [unsigned, unsigned, *ends], calibrated)
        yield Sample("two shapes", [signed, unsigned[1:], *ends], raises=ShapeError)
        yield Sample("floats", [signed, np.zeros((3, 5)), *ends], raises=DTypeError)
