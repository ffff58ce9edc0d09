"""What quantized convolution and the quantized dense layer share: inputs, bias and range."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ophost import Array, Call, DType, Shape, ShapeError
from ophost_ops.quantization.levels import (
    FLOAT32,
    INT8,
    INT32,
    TOP_LEVEL,
    UINT8,
    QuantizedOp,
    checked_range,
    conversions,
    level_of,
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
    """How the sums of a product become its output."""

    level: float  # of the output
    bias: Array | None = None  # in those levels
    factors: Array | None = None  # from each filter's sums to those levels, if they differ


class QuantizedProduct(QuantizedOp):
    """8-bit data times int8 weights, plus an int8 bias, as exact int32 sums."""

    arguments: ClassVar[tuple[str, ...]] = (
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

    def product_shapes(self, in_shape: Any, weight: Shape, output: Shape) -> Any:
        arrays = [in_shape[0], weight] if self.no_bias else [in_shape[0], weight, weight[:1]]
        inputs, outputs, states = self.shapes(arrays, output)
        for low in range(len(arrays) + 2, 3 * len(arrays), 2):
            if weight[:1] in in_shape[low : low + 2]:  # a range for each filter
                inputs[low : low + 2] = weight[:1], weight[:1]
        return inputs, outputs, states

    def forward(
        self, data: Array, weight: Array, bias: Array | None, *ends: Any, call: Call
    ) -> tuple[Array, ...]:
        level, bias, factors = scaling_of(data, weight, bias, ends, call)
        out = call.output()
        if out.size:
            self.multiply(data, weight, bias if factors is None else None, out, call)
        if factors is not None:  # in the very steps of int8_layer.h
            shape = -1, *[1] * (weight.ndim - 2)
            np.multiply(out, factors.reshape(shape), out=out, dtype=FLOAT32, casting="unsafe")
            out += 0 if bias is None else bias.reshape(shape)
        return with_range(call, out, -level * LARGEST_SUM, level * LARGEST_SUM)


def scaling_of(
    data: Array, weight: Array, bias: Array | None, ends: Sequence[Any], call: Call
) -> Scaling:
    """`ends` are those of the data, the weight and the bias, which is the call's third input.

    The result is kept with the bias, or without one with `min_weight`.
    """
    largest = weight.size // len(weight) * LARGEST_TERM[data.dtype]
    if ends[2].size > 1 or (bias is not None and ends[4].size > 1):
        contents = [end.tobytes() for end in ends if end is not None]
        key: Any = Scaling, data.dtype, largest, len(weight), *contents
        make = functools.partial(_by_filter, data.dtype, len(weight), bias, ends, largest)
    else:
        level, own_level = _levels(data.dtype, *[end.item() for end in ends if end is not None])
        if bias is None:
            return Scaling(level)
        key = Scaling, level, own_level, largest
        make = functools.partial(_with_bias, bias, own_level, level, largest)
    scaling: Scaling = call.derived(4 if bias is None else 2, key, make)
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
        return Scaling(level, converted)
    return _rescaling(np.full(len(bias), level), bias * own_level, largest_sum)


def _by_filter(
    dtype: DType, filters: int, bias: Array | None, ends: Sequence[Any], largest_sum: int
) -> Scaling:
    def levels(low: Array, high: Array, name: str) -> Array:
        pairs = zip(low.tolist(), high.tolist(), strict=True)
        reaches = [magnitude(*checked_range(low, high, name)) for low, high in pairs]
        return np.broadcast_to(np.divide(reaches, TOP_LEVEL[INT8]), filters)

    sum_levels = level_of(dtype, ends[0], ends[1], "data") * levels(ends[2], ends[3], "weight")
    values = np.zeros(filters) if bias is None else bias * levels(ends[4], ends[5], "bias")
    return _rescaling(sum_levels, values, largest_sum)


def _rescaling(sum_levels: Array, bias_values: Array, largest_sum: int) -> Scaling:
    """To the finest levels in which no output can overflow."""
    reach = float(np.max(largest_sum * sum_levels + np.abs(bias_values)))
    level = reach / LARGEST_SUM * (1 + 2**-20)  # with room for float32's rounding
    factors, bias = (each / (level or 1) for each in (sum_levels, bias_values))
    return Scaling(level, np.rint(bias).astype(INT32), factors.astype(FLOAT32))
