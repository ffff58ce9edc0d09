"""Unfold the windows of images into columns, and add such columns back up.

`images` is (planes, pixels) and `columns` is (planes, taps, positions), both contiguous, where a
plane is one channel of one image.
"""

from typing import Any

import numpy as np

from ophost import Array, kernel, parallel_for
from ophost_ops.common.window import Window

# The rows of a geometry table, each with a column for depth, height and width.
_EXTENT, _KERNEL, _STRIDE, _DILATE, _PAD, _OUT = range(6)


def geometry_of(window: Window) -> Array:
    w = window.as_3d()
    return np.array([w.extents, w.kernel, w.stride, w.dilate, w.pad, w.out], np.int64)


@kernel(inline=True)
def _reach(geometry: Array, axis: int, tap: int) -> tuple[int, int, int]:
    """The range of windows whose tap is inside the image, and where that tap is in window 0."""
    shift = tap * geometry[_DILATE, axis] - geometry[_PAD, axis]
    stride, count = geometry[_STRIDE, axis], geometry[_OUT, axis]
    first = min(max(0, (stride - 1 - shift) // stride), count)
    stop = min(max(first, (geometry[_EXTENT, axis] - shift + stride - 1) // stride), count)
    return first, stop, shift


# Indices are unsigned from here on, as numba's test for a negative one would prevent vectors.


@kernel(inline=True)
def _zero(row: Array, start: int, stop: int) -> None:
    for i in range(np.uint64(start), np.uint64(stop)):
        row[i] = 0


@kernel(inline=True)
def _copy_out(image: Array, pixel: Any, row: Array, position: Any) -> None:
    row[position] = image[pixel]


@kernel(inline=True)
def _add_back(image: Array, pixel: Any, row: Array, position: Any) -> None:
    image[pixel] += row[position]


def _plane_walker(transfer: Any, is_unfolding: bool) -> Any:
    """A kernel that applies `transfer` to each pair of a pixel and its place in the columns."""

    def walk(plane: int, images: Array, columns: Array, geometry: Array) -> None:
        image = images[plane]
        _, height, width = geometry[_EXTENT]
        _, kernel_height, kernel_width = geometry[_KERNEL]
        step_z, step_y, step_x = geometry[_STRIDE]
        _, out_height, out_width = geometry[_OUT]
        # If lines are as long in the columns as in the image, a tap is one shifted copy.
        is_shift = is_unfolding and step_y == 1 and step_x == 1 and out_width == width
        for tap in range(columns.shape[1]):
            row = columns[plane, tap]
            z0, z1, shift_z = _reach(geometry, 0, tap // (kernel_height * kernel_width))
            y0, y1, shift_y = _reach(geometry, 1, tap // kernel_width % kernel_height)
            x0, x1, shift_x = _reach(geometry, 2, tap % kernel_width)
            done = 0
            for z in range(z0, z1 if x0 < x1 and y0 < y1 else z0):
                for y in range(y0, y0 + 1 if is_shift else y1):
                    line = (z * step_z + shift_z) * height + y * step_y + shift_y
                    pixel = np.uint64(line * width + x0 * step_x + shift_x)
                    start = (z * out_height + y) * out_width + x0
                    count = x1 - x0 + ((y1 - y0 - 1) * width if is_shift else 0)
                    position = np.uint64(start)
                    # Constant steps let the compiler use vectors.
                    if step_x == 1:
                        for i in range(np.uint64(count)):
                            transfer(image, pixel + i, row, position + i)
                    elif step_x == 2:
                        for i in range(np.uint64(count)):
                            transfer(image, pixel + i + i, row, position + i)
                    else:
                        for i in range(np.uint64(count)):
                            transfer(image, pixel + i * np.uint64(step_x), row, position + i)
                    if is_unfolding:
                        _zero(row, done, start)
                        done = start + count
                        if is_shift:  # the copy ran over the padding between lines
                            for gap in range(x1 - x0, width):
                                for at in range(start + gap, done, width):
                                    row[np.uint64(at)] = 0
            if is_unfolding:
                _zero(row, done, len(row))

    return kernel(walk)


_unfold_plane = _plane_walker(_copy_out, True)
_add_columns = _plane_walker(_add_back, False)


@kernel
def _fold_plane(plane: int, images: Array, columns: Array, geometry: Array) -> None:
    _zero(images[plane], 0, images.shape[1])
    _add_columns(plane, images, columns, geometry)


@kernel
def _unfold(images: Array, columns: Array, geometry: Array) -> None:
    parallel_for(_unfold_plane, len(images), (images, columns, geometry), work=columns.size)


@kernel
def _fold(columns: Array, images: Array, geometry: Array) -> None:
    parallel_for(_fold_plane, len(images), (images, columns, geometry), work=columns.size)


def _by_plane(images: Array, columns: Array, geometry: Array) -> tuple[Array, Array]:
    extent, window, _, _, _, out = (z * y * x for z, y, x in geometry.tolist())
    images = images.reshape(-1, extent)
    return images, columns.reshape(len(images), window, out)


def unfold(images: Array, columns: Array, geometry: Array) -> Array:
    """Fill all of `columns`, and return it. Either array may have any shape of the right size."""
    _unfold(*_by_plane(images, columns, geometry), geometry)
    return columns


def fold(columns: Array, images: Array, geometry: Array) -> Array:
    """Fill all of `images` with the sums of what `unfold` would take from each pixel."""
    _fold(*_by_plane(images, columns, geometry)[::-1], geometry)
    return images
