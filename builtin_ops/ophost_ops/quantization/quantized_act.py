"""ReLU of 8-bit levels."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np

from ophost import Array, Call, Param, ParameterError, Sample, register
from ophost_ops.quantization.levels import (
    BYTES,
    INT8,
    QuantizedOp,
    read_range,
    sample_levels,
    sample_range,
    with_range,
)


@register("_contrib_quantized_act")
class QuantizedAct(QuantizedOp):
    """Raise negative levels to 0. The dtype and the range pass through.

    >>> x, ends = nd.array([-5, 7], dtype="int8"), (nd.array([-1]), nd.array([1]))
    >>> nd.contrib.quantized_act(x, *ends, act_type="relu")[0].asnumpy().tolist()
    [0, 7]
    """

    act_type: Annotated[Literal["relu"], Param("The function.")]
    arguments = ("data", "min_data", "max_data")

    def forward(self, data: Array, low: Array, high: Array, *, call: Call) -> tuple[Array, ...]:
        ends = read_range(low, high, "data")
        out = call.output()
        out.fill(0)  # NumPy has vector code for the maximum of two arrays, but not with a number
        return with_range(call, np.maximum(data, out, out=out), *ends)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        for dtype in BYTES:
            inputs = [sample_levels(rng, dtype, 3, 5), *sample_range(0, 2)]
            yield Sample(dtype.name, inputs, {"act_type": "relu"})
        inputs = [sample_levels(rng, INT8, 3), *sample_range(-1, 2)]
        yield Sample("tanh", inputs, {"act_type": "tanh"}, raises=ParameterError)
