"""Convolution of 8-bit data."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from ophost import (
    Array,
    Call,
    CLibrary,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    current_instruction_set,
    register,
)
from ophost_ops.common.window import Dilation, KernelSize, Padding, Stride, Window
from ophost_ops.quantization.levels import INT8, UINT8
from ophost_ops.quantization.packed_layout import PackedLayout
from ophost_ops.quantization.product import (
    LARGEST_SUM,
    LARGEST_TERM,
    QuantizedProduct,
    check_depth,
    sample_inputs,
)

_library = CLibrary(Path(__file__).with_suffix(".c"))
_LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


class _Method(NamedTuple):
    table: Array
    is_winograd: bool
    scratch: Shape


class _Methods(dict[str, _Method]):
    """The method for each instruction set. `winograd` is given if it is exact here, and quicker."""

    def __init__(self, direct: Array, winograd: Array | None = None) -> None:
        self._direct, self._winograd = direct, winograd

    def __missing__(self, variant: str) -> _Method:
        table = self._direct
        if self._winograd is not None and _library.has_winograd():
            table = self._winograd
        self[variant] = _Method(table, table is self._winograd, (_library.scratch_words(table),))
        return self[variant]


def _winograd_layout(window: Window) -> PackedLayout | None:
    """The 4x4 windows that each give 2x2 outputs, if the convolution is a plain 3x3."""
    if (window.kernel, window.stride[1:], window.dilate[1:]) != ((1, 3, 3), (1, 1), (1, 1)):
        return None
    depth, height, width = window.out
    stride, out = (window.stride[0], 2, 2), (depth, -(-height // 2), -(-width // 2))
    return PackedLayout(dataclasses.replace(window, kernel=(1, 4, 4), stride=stride, out=out))


def _winograd_pays(
    direct: PackedLayout, winograd: PackedLayout, images: int, channels: int, filters: int
) -> bool:
    """Compare estimates, in cycles of AVX2, whose tiles hold 16 positions."""
    direct_tiles, tiles = (images * -(-layout.positions // 16) for layout in (direct, winograd))
    transforms = tiles * (24 * channels + 64 * filters) + 8 * channels * filters
    return 8 * tiles * channels * filters + transforms < direct_tiles * filters * (
        4.5 * channels + 8
    )


@register("_contrib_quantized_conv")
class QuantizedConv(QuantizedProduct):
    """Convolution of 8-bit levels, in 1 to 3 dimensions. Returns exact int32 sums and their range.

    Levels, the bias and the limits on a sum are those of `quantized_fully_connected`. Padding is
    level 0, and channels come first. MXNet adds the bias without converting it to the output's
    levels, and gives uint8 data twice the range; this does neither.

    >>> x, w = nd.array([[[1, 2, 255]]], dtype="uint8"), nd.array([[[1, -128]]], dtype="int8")
    >>> ends = [nd.array([end]) for end in (0, 1, -1, 1)]
    >>> out = nd.contrib.quantized_conv(x, w, *ends, kernel=2, num_filter=1, no_bias=True)
    >>> out[0].asnumpy().tolist()
    [[[-255, -32638]]]
    """

    kernel: KernelSize
    stride: Stride = ()
    dilate: Dilation = ()
    pad: Padding = ()
    num_filter: Annotated[int, Param("The number of output channels.", min=1)]
    num_group: Annotated[int, Param("Convolve this many runs of channels apart.", min=1)] = 1
    workspace: Annotated[int, Param("Changes nothing.", min=0)] = 1024
    no_bias: Annotated[bool, Param("Leave out the bias and its range.")] = False
    cudnn_tune: Annotated[
        Literal["fastest", "limited_workspace", "off"] | None, Param("Changes nothing.")
    ] = None
    cudnn_off: Annotated[bool, Param("Changes nothing.")] = False
    layout: Annotated[
        Literal["NCW", "NCHW", "NCDHW"] | None, Param("The order of the axes: channels first.")
    ] = None

    def validate(self) -> None:
        if self.num_filter % self.num_group:
            raise ParameterError(
                f"num_filter should be a multiple of num_group={self.num_group}, "
                f"but is {self.num_filter}"
            )
        if self.layout not in (None, _LAYOUTS.get(len(self.kernel))):
            raise ParameterError(f"layout {self.layout} does not go with kernel {self.kernel}")

    def window(self, data: Shape) -> Window:
        return Window.over(data[2:], self.kernel, self.stride, self.dilate, self.pad)

    def infer_shape(self, in_shape: Any) -> Any:
        return self.product_shapes(in_shape, *self.weight_and_output(in_shape[0]))

    def weight_and_output(self, data: Shape) -> tuple[Shape, Shape]:
        window = self.window(data)
        if data[1] % self.num_group:
            raise ShapeError(
                f"the channels should be a multiple of num_group={self.num_group}, "
                f"but data is {data}"
            )
        weight = (self.num_filter, data[1] // self.num_group, *self.kernel)
        return weight, (data[0], self.num_filter, *window.out)

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        window = self.window(in_shapes[0]).as_3d()
        images, channels = in_shapes[0][0], in_shapes[1][1]
        filters, depth = self.num_filter // self.num_group, channels * window.taps
        check_depth(depth, in_dtypes[0])
        sizes = images, self.num_group, channels, filters, window.out
        direct, winograd = PackedLayout(window), _winograd_layout(window)
        if (
            winograd is not None
            and 4 * depth * LARGEST_TERM[in_dtypes[0]] <= LARGEST_SUM  # its sums are 4 times ours
            and _winograd_pays(direct, winograd, images, channels, filters)
        ):
            return _Methods(direct.table(*sizes), winograd.table(*sizes))
        return _Methods(direct.table(*sizes))

    def multiply(
        self, data: Array, weight: Array, bias: Array | None, out: Array, call: Call
    ) -> None:
        variant = current_instruction_set()
        table, is_winograd, scratch_shape = call.prepared[variant]

        def pack() -> Array:
            packed = np.empty(_library.packed_words(table, is_winograd), np.uint32)
            _library.pack(table, is_winograd, weight, packed)
            return packed

        packed = call.derived(1, (QuantizedConv, variant, is_winograd), pack)
        scratch = call.scratch(scratch_shape, np.uint32)
        _library.convolve(table, is_winograd, data, data.dtype == INT8, packed, bias, out, scratch)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        plain = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 19}
        inputs = sample_inputs(rng, UINT8, (2, 21, 13, 15), (19, 21, 3, 3))
        yield Sample("3x3", inputs, plain)
        yield Sample("wrong weight", inputs, plain | {"num_filter": 4}, raises=ShapeError)
        yield Sample("uneven groups", inputs, plain | {"num_group": 3}, raises=ParameterError)
        grouped = {"kernel": (2, 3), "stride": (3, 2), "dilate": (2, 1), "num_group": 2}
        inputs = sample_inputs(rng, INT8, (3, 10, 7, 9), (4, 5, 2, 3), has_bias=False)
        yield Sample("grouped", inputs, grouped | {"num_filter": 4, "no_bias": True})
        inputs = sample_inputs(rng, INT8, (2, 3, 4, 5, 6), (7, 3, 2, 1, 3))
        yield Sample("volume", inputs, {"kernel": (2, 1, 3), "pad": (1, 0, 2), "num_filter": 7})
