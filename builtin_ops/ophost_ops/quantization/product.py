"""What quantized convolution and the quantized dense layer share: inputs, bias and range."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ophost import Array, Call, DType, Shape, ShapeError
from ophost_ops.quantization.levels import (
    INT8,
    INT32,
    TOP_LEVEL,
    UINT8,
    QuantizedOp,
    checked_range,
    conversions,
    magnitude,
    sample_levels,
    sample_range,
    with_range,
)

LARGEST_SUM = TOP_LEVEL[INT32]
#: The greatest magnitude of one term of a sum, by the data's dtype.
LARGEST_TERM: dict[DType, int] = {INT8: 128 * 128, UINT8: 255 * 128}


def check_depth(depth: int, dtype: DType) -> None:
    """Refuse sums that have no terms, or so many that they could overflow."""
    most = LARGEST_SUM // LARGEST_TERM[dtype]
    if not 1 <= depth <= most:
        raise ShapeError(
            f"each output should sum 1 to {most} products of {dtype} data, so that it always fits "
            f"in int32, but would sum {depth}"
        )


def sample_inputs(
    rng: np.random.Generator, dtype: DType, data: Shape, weight: Shape, has_bias: bool = True
) -> list[Array]:
    arrays = [sample_levels(rng, dtype, *data), sample_levels(rng, INT8, *weight)]
    ranges = [*sample_range(0, 2), *sample_range(-1, 0.5)]
    if has_bias:
        return [*arrays, sample_levels(rng, INT8, weight[0]), *ranges, *sample_range(-3, 3)]
    return arrays + ranges


class Scaling(NamedTuple):
    """How the sums of a product become its output. Only one kind of bias is given."""

    sum_level: float
    level: float  # of the output: that of the sums, unless the bias is too large for it
    bias: Array | None = None  # in the sums' levels
    large_bias: Array | None = None  # as real numbers


class QuantizedProduct(QuantizedOp):
    """8-bit data times int8 weights, plus an int8 bias, as exact int32 sums."""

    arguments = (
        *("data", "weight", "bias"),
        *("min_data", "max_data", "min_weight", "max_weight", "min_bias", "max_bias"),
    )

    derives = True

    if TYPE_CHECKING:  # a field of each subclass, at its own place in MXNet's order
        no_bias: bool

    def multiply(
        self, data: Array, weight: Array, bias: Array | None, out: Array, call: Call
    ) -> None:
        """Fill `out`, which is not empty. The bias is in the output's levels."""
        raise NotImplementedError

    def list_arguments(self) -> list[str]:
        return [name for name in self.arguments if not (self.no_bias and name.endswith("bias"))]

    def output_dtype(self, data: DType) -> DType:
        return INT32

    def product_shapes(self, data: Shape, weight: Shape, output: Shape) -> Any:
        return self.shapes([data, weight] if self.no_bias else [data, weight, weight[:1]], output)

    def forward(
        self, data: Array, weight: Array, bias: Array | None, *ends: Any, call: Call
    ) -> tuple[Array, ...]:
        sum_level, level, bias, large_bias = scaling_of(data, weight, bias, ends, call)
        out = call.output()
        if out.size:
            self.multiply(data, weight, bias, out, call)
        if large_bias is not None:
            large_bias = large_bias.reshape(-1, *[1] * (weight.ndim - 2))
            out[...] = np.rint((out * sum_level + large_bias) / level)
        return with_range(call, out, -level * LARGEST_SUM, level * LARGEST_SUM)


def scaling_of(
    data: Array, weight: Array, bias: Array | None, ends: Sequence[Any], call: Call
) -> Scaling:
    """`ends` are those of the data, the weight and the bias, which is the call's third input."""
    level, own_level = _levels(data.dtype, *[end.item() for end in ends if end is not None])
    if bias is None:
        return Scaling(level, level)
    largest = weight.size // len(weight) * LARGEST_TERM[data.dtype]
    key = Scaling, level, own_level, largest
    scaling: Scaling = call.derived(2, key, lambda: _with_bias(bias, own_level, level, largest))
    return scaling


@functools.lru_cache(maxsize=1024)
def _levels(dtype: DType, *ends: float) -> tuple[float, float]:
    """What a level of the sums is worth, and one of the bias."""
    reaches = [
        magnitude(*checked_range(low, high, name))
        for low, high, name in zip(ends[::2], ends[1::2], ("data", "weight", "bias"), strict=False)
    ]
    top = TOP_LEVEL[INT8]
    return reaches[0] / TOP_LEVEL[dtype] * (reaches[1] / top), reaches[-1] / top


def _with_bias(bias: Array, own_level: float, level: float, largest_sum: int) -> Scaling:
    scale = own_level / level if level else math.inf if own_level else 0.0
    converted = np.empty(bias.size, INT32)
    if conversions.rescale_bias(bias, converted, bias.size, scale, LARGEST_SUM - largest_sum):
        return Scaling(level, level, converted)
    values = bias * own_level
    reach = largest_sum * level + float(np.abs(values).max())
    return Scaling(level, reach / LARGEST_SUM, large_bias=values)
