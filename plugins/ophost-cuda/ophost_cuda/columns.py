"""im2col and col2im. A thread owns each element that it writes, so neither needs atomics."""

from typing import Any, NamedTuple

from numba import cuda

from ophost import Array, Call, DType, Shape
from ophost_cuda.launching import launch
from ophost_ops.common.window import Window
from ophost_ops.nn.im2col import Col2im, Im2col


class Axis(NamedTuple):
    """A window along one axis, in the form in which kernels take it."""

    extent: int
    kernel: int
    stride: int
    dilate: int
    pad: int
    out: int


def axes_of(w: Window) -> list[Axis]:
    rows = zip(w.extents, w.kernel, w.stride, w.dilate, w.pad, w.out, strict=True)
    return [Axis(*map(int, row)) for row in rows]


@cuda.jit(device=True)
def split(index: int, depth: int, height: int, width: int) -> tuple[int, int, int, int]:
    """A flat index as a plane and a place in it."""
    rest, x = divmod(index, width)
    rest, y = divmod(rest, height)
    plane, z = divmod(rest, depth)
    return plane, z, y, x


@cuda.jit(device=True)
def cell_read(axis: Axis, window: int, tap: int) -> int:
    """The cell under a tap of a window, or -1 for padding."""
    cell = window * axis.stride - axis.pad + tap * axis.dilate
    return cell if 0 <= cell < axis.extent else -1


@cuda.jit(device=True)
def _window_reading(axis: Axis, cell: int, tap: int) -> int:
    """The window that has this tap on the cell, or -1."""
    window, remainder = cell + axis.pad - tap * axis.dilate, 0
    if axis.stride > 1:  # division is slow
        window, remainder = divmod(window, axis.stride)
    return window if remainder == 0 and 0 <= window < axis.out else -1


@cuda.jit
def _unfold(images: Array, z: Axis, y: Axis, x: Axis, columns: Array) -> None:
    positions, taps = z.out * y.out * x.out, z.kernel * y.kernel * x.kernel
    for index in range(cuda.grid(1), images.shape[0] * positions, cuda.gridsize(1)):
        plane, a, b, c = split(index, z.out, y.out, x.out)
        at = index + plane * (taps - 1) * positions
        for i in range(z.kernel):
            layer = cell_read(z, a, i)
            for j in range(y.kernel):
                row = cell_read(y, b, j)
                for k in range(x.kernel):
                    column = cell_read(x, c, k)
                    if min(layer, row, column) < 0:
                        columns[at] = 0
                    else:
                        columns[at] = images[plane, layer, row, column]
                    at += positions


@cuda.jit
def _fold(columns: Array, z: Axis, y: Axis, x: Axis, images: Array) -> None:
    for index in range(cuda.grid(1), images.size, cuda.gridsize(1)):
        plane, layer, row, column = split(index, z.extent, y.extent, x.extent)
        total = images.dtype.type(0)
        for i in range(z.kernel):
            a = _window_reading(z, layer, i)
            for j in range(y.kernel if a >= 0 else 0):
                b = _window_reading(y, row, j)
                for k in range(x.kernel if b >= 0 else 0):
                    c = _window_reading(x, column, k)
                    if c >= 0:
                        tap = (i * y.kernel + j) * x.kernel + k
                        total += columns[plane, tap, (a * y.out + b) * x.out + c]
        images[index] = total


def unfold(images: Array, columns: Array, window: Window) -> Array:
    """Fill `columns` (image, channel, tap, position), in any shape of that size."""
    if columns.size:
        window = window.as_3d()
        planes = images.reshape(-1, *window.extents)
        launch(_unfold, columns.size // window.taps, planes, *axes_of(window), columns.ravel())
    return columns


def fold(columns: Array, images: Array, window: Window) -> Array:
    """Fill `images` with the sums of what `unfold` would have taken from each cell."""
    if images.size:
        planes = columns.reshape(-1, window.taps, window.positions)
        launch(_fold, images.size, planes, *axes_of(window.as_3d()), images.ravel())
    return images


class GpuIm2col(Im2col):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        return Window.over(in_shapes[0][2:], self.kernel, self.stride, self.dilate, self.pad)

    def forward(self, data: Array, *, call: Call) -> Array:
        return unfold(data, call.output(), call.prepared)

    def backward(self, grad: Array, *, call: Call) -> Array:
        return fold(grad, call.gradient(), call.prepared)


class GpuCol2im(Col2im):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        return Window.over(self.output_size, self.kernel, self.stride, self.dilate, self.pad)

    def forward(self, data: Array, *, call: Call) -> Array:
        return fold(data, call.output(), call.prepared)

    def backward(self, grad: Array, *, call: Call) -> Array:
        return unfold(grad, call.gradient(), call.prepared)
