"""Convolution as columns and cuBLAS, and the dense layer."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ophost import Array, Call, DType, Shape
from ophost_cuda.columns import fold, unfold
from ophost_ops.common.window import Window
from ophost_ops.nn.convolution import Convolution
from ophost_ops.nn.fully_connected import FullyConnected

_MOST_COLUMNS = 1 << 27  # elements at once, unless one image has more


class Filters:
    """A convolution's weights, as they act on columns (image, group, channel and tap, position)."""

    def __init__(self, weight: Array, groups: int, window: Window, call: Call) -> None:
        self._rows = math.prod(weight.shape[1:])
        self._matrices = weight.reshape(groups, len(weight) // groups, self._rows)
        self._groups, self._positions, self._call = groups, window.positions, call

    def batches(self, images: int) -> Iterator[slice]:
        """Runs of images whose columns, and whose gradients of the weights, fit the workspace."""
        each = max(self._groups * self._rows * self._positions, self._matrices.size, 1)
        step = max(_MOST_COLUMNS // each, 1)
        return (slice(first, first + step) for first in range(0, images, step))

    def columns_shape(self, images: int) -> Shape:
        return images, self._groups, self._rows, self._positions

    def new_columns(self, images: int) -> Array:
        return self._call.scratch(self.columns_shape(images), self._matrices.dtype)

    def _grouped(self, features: Array) -> Array:
        return features.reshape(len(features), *self._matrices.shape[:2], self._positions)

    def apply(self, columns: Array, bias: Array | None, out: Array) -> None:
        grouped = self._grouped(out)
        np.matmul(self._matrices, columns, out=grouped)
        if bias is not None:
            grouped += bias.reshape(self._groups, -1, 1)

    def columns_gradient(self, grad: Array, d_columns: Array) -> Any:
        return np.matmul(self._matrices.swapaxes(1, 2), self._grouped(grad), out=d_columns)

    def add_weight_gradient(self, grad: Array, columns: Array, d_weight: Array) -> None:
        by_image = np.matmul(self._grouped(grad), columns.swapaxes(2, 3))
        d_weight += by_image.sum(0).reshape(d_weight.shape)


def bias_gradient(grad: Array) -> Any:
    return grad.sum((0, *range(2, grad.ndim)))


class GpuConvolution(Convolution):
    @property
    def _is_last(self) -> bool:
        return self.layout is not None and self.layout.endswith("C")

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        extents = in_shapes[0][1:-1] if self._is_last else in_shapes[0][2:]
        return Window.over(extents, self.kernel, self.stride, self.dilate, self.pad)

    def _channels_first(self, array: Array, call: Call) -> Any:
        return call.xp.ascontiguousarray(np.moveaxis(array, -1, 1)) if self._is_last else array

    def _in_layout(self, array: Array | None) -> Any:
        """A view, which the host copies if it is strided."""
        return np.moveaxis(array, 1, -1) if self._is_last and array is not None else array

    def forward(self, data: Array, weight: Array, bias: Array | None, *, call: Call) -> Any:
        data, weight = self._channels_first(data, call), self._channels_first(weight, call)
        window, filters = call.prepared, Filters(weight, self.num_group, call.prepared, call)
        out = call.scratch((len(data), self.num_filter, *window.out), data.dtype)
        for batch in filters.batches(len(data)):
            filters.apply(_columns(data[batch], filters, window), bias, out[batch])
        return self._in_layout(out)

    def backward(self, grad: Array, data: Array, weight: Array, *, call: Call) -> Any:
        grad, data, weight = (self._channels_first(each, call) for each in (grad, data, weight))
        window, filters = call.prepared, Filters(weight, self.num_group, call.prepared, call)
        d_data = call.scratch(data.shape, data.dtype) if call.wants(0) else None
        d_weight = call.xp.zeros(weight.shape, weight.dtype) if call.wants(1) else None
        for batch in filters.batches(len(data)):
            part, images = grad[batch], len(data[batch])
            if d_weight is not None:
                filters.add_weight_gradient(part, _columns(data[batch], filters, window), d_weight)
            if d_data is not None and _is_pointwise(window):
                filters.columns_gradient(part, d_data[batch].reshape(filters.columns_shape(images)))
            elif d_data is not None:
                d_columns = filters.columns_gradient(part, filters.new_columns(images))
                fold(d_columns, d_data[batch], window)
        d_bias = bias_gradient(grad) if not self.no_bias and call.wants(2) else None
        return self._in_layout(d_data), self._in_layout(d_weight), d_bias


def _is_pointwise(window: Window) -> bool:
    """Whether the images are their own columns."""
    return window.taps == max(window.stride) == 1 and not any(window.pad)


def _columns(images: Array, filters: Filters, window: Window) -> Array:
    if _is_pointwise(window):
        return images.reshape(filters.columns_shape(len(images)))
    return unfold(images, filters.new_columns(len(images)), window)


class GpuFullyConnected(FullyConnected):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        kept = 1 if self.flatten else len(in_shapes[0]) - 1
        return math.prod(in_shapes[0][:kept]), math.prod(in_shapes[0][kept:])

    def forward(self, data: Array, weight: Array, bias: Array | None, *, call: Call) -> Any:
        out = np.matmul(data.reshape(call.prepared), weight.T)
        if bias is not None:
            out += bias
        return out.reshape(call.out_shapes[0])

    def backward(self, grad: Array, data: Array, weight: Array, *, call: Call) -> Any:
        grad = grad.reshape(call.prepared[0], self.num_hidden)
        return (
            np.matmul(grad, weight).reshape(data.shape) if call.wants(0) else None,
            np.matmul(grad.T, data.reshape(call.prepared)) if call.wants(1) else None,
            grad.sum(0) if not self.no_bias and call.wants(2) else None,
        )
