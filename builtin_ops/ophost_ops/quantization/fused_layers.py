"""The operators that `fusion.py` puts in a bound graph. They are never saved."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from ophost import (
    Array,
    ArrayOp,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.quantization.epilogue import Narrowing, epilogue_of
from ophost_ops.quantization.layer import Layer
from ophost_ops.quantization.levels import (
    INT8,
    LARGEST_FLOAT32,
    UINT8,
    magnitude,
    read_range,
    sample_levels,
    sample_range,
    with_range,
)
from ophost_ops.quantization.product import QuantizedProduct, check_depth, sample_inputs, scaling_of
from ophost_ops.quantization.quantized_conv import QuantizedConv
from ophost_ops.quantization.quantized_dense import QuantizedFullyConnected

Reach = Annotated[float, Param("The larger end of the range.", min=0, max=LARGEST_FLOAT32)]
Rectifies = Annotated[bool, Param("Apply ReLU.")]
_RESIDUAL = ("residual", "min_residual", "max_residual")


class _Prepared(NamedTuple):
    layer: Layer
    product: Narrowing
    total: Narrowing | None


class FusedProduct(QuantizedProduct):
    """A product, `requantize` and perhaps ReLU. With `sum_type`, a residual is then added, and the
    sum goes through the same two steps."""

    out_type: Annotated[Literal["int8", "uint8"], Param("The product's levels.")] = "int8"
    reach: Reach = 1.0
    rectifies: Rectifies = False
    sum_type: Annotated[Literal["int8", "uint8"] | None, Param("The sum's levels.")] = None
    sum_reach: Reach = 1.0
    sum_rectifies: Rectifies = False
    arguments = (*QuantizedProduct.arguments, *_RESIDUAL)

    def layer(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Layer:
        raise NotImplementedError

    def list_arguments(self) -> list[str]:
        return [name for name in super().list_arguments() if self.sum_type or name not in _RESIDUAL]

    def output_dtype(self, data: DType) -> DType:
        return np.dtype(self.sum_type or self.out_type)

    def product_shapes(self, in_shape: Any, weight: Shape, output: Shape) -> Any:
        inputs, outputs, states = super().product_shapes(in_shape, weight, output)
        if self.sum_type:
            inputs[-len(_RESIDUAL)] = output
        return inputs, outputs, states

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        product, total = Narrowing(np.dtype(self.out_type), self.reach, self.rectifies), None
        if self.sum_type:
            total = Narrowing(np.dtype(self.sum_type), self.sum_reach, self.sum_rectifies)
        return _Prepared(self.layer(in_shapes, in_dtypes), product, total)

    def forward(
        self, data: Array, weight: Array, bias: Array | None, *rest: Any, call: Call
    ) -> tuple[Array, ...]:
        layer, product, total = call.prepared
        *ends, residual, low, high = rest
        level, bias, factors = scaling_of(data, weight, bias, ends, call)
        if total is None:
            table = epilogue_of(level, product)
        else:
            reach = magnitude(*read_range(low, high, "residual"))
            table = epilogue_of(level, product, total, residual.dtype, reach)
        out = call.output()
        if out.size:
            layer.run(call, data, weight, bias, out, table, factors, residual)
        return with_range(call, out, *(total or product).range())


@register("_fused_quantized_conv")
class FusedConv(FusedProduct, QuantizedConv):
    """`quantized_conv` in two dimensions, with the steps after it. The output has channels last."""

    channels_last: Annotated[bool, Param("The data's channels are last too.")] = False

    def validate(self) -> None:
        super().validate()
        if len(self.kernel) != 2:
            raise ParameterError(f"kernel should have two extents, but is {self.kernel}")

    def _channels_first(self, data: Shape) -> Shape:
        return (data[0], data[-1], *data[1:-1]) if self.channels_last else data

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        weight, (images, filters, *extents) = self.weight_and_output(self._channels_first(data))
        return self.product_shapes(in_shape, weight, (images, *extents, filters))

    def layer(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Layer:
        data, channels, groups = self._channels_first(in_shapes[0]), in_shapes[1][1], self.num_group
        window = self.window(data)
        check_depth(channels * window.taps, in_dtypes[0])
        sizes = data[0], groups, channels, self.num_filter // groups
        return Layer(window, *sizes, in_dtypes[0], not self.channels_last)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        plain = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 19, "reach": 30}
        inputs = sample_inputs(rng, UINT8, (2, 21, 5, 7), (19, 21, 3, 3))
        yield Sample("3x3", inputs, plain | {"rectifies": True})
        summed = plain | {"sum_type": "uint8", "sum_reach": 40}
        residual = [sample_levels(rng, INT8, 2, 5, 7, 19), *sample_range(-9, 9)]
        yield Sample("residual", inputs + residual, summed)
        yield Sample("misfit", inputs + residual, summed | {"pad": (0, 0)}, raises=ShapeError)
        depthwise = {"kernel": (2, 3), "stride": (2, 1), "num_group": 9, "num_filter": 9}
        inputs = sample_inputs(rng, INT8, (2, 5, 7, 9), (9, 1, 2, 3))
        yield Sample("depthwise", inputs, depthwise | {"channels_last": True, "reach": 5})


@register("_fused_quantized_fully_connected")
class FusedFullyConnected(FusedProduct, QuantizedFullyConnected):
    """`quantized_fully_connected`, with the steps after it."""

    def layer(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Layer:
        return QuantizedFullyConnected.prepare(self, in_shapes, in_dtypes)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        inputs = sample_inputs(rng, UINT8, (3, 5, 9), (7, 45))
        yield Sample("flattened", inputs, {"num_hidden": 7, "reach": 20})


@register("_move_quantized_channels")
class MoveChannels(ArrayOp):
    """Move the channels of a batch of images from the second axis to the last, or back."""

    to_last: Annotated[bool, Param("The direction.")] = True
    non_differentiable = ("data",)
    writes_everything = True

    def _order(self) -> Shape:
        return (0, 2, 3, 1) if self.to_last else (0, 3, 1, 2)

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if len(data) != 4:
            raise ShapeError(f"data should have four axes, but is {data}")
        return [data], [tuple(data[axis] for axis in self._order())], []

    def forward(self, data: Array, *, call: Call) -> Array:
        out = call.output()
        out[...] = data.transpose(self._order())
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = sample_levels(rng, INT8, 2, 3, 4, 5)
        yield Sample("to last", [data])
        yield Sample("to second", [data], {"to_last": False})
