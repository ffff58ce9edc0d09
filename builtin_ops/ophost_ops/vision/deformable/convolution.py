"""The two deformable convolutions: their parameters, shapes and samples."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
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
from ophost_ops.common.window import Dilation, KernelSize, Padding, Stride, Window
from ophost_ops.vision.deformable.geometry import Geometry
from ophost_ops.vision.deformable.passes import Operands, backpropagate, convolve, sum_filters

_MOST_PIXELS = 2**31 - 1  # points hold them as int32
_Layout = Annotated[Literal["NCHW"] | None, Param("The order of the axes; only NCHW exists.")]


class _Deformable(ArrayOp):
    kernel: KernelSize
    stride: Stride = ()
    dilate: Dilation = ()
    pad: Padding = ()
    num_filter: Annotated[int, Param("The number of output channels.", min=1)]
    num_group: Annotated[
        int, Param("Split channels and filters into this many separate convolutions.", min=1)
    ] = 1
    num_deformable_group: Annotated[
        int, Param("Split the channels into this many runs, each with its own offsets.", min=1)
    ] = 1
    workspace: Annotated[int, Param("Accepted and ignored.", min=0)] = 1024
    no_bias: Annotated[bool, Param("Leave out the bias input.")] = False
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def validate(self) -> None:
        if len(self.kernel) != 2:
            raise ParameterError(f"kernel should be (height, width), but is {self.kernel}")
        if self.num_filter % self.num_group:
            raise ParameterError(
                f"num_group={self.num_group} should divide num_filter={self.num_filter}"
            )

    def list_arguments(self) -> list[str]:
        return list(self.arguments[:-1] if self.no_bias else self.arguments)

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        window = self._window(data)
        images, channels = data[:2]
        points = self.num_deformable_group * window.taps
        shapes = {
            "data": data,
            "offset": (images, 2 * points, *window.out),
            "mask": (images, points, *window.out),
            "weight": (self.num_filter, channels // self.num_group, *self.kernel),
            "bias": (self.num_filter,),
        }
        output = (images, self.num_filter, *window.out)
        return [shapes[name] for name in self.list_arguments()], [output], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Geometry:
        data, groups = in_shapes[0], (self.num_group, self.num_deformable_group)
        return Geometry(data, in_dtypes[0], self._window(data), self.num_filter, *groups)

    def _window(self, data: Shape) -> Window:
        if len(data) != 4 or data[1] == 0:
            raise ShapeError(f"data should be (batch, channels > 0, height, width), but is {data}")
        if data[2] * data[3] > _MOST_PIXELS:
            raise ShapeError(f"an image should have under 2**31 pixels, but data is {data}")
        for name in ("num_group", "num_deformable_group"):
            if data[1] % (groups := getattr(self, name)):
                raise ShapeError(f"{name}={groups} should divide the channels of data {data}")
        return Window.over(data[2:], self.kernel, self.stride, self.dilate, self.pad)

    def _gradients(self, grad: Array, operands: Operands, call: Call) -> tuple[Any, ...]:
        """Those of data, offset, mask, weight and bias."""
        modulated = operands.mask is not None
        weight, bias = 2 + modulated, 3 + modulated
        # The offset's and the mask's are made together, from the same dot products.
        moves = call.wants(1) or (modulated and call.wants(2))
        d_data = call.gradient(0) if call.wants(0) else None
        d_offset = call.gradient(1) if moves else None
        d_mask = call.gradient(2) if moves and modulated else None
        d_weight = d_bias = None
        if call.wants(0) or moves or call.wants(weight):
            given = d_data, d_offset, d_mask
            d_weight = backpropagate(grad, operands, *given, call.wants(weight), call)
        if not self.no_bias and call.wants(bias):
            d_bias = call.gradient(bias)
            sum_filters(grad, d_bias)
        return d_data, d_offset, d_mask, d_weight, d_bias

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        def inputs(data: Shape, params: dict[str, Any]) -> list[Array]:
            shapes = cls(**params).infer_shape([data])[0]
            arrays = [rng.normal(size=shape) for shape in shapes]
            # Away from whole numbers, where the samples have kinks and jumps.
            arrays[1] = np.round(arrays[1]) + rng.uniform(0.1, 0.9, shapes[1])
            return arrays

        plain = {"kernel": (3, 2), "num_filter": 4}
        arrays = inputs((2, 3, 5, 7), plain)
        yield Sample("plain", arrays, plain)
        window = {"kernel": (2, 3), "stride": (2, 1), "dilate": (1, 2), "pad": (1, 2)}
        grouped = window | {"num_filter": 4, "num_group": 2, "num_deformable_group": 3}
        yield Sample("groups", inputs((1, 6, 5, 4), grouped), grouped)
        unbiased = {"kernel": (1, 1), "num_filter": 2, "no_bias": True}
        yield Sample("no bias", inputs((3, 19, 4, 5), unbiased), unbiased)
        yield Sample("no groups", arrays, plain | {"num_group": 0}, raises=ParameterError)
        yield Sample("uneven groups", arrays, plain | {"num_group": 2}, raises=ShapeError)
        yield Sample("offsets too few", arrays, plain | {"pad": (1, 0)}, raises=ShapeError)
        yield Sample("one axis", arrays, plain | {"kernel": (3,)}, raises=ParameterError)


@register("_contrib_DeformableConvolution")
class DeformableConvolution(_Deformable):
    """A 2-D convolution whose taps are moved by `offset`, and read by bilinear interpolation.

    `offset` has the output's extents. Its channels run (deformable group, tap, dy then dx), in
    pixels. A sample outside `[0, n)` on either axis is 0, as is one at a NaN offset, and a sample
    in `[n - 1, n)` reads the last pixel. Models trained in MXNet rely on this border, which is not
    torchvision's: for that, use `ModulatedDeformableConvolution` with a mask of ones.

    >>> row, one = nd.array([[[[1, 2]]]]), nd.ones((1, 1, 1, 1))
    >>> offset = nd.array([[[[0, 0]], [[0.5, 0.5]]]])
    >>> nd.contrib.DeformableConvolution(
    ...     row, offset, one, kernel=(1, 1), num_filter=1, no_bias=True
    ... ).asnumpy().tolist()
    [[[[1.5, 2.0]]]]
    """

    layout: _Layout = None
    arguments = ("data", "offset", "weight", "bias")

    def forward(
        self, data: Array, offset: Array, weight: Array, bias: Array | None, *, call: Call
    ) -> Array:
        return convolve(Operands(data, offset, None, weight), bias, call)

    def backward(
        self, grad: Array, data: Array, offset: Array, weight: Array, *, call: Call
    ) -> Any:
        operands = Operands(data, offset, None, weight)
        d_data, d_offset, _, d_weight, d_bias = self._gradients(grad, operands, call)
        return d_data, d_offset, d_weight, d_bias


@register("_contrib_ModulatedDeformableConvolution")
class ModulatedDeformableConvolution(_Deformable):
    """`DeformableConvolution` with each sample multiplied by `mask`, and another border.

    The mask's channels run (deformable group, tap). It is used as given, without a sigmoid. Each
    of a sample's four neighbours is 0 if it lies outside, as in torchvision. MXNet has the
    gradient on GPUs only.

    >>> row, one = nd.array([[[[1, 2]]]]), nd.ones((1, 1, 1, 1))
    >>> offset, mask = nd.array([[[[0, 0]], [[0.5, 0.5]]]]), nd.array([[[[10, 1]]]])
    >>> nd.contrib.ModulatedDeformableConvolution(
    ...     row, offset, mask, one, kernel=(1, 1), num_filter=1, no_bias=True
    ... ).asnumpy().tolist()
    [[[[15.0, 1.0]]]]
    """

    im2col_step: Annotated[int, Param("Accepted and ignored.", min=0)] = 64
    layout: _Layout = None
    arguments = ("data", "offset", "mask", "weight", "bias")

    def forward(
        self,
        data: Array,
        offset: Array,
        mask: Array,
        weight: Array,
        bias: Array | None,
        *,
        call: Call,
    ) -> Array:
        return convolve(Operands(data, offset, mask, weight), bias, call)

    def backward(
        self, grad: Array, data: Array, offset: Array, mask: Array, weight: Array, *, call: Call
    ) -> Any:
        return self._gradients(grad, Operands(data, offset, mask, weight), call)
