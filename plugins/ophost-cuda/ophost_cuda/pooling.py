"""Pooling of data seen as (plane, depth, height, width, inner), where `inner` is for channels last.

Backward gathers from the windows over each cell, so it needs no atomics.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ophost import Array, Call, DType, Shape, ShapeError
from ophost_cuda.columns import Axis, axes_of, split
from ophost_cuda.launching import launch
from ophost_ops.nn.pooling import Pooling

_SUM, _MEAN, _MEAN_WITH_PADDING = range(3)


@cuda.jit(device=True)
def _cells(axis: Axis, window: int) -> tuple[int, int]:
    """The range of the data's cells that a window covers."""
    begin = window * axis.stride - axis.pad
    return max(begin, 0), min(begin + axis.kernel, axis.extent)


@cuda.jit(device=True)
def _windows(axis: Axis, cell: int) -> tuple[int, int]:
    """The range of the windows that cover a cell."""
    first = (cell + axis.pad - axis.kernel) // axis.stride + 1
    return max(first, 0), min((cell + axis.pad) // axis.stride + 1, axis.out)


@cuda.jit(device=True)
def _divisor(axis: Axis, window: int, mode: int) -> int:
    if mode == _SUM:
        return 1
    begin, margin = window * axis.stride - axis.pad, axis.pad if mode == _MEAN_WITH_PADDING else 0
    return max(min(begin + axis.kernel, axis.extent + margin) - max(begin, -margin), 1)


@cuda.jit
def _max_pool(
    data: Array, z: Axis, y: Axis, x: Axis, keeps_places: bool, out: Array, places: Array
) -> None:
    for index in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        rest, channel = divmod(index, data.shape[2])
        plane, a, b, c = split(rest, z.out, y.out, x.out)
        layers, rows, columns = _cells(z, a), _cells(y, b), _cells(x, c)
        best, place = data.dtype.type(0), -1
        for layer in range(layers[0], layers[1]):
            for row in range(rows[0], rows[1]):
                for column in range(columns[0], columns[1]):
                    cell = (layer * y.extent + row) * x.extent + column
                    value = data[plane, cell, channel]
                    if place < 0 or (best == best and not value <= best):  # the first NaN wins
                        best, place = value, cell
        out[index] = best
        if keeps_places:
            places[index] = place


@cuda.jit
def _sum_pool(data: Array, z: Axis, y: Axis, x: Axis, mode: int, out: Array) -> None:
    for index in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        rest, channel = divmod(index, data.shape[2])
        plane, a, b, c = split(rest, z.out, y.out, x.out)
        layers, rows, columns = _cells(z, a), _cells(y, b), _cells(x, c)
        total = data.dtype.type(0)
        for layer in range(layers[0], layers[1]):
            for row in range(rows[0], rows[1]):
                for column in range(columns[0], columns[1]):
                    total += data[plane, (layer * y.extent + row) * x.extent + column, channel]
        divisor = _divisor(z, a, mode) * _divisor(y, b, mode) * _divisor(x, c, mode)
        out[index] = total / data.dtype.type(divisor)


@cuda.jit
def _max_unpool(grad: Array, places: Array, z: Axis, y: Axis, x: Axis, d_data: Array) -> None:
    for index in range(cuda.grid(1), d_data.size, cuda.gridsize(1)):
        rest, channel = divmod(index, grad.shape[2])
        plane, layer, row, column = split(rest, z.extent, y.extent, x.extent)
        layers, rows, columns = _windows(z, layer), _windows(y, row), _windows(x, column)
        total, cell = grad.dtype.type(0), (layer * y.extent + row) * x.extent + column
        for a in range(layers[0], layers[1]):
            for b in range(rows[0], rows[1]):
                for c in range(columns[0], columns[1]):
                    window = (a * y.out + b) * x.out + c
                    if places[plane, window, channel] == cell:
                        total += grad[plane, window, channel]
        d_data[index] = total


@cuda.jit
def _sum_unpool(grad: Array, z: Axis, y: Axis, x: Axis, mode: int, d_data: Array) -> None:
    for index in range(cuda.grid(1), d_data.size, cuda.gridsize(1)):
        rest, channel = divmod(index, grad.shape[2])
        plane, layer, row, column = split(rest, z.extent, y.extent, x.extent)
        layers, rows, columns = _windows(z, layer), _windows(y, row), _windows(x, column)
        total = grad.dtype.type(0)
        for a in range(layers[0], layers[1]):
            for b in range(rows[0], rows[1]):
                for c in range(columns[0], columns[1]):
                    divisor = _divisor(z, a, mode) * _divisor(y, b, mode) * _divisor(x, c, mode)
                    window = (a * y.out + b) * x.out + c
                    total += grad[plane, window, channel] / grad.dtype.type(divisor)
        d_data[index] = total


class _Layout(NamedTuple):
    data: Shape  # (plane, cell, inner)
    out: Shape
    axes: list[Axis]
    mode: int


class GpuPooling(Pooling):
    """A global window is left to CuPy's reductions, which share a plane among many threads."""

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        shape, window = in_shapes[0], self.window(in_shapes[0]).as_3d()
        planes, inner = (shape[0], shape[-1]) if self.channels_last else (shape[0] * shape[1], 1)
        mean = _MEAN if self.count_include_pad is False else _MEAN_WITH_PADDING
        return _Layout(
            (planes, math.prod(window.extents), inner),
            (planes, window.positions, inner),
            axes_of(window),
            mean if self.pool_type == "avg" else _SUM,
        )

    @property
    def _power(self) -> int:
        return (self.p_value or 1) if self.pool_type == "lp" else 1

    def forward(self, data: Array, *, call: Call) -> Any:
        layout, out = call.prepared, call.output()
        data = data.reshape(layout.data)
        if self.pool_type == "max":
            return out, self._maxima(data, out, call)
        terms = (
            data if self._power == 1 else data * data if self._power == 2 else data * data * data
        )
        if self.global_pool:
            totals = terms.sum(1).reshape(out.shape)
            np.divide(totals, 1 if layout.mode == _SUM else layout.data[1], out=out)
        else:
            launch(_sum_pool, out.size, terms, *layout.axes, layout.mode, out.ravel())
        return out if self._power == 1 else (np.sqrt, np.cbrt)[self._power - 2](out, out=out)

    def _maxima(self, data: Array, out: Array, call: Call) -> Array:
        """Fill `out`. Returns the cell of each maximum, if backward may follow."""
        keeps = call.will_backward
        places = call.output(1) if keeps else call.scratch((1,), np.int32)
        if keeps and data.shape[1] > np.iinfo(places.dtype).max:
            raise ShapeError("the gradient needs planes of under 2**31 cells. Use float64.")
        if not self.global_pool:
            launch(
                _max_pool, out.size, data, *call.prepared.axes, keeps, out.ravel(), places.ravel()
            )
        elif out.size:
            out[...] = data.max(1).reshape(out.shape)
            if keeps:
                places[...] = data.argmax(1).reshape(out.shape)
        return places

    def backward(self, grad: Array, *needs: Array, call: Call) -> Array:
        layout, d_data = call.prepared, call.gradient()
        if self.pool_type == "max":
            arrays = grad.reshape(layout.out), needs[0].reshape(layout.out)
            launch(_max_unpool, d_data.size, *arrays, *layout.axes, d_data.ravel())
            return d_data
        if self._power > 1:
            data, output = needs if self._power == 2 else (need * need for need in needs)
            grad = np.where(output != 0, grad / output, grad.dtype.type(0))
        grad = grad.reshape(layout.out)
        launch(_sum_unpool, d_data.size, grad, *layout.axes, layout.mode, d_data.ravel())
        if self._power > 1:
            d_data *= data
        return d_data
