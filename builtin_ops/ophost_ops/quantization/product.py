"""What quantized convolution and the quantized dense layer share: inputs, bias and range."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ophost import Array, Call, DataError, DType, Shape, ShapeError
from ophost_ops.quantization.levels import (
    INT8,
    INT32,
    TOP_LEVEL,
    UINT8,
    QuantizedOp,
    conversions,
    level_of,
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


class QuantizedProduct(QuantizedOp):
    """8-bit data times int8 weights, plus an int8 bias, as exact int32 sums."""

    arguments = (
        *("data", "weight", "bias"),
        *("min_data", "max_data", "min_weight", "max_weight", "min_bias", "max_bias"),
    )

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
        level = level_of(data.dtype, ends[0], ends[1], "data")
        level *= level_of(INT8, ends[2], ends[3], "weight")
        if bias is not None:
            room = LARGEST_SUM - weight.size // len(weight) * LARGEST_TERM[data.dtype]
            bias = _in_levels(bias, level_of(INT8, ends[4], ends[5], "bias"), level, room)
        out = call.output()
        if out.size:
            self.multiply(data, weight, bias, out, call)
        return with_range(call, out, -level * LARGEST_SUM, level * LARGEST_SUM)


def _in_levels(bias: Array, own_level: float, level: float, room: int) -> Array:
    """The bias in the output's levels, of which the sums leave it `room`."""
    scale = own_level / level if level else math.inf if own_level else 0.0
    converted = np.empty(bias.size, INT32)
    if not conversions.rescale_bias(bias, converted, bias.size, scale, room):
        raise DataError(
            f"the bias should stay within {room * level:.6g}, so that adding it to any sum fits in "
            f"int32, but reaches {np.abs(bias.astype(int)).max() * own_level:.6g}. "
            "Widen the range of the data or of the weight."
        )
    return converted
