"""Flattening that carries a range along."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ophost import Array, Call, DTypeError, Sample, register
from ophost_ops.quantization.levels import (
    INT8,
    QuantizedOp,
    read_range,
    sample_levels,
    sample_range,
    with_range,
)


@register("_contrib_quantized_flatten")
class QuantizedFlatten(QuantizedOp):
    """Merge all axes of 8-bit data but the first. The dtype and the range pass through.

    >>> x = nd.array([[[1, 2], [3, 4]]], dtype="int8")
    >>> nd.contrib.quantized_flatten(x, nd.array([-1]), nd.array([1]))[0].asnumpy().tolist()
    [[1, 2, 3, 4]]
    """

    arguments = ("data", "min_data", "max_data")

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        return self.shapes([data], (data[0], math.prod(data[1:])))

    def forward(self, data: Array, low: Array, high: Array, *, call: Call) -> tuple[Array, ...]:
        return with_range(call, data.reshape(call.out_shapes[0]), *read_range(low, high, "data"))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("images", [sample_levels(rng, INT8, 2, 3, 4, 5), *sample_range(-1, 2)])
        yield Sample("floats", [np.zeros((2, 3)), *sample_range(-1, 2)], raises=DTypeError)
