"""Convolution, and Deconvolution, which is the same map in the other direction."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from ophost import Array, Call, DType, Param, ParameterError, Sample, Shape, ShapeError, register
from ophost_ops.common.transpose import transpose_matrices
from ophost_ops.common.window import Dilation, Extents, KernelSize, Padding, Stride, Window
from ophost_ops.nn.biased import BiasedLayer
from ophost_ops.nn.channelwise import channel_sums
from ophost_ops.nn.convolution_columns import ColumnConvolution
from ophost_ops.nn.convolution_depthwise import DepthwiseConvolution
from ophost_ops.nn.tiled.layer import TiledConvolution, suits

_IGNORED = Param("Accepted, and changes nothing.")

Filters = Annotated[int, Param("The number of output channels.", min=1)]
Groups = Annotated[int, Param("Channels are split into this many independent groups.", min=1)]
NoBias = Annotated[bool, Param("Leave out the input `bias`.")]
Tuning = Annotated[Literal["off", "limited_workspace", "fastest"] | None, _IGNORED]
Layout = Annotated[
    Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"] | None,
    Param("The order of the axes of data, weight and output. Channels first by default."),
]
Method = ColumnConvolution | DepthwiseConvolution | TiledConvolution
_FEWEST_POINTWISE = 96  # with fewer pixels than this, vectors along them would be too empty


class _Convolving(BiasedLayer):
    """Subclasses declare the fields after `pad` themselves, as MXNet orders them differently."""

    kernel: KernelSize
    stride: Stride = ()
    dilate: Dilation = ()
    pad: Padding = ()
    derives = True
    if TYPE_CHECKING:
        num_filter: int
        num_group: int
        layout: Layout

    def window(self, extents: Shape) -> tuple[Window, Shape]:
        """The window for data of these spatial extents, and the extents of the output."""
        raise NotImplementedError

    def _sides(self, of_data: Any, of_output: Any) -> tuple[Any, Any]:
        """Put two things in the order: that of the images, that of the features."""
        raise NotImplementedError

    def _directions(self, method: Method) -> tuple[Callable[..., None], Callable[..., None]]:
        """The map from the data to the output, and its transpose."""
        return self._sides(method.to_features, method.to_images)

    def validate(self) -> None:
        if self.layout is not None and len(self.layout) != len(self.kernel) + 2:
            raise ParameterError(f"layout {self.layout} does not suit kernel {self.kernel}")
        if self.num_filter % self.num_group:
            raise ParameterError(
                f"num_group should divide num_filter ({self.num_filter}), but is {self.num_group}"
            )

    @property
    def _is_channels_last(self) -> bool:
        return self.layout is not None and self.layout[-1] == "C"

    def _shape(self, count: int, channels: int, extents: Shape) -> Shape:
        return (
            (count, *extents, channels) if self._is_channels_last else (count, channels, *extents)
        )

    def _parts(self, shape: Shape) -> tuple[int, int, Shape]:
        """The inverse of `_shape`."""
        if self._is_channels_last:
            return shape[0], shape[-1], shape[1:-1]
        return shape[0], shape[1], shape[2:]

    def infer_shape(self, in_shape: Any) -> Any:
        data, groups = in_shape[0], self.num_group
        if len(data) != len(self.kernel) + 2:
            raise ShapeError(
                f"data should have a batch axis, a channel axis and one axis for each extent of "
                f"kernel {self.kernel}, but is {data}"
            )
        count, channels, extents = self._parts(data)
        if channels == 0 or channels % groups:
            raise ShapeError(
                f"the channels of data {data} should be a positive multiple of num_group ({groups})"
            )
        of_images, of_features = self._sides(channels, self.num_filter)
        weight = self._shape(of_features, of_images // groups, self.kernel)
        output = self._shape(count, self.num_filter, self.window(extents)[1])
        return self.inferred(data, weight, self.num_filter, output)

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Method:
        count, channels, extents = self._parts(in_shapes[0])
        window, groups = self.window(extents)[0], self.num_group
        of_images, of_features = self._sides(channels, self.num_filter)
        general = ColumnConvolution(window, count, of_images, groups)
        if channels == self.num_filter == groups and DepthwiseConvolution.suits(window):
            return DepthwiseConvolution(window, channels, in_dtypes[0], general)
        is_plain_product = (
            general.is_pointwise
            and window.positions >= _FEWEST_POINTWISE
            and not self._is_channels_last
        )
        if in_dtypes[0] == np.float32 and count and not is_plain_product and suits(window):
            sizes = count, of_images, of_features, groups
            return TiledConvolution(window, *sizes, self._is_channels_last)
        return general

    def _room_for(self, array: Array, is_last: bool, call: Call) -> Array:
        """Where to compute an array with its channels last, or first. `_finish` completes it."""
        was_last = self._is_channels_last
        if is_last == was_last:
            return array
        shape, matrices = _turned(array.shape, was_last)
        return array.reshape(shape) if 1 in matrices[1:] else call.scratch(shape, array.dtype)

    def _finish(self, computed: Array, array: Array) -> Array:
        if computed is not array:
            _turn(computed, not self._is_channels_last, array)
        return array

    def _arranged(self, array: Array, is_last: bool, call: Call) -> Array:
        moved = self._room_for(array, is_last, call)
        if moved is not array:
            _turn(array, not is_last, moved)
            moved.setflags(False)  # type: ignore[call-arg]  # so that numba compiles one kernel
        return moved

    def forward(self, data: Array, weight: Array, bias: Array | None, *, call: Call) -> Array:
        method, out = call.prepared, call.output()
        data, weight = (
            self._arranged(data, method.is_last, call),
            self._arranged(weight, False, call),
        )
        room = self._room_for(out, method.is_last, call)
        self._directions(method)[0](data, weight, bias, room, call)
        return self._finish(room, out)

    def backward(self, grad: Array, data: Array, weight: Array, *, call: Call) -> Any:
        method, is_last = call.prepared, call.prepared.is_last
        d_data = d_weight = d_bias = None
        if not self.no_bias and call.wants(2):
            axis = grad.ndim - 1 if self._is_channels_last else 1
            d_bias = channel_sums(grad, axis, call.gradient(2))
        grad = self._arranged(grad, is_last, call)
        if call.wants(1):
            d_weight = call.gradient(1)
            room = self._room_for(d_weight, False, call)
            method.to_weight(*self._sides(self._arranged(data, is_last, call), grad), room, call)
            self._finish(room, d_weight)
        if call.wants(0):
            d_data = call.gradient(0)
            room = self._room_for(d_data, is_last, call)
            self._directions(method)[1](grad, self._arranged(weight, False, call), None, room, call)
            self._finish(room, d_data)
        return d_data, d_weight, d_bias

    @classmethod
    def _sample(cls, rng: np.random.Generator, name: str, data: Shape, **params: Any) -> Sample:
        shapes = cls(**params).infer_shape([data])[0]
        return Sample(name, [rng.normal(size=shape) for shape in shapes], params)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        plain = {"kernel": (2, 3), "num_filter": 6, "no_bias": False}
        spaced = {"stride": (2, 1), "dilate": (1, 2), "pad": (1, 2)}
        yield cls._sample(rng, "groups", (2, 4, 5, 7), **plain, **spaced, num_group=2)
        yield cls._sample(rng, "depthwise", (2, 6, 5, 7), **plain, **spaced, num_group=6)
        yield cls._sample(rng, "channels last", (2, 5, 7, 4), **plain, layout="NHWC")
        yield cls._sample(rng, "1-D, pointwise", (2, 3, 4), kernel=(1,), num_filter=5, no_bias=True)
        yield cls._sample(rng, "3-D", (1, 2, 3, 4, 5), kernel=(2, 1, 3), num_filter=3)
        inputs = cls._sample(rng, "", (2, 4, 5, 7), **plain).inputs
        yield Sample("wrong weight", inputs, plain | {"kernel": (3, 2)}, raises=ShapeError)
        yield Sample("uneven groups", inputs, plain | {"num_group": 3}, raises=ShapeError)
        yield Sample("no groups", inputs, plain | {"num_group": 0}, raises=ParameterError)


@functools.lru_cache(maxsize=1024)
def _turned(shape: Shape, is_last: bool) -> tuple[Shape, Shape]:
    """The shape with its channels at the other end, and that of the matrices to transpose."""
    count, *rest = shape
    if is_last:
        return (count, rest[-1], *rest[:-1]), (count, math.prod(rest[:-1]), rest[-1])
    return (count, *rest[1:], rest[0]), (count, rest[0], math.prod(rest[1:]))


def _turn(source: Array, is_last: bool, out: Array) -> None:
    matrices = _turned(source.shape, is_last)[1]
    if 1 not in matrices[1:]:  # or else the two are the same memory
        transpose_matrices(source.reshape(matrices), out)


@register("Convolution", aliases=("Convolution_v1",))
class Convolution(_Convolving):
    """Slide filters over 1 to 3 spatial axes, which are padded with zeros. No filter is flipped.

    `weight` is `(num_filter, channels / num_group, *kernel)`, or with channels last
    `(num_filter, *kernel, channels / num_group)`. An output axis has the extent
    `1 + (n + 2 * pad - dilate * (kernel - 1) - 1) // stride`.

    Large float32 3x3 layers of stride 1 use Winograd's method, whose rounding error follows the
    largest input within 4 pixels, not only those in the window. NaN and infinity do not spread.

    >>> data, weight = nd.array([[[1, 2, 4, 8]]]), nd.array([[[-1, 1]]])
    >>> nd.Convolution(data, weight, kernel=(2,), num_filter=1, no_bias=True).asnumpy().tolist()
    [[[1.0, 2.0, 4.0]]]
    """

    num_filter: Filters
    num_group: Groups = 1
    workspace: Annotated[int, _IGNORED] = 1024
    no_bias: NoBias = False
    cudnn_tune: Tuning = None
    cudnn_off: Annotated[bool, _IGNORED] = False
    layout: Layout = None

    def window(self, extents: Shape) -> tuple[Window, Shape]:
        window = Window.over(extents, self.kernel, self.stride, self.dilate, self.pad)
        return window, window.out

    def _sides(self, of_data: Any, of_output: Any) -> tuple[Any, Any]:
        return of_data, of_output


@register("Deconvolution")
class Deconvolution(_Convolving):
    """The transpose of `Convolution`: each input value adds a scaled filter to the output.

    `weight` is `(channels, num_filter / num_group, *kernel)`, or with channels last
    `(channels, *kernel, num_filter / num_group)`. An output axis has the extent
    `(n - 1) * stride + dilate * (kernel - 1) + 1 - 2 * pad + adj`. There is no bias by default.

    >>> data, weight = nd.array([[[1, 10]]]), nd.array([[[1, 2, 3]]])
    >>> nd.Deconvolution(data, weight, kernel=(3,), stride=(2,), num_filter=1).asnumpy().tolist()
    [[[1.0, 2.0, 13.0, 20.0, 30.0]]]
    """

    adj: Annotated[Extents, Param("Cells added at the output's end; below stride.", min=0)] = ()
    target_shape: Annotated[
        Extents, Param("The output's extents. Unless all are 0, they set pad and adj.", min=0)
    ] = ()
    num_filter: Filters
    num_group: Groups = 1
    workspace: Annotated[int, _IGNORED] = 512
    no_bias: NoBias = True
    cudnn_tune: Tuning = None
    cudnn_off: Annotated[bool, _IGNORED] = False
    layout: Layout = None

    def validate(self) -> None:
        super().validate()
        for name in ("stride", "dilate", "pad", "adj", "target_shape"):
            given = getattr(self, name)
            if any(given) and len(given) != len(self.kernel):
                raise ParameterError(
                    f"{name} should be as long as kernel {self.kernel}, not {given}"
                )

    def window(self, extents: Shape) -> tuple[Window, Shape]:
        if 0 in extents:
            raise ShapeError(f"the spatial axes of data should not be empty, but are {extents}")
        ones, zeros = (1,) * len(extents), (0,) * len(extents)
        stride, dilate = self.stride or ones, self.dilate or ones
        full = tuple(
            (extent - 1) * step + (size - 1) * gap + 1
            for extent, step, size, gap in zip(extents, stride, self.kernel, dilate, strict=True)
        )
        pad, adj = (given if any(given) else zeros for given in (self.pad, self.adj))
        if any(self.target_shape):
            excess = [whole - wanted for whole, wanted in zip(full, self.target_shape, strict=True)]
            if min(excess, default=0) < 0:
                raise ShapeError(f"target_shape should be at most {full}, not {self.target_shape}")
            pad, adj = tuple((n + 1) // 2 for n in excess), tuple(n % 2 for n in excess)
        if any(extra >= step for extra, step in zip(adj, stride, strict=True)):
            source = f" for target_shape {self.target_shape}" if any(self.target_shape) else ""
            raise ParameterError(f"adj should be below stride {stride}, but is {adj}{source}")
        out = tuple(n - 2 * margin + extra for n, margin, extra in zip(full, pad, adj, strict=True))
        if min(out, default=1) < 1:
            raise ShapeError(f"pad {pad} leaves nothing of an output of the extents {full}")
        return Window.over(out, self.kernel, stride, dilate, pad), out

    def _sides(self, of_data: Any, of_output: Any) -> tuple[Any, Any]:
        return of_output, of_data

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield from super().samples(rng)
        strided = {"kernel": (2, 3), "stride": (3, 2), "num_filter": 3}
        yield cls._sample(rng, "adj", (1, 2, 4, 5), **strided, adj=(2, 1))
        sample = cls._sample(rng, "target", (1, 2, 4, 5), **strided, target_shape=(8, 9))
        yield sample
        yield Sample(
            "adj too large", sample.inputs, strided | {"adj": (0, 2)}, raises=ParameterError
        )
