"""im2col and col2im, each the other's gradient."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, ArrayOp, Call, DType, Param, Sample, Shape, ShapeError, register
from ophost_ops.common.columns import fold, geometry_of, unfold
from ophost_ops.common.window import Dilation, KernelSize, Padding, Stride, Window


class _Columns(ArrayOp):
    kernel: KernelSize
    stride: Stride = ()
    dilate: Dilation = ()
    pad: Padding = ()
    widens_float16 = True
    writes_everything = True

    def _window(self, extents: Shape) -> Window:
        return Window.over(extents, self.kernel, self.stride, self.dilate, self.pad)


@register("im2col")
class Im2col(_Columns):
    """The windows of `(N, C, *extents)` data, with 1 to 3 extents, as columns.

    The output is `(N, C * taps, positions)`, with the channel changing slowest. Padding is zero.

    >>> nd.im2col(nd.array([[[1, 2, 3]]]), kernel=(2,)).asnumpy().tolist()
    [[[1.0, 2.0], [2.0, 3.0]]]
    """

    def infer_shape(self, in_shape: Any) -> Any:
        window = self._window(in_shape[0][2:])
        batch, channels = in_shape[0][:2]
        return in_shape, [(batch, channels * window.taps, window.positions)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Array:
        return geometry_of(self._window(in_shapes[0][2:]))

    def forward(self, data: Array, *, call: Call) -> Array:
        return unfold(data, call.output(), call.prepared)

    def backward(self, grad: Array, *, call: Call) -> Array:
        return fold(grad, call.gradient(), call.prepared)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        image = rng.normal(size=(2, 3, 5, 7))
        yield Sample("same size", [image], {"kernel": (3, 3), "pad": (1, 1)})
        spread = {"kernel": (2, 3), "stride": (1, 2), "dilate": (2, 1), "pad": (0, 2)}
        yield Sample("strided and dilated", [image], spread)
        yield Sample("1-D", [image[0]], {"kernel": (2,), "stride": (3,)})
        yield Sample("3-D", [image[None]], {"kernel": (2, 1, 3), "pad": (1, 0, 1)})
        yield Sample("kernel too large", [image], {"kernel": (6, 2)}, raises=ShapeError)


class _OutputSize(ArrayOp):
    # In a class of its own so that it comes first, as it does in MXNet's order of parameters.
    output_size: Annotated[tuple[int, ...], Param("The spatial extents of the result.", min=1)]


@register("col2im")
class Col2im(_Columns, _OutputSize):
    """The reverse of `im2col`: columns back to `(N, C, *output_size)`. Overlaps add up.

    >>> columns = nd.array([[[1, 2], [2, 3]]])
    >>> nd.col2im(columns, output_size=(3,), kernel=(2,)).asnumpy().tolist()
    [[[1.0, 4.0, 3.0]]]
    """

    def infer_shape(self, in_shape: Any) -> Any:
        data, window = in_shape[0], self._window(self.output_size)
        if len(data) != 3 or data[1] % math.prod(self.kernel) or data[2] != window.positions:
            raise ShapeError(
                f"data should be (N, C * {window.taps}, {window.positions}), for kernel "
                f"{self.kernel} and output_size {self.output_size}, but is {data}"
            )
        return in_shape, [(data[0], data[1] // window.taps, *self.output_size)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Array:
        return geometry_of(self._window(self.output_size))

    def forward(self, data: Array, *, call: Call) -> Array:
        return fold(data, call.output(), call.prepared)

    def backward(self, grad: Array, *, call: Call) -> Array:
        return unfold(grad, call.gradient(), call.prepared)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        columns = rng.normal(size=(2, 18, 8))
        params = {"output_size": (3, 7), "kernel": (2, 3), "stride": (1, 2), "pad": (0, 1)}
        yield Sample("overlapping", [columns], params)
        yield Sample("wrong count", [columns[..., :7]], params, raises=ShapeError)
