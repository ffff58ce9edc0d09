"""Moving images' channels from the second axis to the last, and back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ophost import Array, ArrayOp, Call, Sample, Shape, ShapeError, register
from ophost_ops.common.transpose import transpose_matrices


def _to_last(data: Array, out: Array) -> Array:
    count, height, width, channels = out.shape
    return transpose_matrices(data.reshape(count, channels, height * width), out)


def _to_first(data: Array, out: Array) -> Array:
    count, channels, height, width = out.shape
    return transpose_matrices(data.reshape(count, height * width, channels), out)


class _Reordering(ArrayOp):
    dtypes = (np.float32,)
    writes_everything = True

    @staticmethod
    def _images(shape: Shape) -> Shape:
        if len(shape) != 4:
            raise ShapeError(f"data should have 4 axes, but is {shape}")
        return shape

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("images", [rng.normal(size=(2, 3, 4, 5)).astype(np.float32)])
        yield Sample("three axes", [np.ones((2, 3, 4), np.float32)], raises=ShapeError)


@register("_channels_last")
class ChannelsLast(_Reordering):
    """NCHW to NHWC. The layout pass puts it in graphs.

    >>> nd._internal._channels_last(nd.array([[[[1, 2]], [[3, 4]]]])).asnumpy().tolist()
    [[[[1.0, 3.0], [2.0, 4.0]]]]
    """

    def infer_shape(self, in_shape: Any) -> Any:
        count, channels, height, width = self._images(in_shape[0])
        return in_shape, [(count, height, width, channels)], []

    def forward(self, data: Array, *, call: Call) -> Array:
        return _to_last(data, call.output())

    def backward(self, grad: Array, *, call: Call) -> Array:
        return _to_first(grad, call.gradient())


@register("_channels_first")
class ChannelsFirst(_Reordering):
    """NHWC to NCHW. The layout pass puts it in graphs.

    >>> nd._internal._channels_first(nd.array([[[[1, 3], [2, 4]]]])).asnumpy().tolist()
    [[[[1.0, 2.0]], [[3.0, 4.0]]]]
    """

    def infer_shape(self, in_shape: Any) -> Any:
        count, height, width, channels = self._images(in_shape[0])
        return in_shape, [(count, channels, height, width)], []

    def forward(self, data: Array, *, call: Call) -> Array:
        return _to_first(data, call.output())

    def backward(self, grad: Array, *, call: Call) -> Array:
        return _to_last(grad, call.gradient())
