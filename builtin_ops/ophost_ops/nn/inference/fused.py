"""Layers on images with their channels last, with the steps that follow them as an epilogue."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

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
from ophost_ops.common.window import Dilation, Extents, KernelSize, Padding, Stride
from ophost_ops.nn.convolution import Convolution, Deconvolution, Filters, Groups
from ophost_ops.nn.inference.terms import NO_GRADIENT
from ophost_ops.nn.tiled.depthwise import Depthwise
from ophost_ops.nn.tiled.direct import Layer
from ophost_ops.nn.tiled.layer import MOST_GRIDS, MOST_TAPS, Direction
from ophost_ops.nn.tiled.library import SPARE, Epilogue, table
from ophost_ops.nn.tiled.route import Route

_MOST_REACH = 128


class FusedLayer(ArrayOp):
    low: Annotated[float, Param("The least result.", min=-math.inf)] = -math.inf
    high: Annotated[float, Param("The greatest result.", min=-math.inf)] = math.inf
    has_slope: Annotated[bool, Param("Multiply what is below zero by its slope.")] = False
    has_residual: Annotated[bool, Param("Take the input `residual`.")] = False
    dtypes = (np.float32,)
    writes_everything = True

    def list_arguments(self) -> list[str]:
        return list(self.arguments[: None if self.has_residual else -1])

    def _inferred(self, inputs: list[Shape], out: Shape) -> Any:
        inputs = [*inputs, (4, out[3] + SPARE), out]
        return inputs[: None if self.has_residual else -1], [out], []

    def _epilogue(self, terms: Array, residual: Array | None) -> Epilogue:
        return Epilogue(terms, residual, self.low, self.high, self.has_slope)

    @classmethod
    def _sample(cls, rng: np.random.Generator, name: str, data: Shape, **params: Any) -> Sample:
        inputs = [
            rng.normal(size=s).astype(np.float32) for s in cls(**params).infer_shape([data])[0]
        ]
        return Sample(name, inputs, params, skip_gradient=NO_GRADIENT)


def _images(shape: Shape) -> Shape:
    if len(shape) != 4 or not shape[3]:
        raise ShapeError(f"data should be (count, height, width, channels), but is {shape}")
    return shape


@register("_fused_scale")
class FusedScale(FusedLayer):
    """`clip(leaky((data - centre) * scale + shift + residual))` on NHWC, with `_channel_terms`.

    >>> terms = nd._internal._channel_terms(steps="multiply=2 add=1", channels=2)
    >>> nd._internal._fused_scale(nd.array([[[[-3, 3]]]]), terms, low=0).asnumpy().tolist()
    [[[[0.0, 7.0]]]]
    """

    arguments = ("data", "terms", "residual")
    inplace = (("data", "output"),)

    def infer_shape(self, in_shape: Any) -> Any:
        return self._inferred([_images(in_shape[0])], in_shape[0])

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Route:
        return Route(in_shapes[0][3], mapped_pixels=table(math.prod(in_shapes[0][:3])))

    def forward(self, data: Array, terms: Array, residual: Array | None, *, call: Call) -> Array:
        out = call.output()
        call.prepared.run(data, None, self._epilogue(terms, residual), out, call)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield cls._sample(rng, "clipped", (1, 3, 5, 19), low=0, high=1)
        yield cls._sample(rng, "residual", (2, 3, 5, 4), has_residual=True, has_slope=True)


@register("_fused_convolution")
class FusedConvolution(FusedLayer):
    """`_fused_scale` of a 2-D `Convolution`, whose weight is as for NCHW. No centre is taken off.

    >>> terms = nd._internal._channel_terms(steps="add=1", channels=1)
    >>> data, weight = nd.array([[[[1, 2]]]]), nd.array([[[[10]], [[100]]]])
    >>> nd._internal._fused_convolution(data, weight, terms, kernel=(1, 1), num_filter=1).asscalar()
    np.float32(211.0)
    """

    kernel: KernelSize
    stride: Stride = ()
    dilate: Dilation = ()
    pad: Padding = ()
    num_filter: Filters
    num_group: Groups = 1
    arguments = ("data", "weight", "terms", "residual")
    derives = True
    plain: ClassVar[type[Convolution | Deconvolution]] = Convolution

    @staticmethod
    def serves(op: Any) -> bool:
        """Whether a layer's window is small enough to pad images of any size for it."""
        reach = max(op.kernel, default=0) * max(op.dilate, default=1)
        return (
            len(op.kernel) == 2
            and math.prod(op.kernel) <= MOST_TAPS
            and math.prod(op.stride) <= MOST_GRIDS
            and max(reach, 2 * max(op.pad, default=0)) <= _MOST_REACH
        )

    def validate(self) -> None:
        if not self.serves(self):
            raise ParameterError(f"the window should have 2 axes, and span at most {_MOST_REACH}")

    def _plain(self) -> Convolution | Deconvolution:
        shared = self.plain.fields().keys() & self.fields().keys()
        return self.plain(**{name: getattr(self, name) for name in shared}, no_bias=True)

    def infer_shape(self, in_shape: Any) -> Any:
        count, height, width, channels = _images(in_shape[0])
        (_, weight), (out,), _ = self._plain().infer_shape([(count, channels, height, width)])
        return self._inferred([in_shape[0], weight], (count, *out[2:], out[1]))

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Route:
        (count, *extents, channels), groups = in_shapes[0], self.num_group
        window, is_transposed = self._plain().window(tuple(extents))[0], self.plain is Deconvolution
        if channels == self.num_filter == groups and not is_transposed and Depthwise.suits(window):
            return Depthwise(window, count, channels)
        layer = Layer(groups, channels // groups, self.num_filter // groups, window.taps)
        return Direction(window, count, layer, is_transposed)

    def forward(
        self, data: Array, weight: Array, terms: Array, residual: Array | None, *, call: Call
    ) -> Array:
        route, out = call.prepared, call.output()
        route.run(data, route.packed(weight, 1, call), self._epilogue(terms, residual), out, call)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        six = {"kernel": (2, 3), "num_filter": 6, "stride": (2, 1), "pad": (0, 1)}
        yield cls._sample(rng, "groups", (2, 5, 7, 4), **six, num_group=2, low=0)
        yield cls._sample(rng, "depthwise", (2, 5, 7, 6), **six, num_group=6, has_residual=True)


@register("_fused_deconvolution")
class FusedDeconvolution(FusedConvolution):
    """The same of a 2-D `Deconvolution`.

    >>> terms = nd._internal._channel_terms(steps="add=1", channels=1)
    >>> inputs = nd.array([[[[2]]]]), nd.array([[[[10, 100]]]]), terms
    >>> nd._internal._fused_deconvolution(*inputs, kernel=(1, 2), num_filter=1).asnumpy().tolist()
    [[[[21.0], [201.0]]]]
    """

    adj: Annotated[Extents, Param("As for Deconvolution.", min=0)] = ()
    target_shape: Annotated[Extents, Param("As for Deconvolution.", min=0)] = ()
    plain = Deconvolution
