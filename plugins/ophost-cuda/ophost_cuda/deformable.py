"""The deformable convolutions: sampled columns, then cuBLAS.

A point is one tap of one deformable group at one position. A thread finds a point's neighbours
once for a run of channels, and a warp has consecutive positions.
"""

from typing import Any

from numba import cuda

from ophost import Array, Call, DType, Shape
from ophost_cuda.columns import Axis, axes_of
from ophost_cuda.convolution import Filters, bias_gradient
from ophost_cuda.launching import launch
from ophost_cuda.translation import on_gpu
from ophost_ops.common import bilinear
from ophost_ops.common.window import Window
from ophost_ops.vision.deformable import convolution, points

_RUN = 16  # channels for each thread

half_open, zero_padded = (
    on_gpu(bilinear.half_open_neighbours),
    on_gpu(bilinear.zero_padded_neighbours),
)
counts = on_gpu(points.counts)


@cuda.jit(device=True)
def _neighbours(axis: Axis, window: int, tap: int, offset: Any, is_modulated: bool) -> Any:
    coordinate = type(offset)(window * axis.stride - axis.pad + tap * axis.dilate) + offset
    if is_modulated:
        return zero_padded(coordinate, axis.extent)
    return half_open(coordinate, axis.extent)


@cuda.jit(device=True)
def _task(index: int, data: Array, offset: Array) -> tuple[int, int, int, int, int, int]:
    """The image, group, tap and position of a thread's point, and its range of channels."""
    _, groups, taps, _, positions = offset.shape
    per_group = data.shape[1] // groups
    rest, position = divmod(index, positions)
    rest, tap = divmod(rest, taps)
    rest, run = divmod(rest, (per_group + _RUN - 1) // _RUN)
    image, group = divmod(rest, groups)
    first = group * per_group + run * _RUN
    return image, group, tap, position, first, min(first + _RUN, (group + 1) * per_group)


@cuda.jit(device=True)
def _locate(
    offset: Array, point: tuple[int, int, int, int], down: Axis, across: Axis, is_modulated: bool
) -> Any:
    image, group, tap, position = point
    (row, column), (i, j) = divmod(position, across.out), divmod(tap, across.kernel)
    y = _neighbours(down, row, i, offset[image, group, tap, 0, position], is_modulated)
    x = _neighbours(across, column, j, offset[image, group, tap, 1, position], is_modulated)
    return y, x


@cuda.jit(device=True)
def _pixels(data: Array, image: int, channel: int, y: Any, x: Any) -> Any:
    """The four neighbours in reading order. One that does not count is 0, even if infinite."""
    (has_upper, has_lower), (has_left, has_right) = counts(y), counts(x)
    zero = data.dtype.type(0)
    return (
        data[image, channel, y.low, x.low] if has_upper & has_left else zero,
        data[image, channel, y.low, x.high] if has_upper & has_right else zero,
        data[image, channel, y.high, x.low] if has_lower & has_left else zero,
        data[image, channel, y.high, x.high] if has_lower & has_right else zero,
    )


@cuda.jit
def _sample(
    count: int,
    data: Array,
    offset: Array,
    mask: Array,
    is_modulated: bool,
    down: Axis,
    across: Axis,
    columns: Array,
) -> None:
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        image, group, tap, position, first, last = _task(index, data, offset)
        y, x = _locate(offset, (image, group, tap, position), down, across, is_modulated)
        scale = mask[image, group, tap, 0, position] if is_modulated else data.dtype.type(1)
        upper, lower = y.low_weight * scale, y.high_weight * scale
        for channel in range(first, last):
            a, b, c, d = _pixels(data, image, channel, y, x)
            columns[image, channel, tap, position] = upper * (
                a * x.low_weight + b * x.high_weight
            ) + lower * (c * x.low_weight + d * x.high_weight)


@cuda.jit
def _spread(
    count: int,
    d_columns: Array,
    offset: Array,
    mask: Array,
    is_modulated: bool,
    down: Axis,
    across: Axis,
    d_data: Array,
) -> None:
    """Add to the gradient of the data, any pixel of which many points may have read."""
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        image, group, tap, position, first, last = _task(index, d_data, offset)
        y, x = _locate(offset, (image, group, tap, position), down, across, is_modulated)
        scale = mask[image, group, tap, 0, position] if is_modulated else d_data.dtype.type(1)
        for channel in range(first, last):
            grad = d_columns[image, channel, tap, position] * scale
            for row, y_weight in ((y.low, y.low_weight), (y.high, y.high_weight)):
                for column, x_weight in ((x.low, x.low_weight), (x.high, x.high_weight)):
                    if y_weight != 0 and x_weight != 0:
                        share = grad * y_weight * x_weight
                        cuda.atomic.add(d_data, (image, channel, row, column), share)


@cuda.jit
def _differentiate(
    count: int,
    data: Array,
    offset: Array,
    mask: Array,
    is_modulated: bool,
    down: Axis,
    across: Axis,
    d_columns: Array,
    slopes: Array,
) -> None:
    """Fill `slopes` (3, count) with each thread's part of the gradients of y, x and the mask."""
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        image, group, tap, position, first, last = _task(index, data, offset)
        y, x = _locate(offset, (image, group, tap, position), down, across, is_modulated)
        a = b = c = d = data.dtype.type(0)
        for channel in range(first, last):
            grad, pixels = (
                d_columns[image, channel, tap, position],
                _pixels(data, image, channel, y, x),
            )
            a, b = a + grad * pixels[0], b + grad * pixels[1]
            c, d = c + grad * pixels[2], d + grad * pixels[3]
        upper, lower = a * x.low_weight + b * x.high_weight, c * x.low_weight + d * x.high_weight
        left, right = a * y.low_weight + c * y.high_weight, b * y.low_weight + d * y.high_weight
        scale = mask[image, group, tap, 0, position] if is_modulated else data.dtype.type(1)
        slopes[0, index] = (upper * y.low_slope + lower * y.high_slope) * scale
        slopes[1, index] = (left * x.low_slope + right * x.high_slope) * scale
        slopes[2, index] = upper * y.low_weight + lower * y.high_weight


class _Points:
    """The points of a run of images."""

    def __init__(
        self, data: Array, offset: Array, mask: Array | None, groups: int, window: Window
    ) -> None:
        images, channels = data.shape[:2]
        self._data, self._columns = data, (images, channels, window.taps, window.positions)
        self._tasks = images, groups, -(-channels // groups // _RUN), window.taps, window.positions
        self._count = images * groups * self._tasks[2] * window.taps * window.positions
        self._shape = images, groups, window.taps, -1, window.positions
        # A kernel's argument has one type, so the offsets stand in for a mask that is never read.
        arrays = (
            offset.reshape(self._shape),
            (offset if mask is None else mask).reshape(self._shape),
        )
        self._where = *arrays, mask is not None, *axes_of(window)

    def sample(self, columns: Array) -> Array:
        self._launch(_sample, self._data, columns.reshape(self._columns))
        return columns

    def spread(self, d_columns: Array, d_data: Array) -> None:
        self._launch(_spread, d_columns.reshape(self._columns), d_data)

    def differentiate(
        self, d_columns: Array, d_offset: Array, d_mask: Array | None, call: Call
    ) -> None:
        slopes = call.scratch((3, self._count), d_columns.dtype)
        self._launch(_differentiate, self._data, d_columns.reshape(self._columns), slopes)
        totals = slopes.reshape(3, *self._tasks).sum(3)
        d_offset.reshape(self._shape)[...] = totals[:2].transpose(1, 2, 3, 0, 4)
        if d_mask is not None:
            d_mask[...] = totals[2].reshape(d_mask.shape)

    def _launch(self, kernel: Any, source: Array, *others: Array) -> None:
        launch(kernel, self._count, self._count, source, *self._where, *others)


def _part(array: Array | None, batch: slice) -> Array | None:
    return None if array is None else array[batch]


def _prepare(op: Any, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
    return Window.over(in_shapes[0][2:], op.kernel, op.stride, op.dilate, op.pad)


def _forward(
    op: Any,
    data: Array,
    offset: Array,
    mask: Array | None,
    weight: Array,
    bias: Array | None,
    *,
    call: Call,
) -> Array:
    out, window = call.output(), call.prepared
    filters = Filters(weight, op.num_group, window, call)
    for batch in filters.batches(len(data)):
        arrays = data[batch], offset[batch], _part(mask, batch)
        sampled = _Points(*arrays, op.num_deformable_group, window)
        filters.apply(sampled.sample(filters.new_columns(len(arrays[0]))), bias, out[batch])
    return out


def _backward(
    op: Any, grad: Array, data: Array, offset: Array, mask: Any, weight: Array, *, call: Call
) -> Any:
    """The gradients of data, offset, mask, weight and bias."""
    window, weight_at = call.prepared, 2 if mask is None else 3
    filters, moves = (
        Filters(weight, op.num_group, window, call),
        any(map(call.wants, range(1, weight_at))),
    )
    d_data = call.xp.zeros(data.shape, data.dtype) if call.wants(0) else None
    d_offset = call.gradient(1) if moves else None
    d_mask = call.gradient(2) if moves and mask is not None else None
    d_weight = call.xp.zeros(weight.shape, weight.dtype) if call.wants(weight_at) else None
    for batch in filters.batches(len(data)):
        arrays = data[batch], offset[batch], _part(mask, batch)
        sampled = _Points(*arrays, op.num_deformable_group, window)
        columns = filters.new_columns(len(arrays[0]))
        if d_weight is not None:
            filters.add_weight_gradient(grad[batch], sampled.sample(columns), d_weight)
        if moves or d_data is not None:
            filters.columns_gradient(grad[batch], columns)
        if d_data is not None:
            sampled.spread(columns, d_data[batch])
        if d_offset is not None:
            sampled.differentiate(columns, d_offset[batch], _part(d_mask, batch), call)
    d_bias = bias_gradient(grad) if not op.no_bias and call.wants(weight_at + 1) else None
    return d_data, d_offset, d_mask, d_weight, d_bias


class GpuModulatedDeformableConvolution(convolution.ModulatedDeformableConvolution):
    prepare, forward, backward = _prepare, _forward, _backward


class GpuDeformableConvolution(convolution.DeformableConvolution):
    prepare = _prepare

    def forward(
        self, data: Array, offset: Array, weight: Array, bias: Array | None, *, call: Call
    ) -> Array:
        return _forward(self, data, offset, None, weight, bias, call=call)

    def backward(
        self, grad: Array, data: Array, offset: Array, weight: Array, *, call: Call
    ) -> Any:
        d_data, d_offset, _, *others = _backward(self, grad, data, offset, None, weight, call=call)
        return d_data, d_offset, *others
