"""The softmax of a plain array along any axis, and its gradient.

Arrays are contiguous, do not overlap, and are all float32 or all float64. They are read as
(outer, classes, inner), and cut into tiles that stay in cache. A tile's exponentials are taken in
one flat loop, so that few classes, or few inner positions, still fill the vectors.
"""

import math
from typing import Any

import numpy as np

from ophost import Array, kernel, parallel_for, vmath

_TILE = 4096
_FEWEST_COLUMNS = 64
_EXP_WORK = 4  # an exponential costs about as much as this many plain operations
_LONGEST_SUM = 2048  # longer sums go on in float64


@kernel(inline=True)
def _ordered(bits: Any) -> Any:
    """Turn a float32's bits into an integer that sorts as the float does, and back again."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel(inline=True)
def _peak(x: Array, scale: float) -> Any:
    """The value with the largest product with `scale`."""
    if x.itemsize == 4:  # a maximum of integers vectorises, and one of floats does not
        flip, best = np.int32(-1 if scale < 0 else 0), np.int32(-(2**31))
        for i in range(len(x)):
            best = max(best, np.int32(_ordered(np.float32(x[i]).view(np.int32)) ^ flip))
        return x.dtype.type(np.int32(_ordered(best ^ flip)).view(np.float32))
    sign, peak = -1.0 if scale < 0 else 1.0, -np.inf
    for i in range(len(x)):
        peak = max(peak, sign * x[i])
    return x.dtype.type(sign * peak)


@kernel(inline=True, fastmath={"contract", "reassoc"})
def _total(x: Array, weights: Array | None) -> Any:
    total = 0.0
    for start in range(0, len(x), _LONGEST_SUM):
        part = x.dtype.type(0)
        for i in range(min(_LONGEST_SUM, len(x) - start)):
            at = np.uint64(start + i)
            part += x[at] if weights is None else x[at] * weights[at]
        total += part
    return x.dtype.type(total)


@kernel
def _exponentiate(values: Array) -> None:
    for i in range(len(values)):
        values[i] = vmath.exp(values[i])


@kernel(inline=True)
def _live(array: Array, row: int, lengths: Array | None) -> Any:
    """The part of a row that takes part."""
    return array[row] if lengths is None else array[row, : lengths[row]]


@kernel(inline=True)
def _rows_of(tile: int, array: Array) -> tuple[int, int]:
    height = max(_TILE // array.shape[1], 1)
    return tile * height, min(height, len(array) - tile * height)


@kernel
def _rows_tile(
    tile: int, data: Array, out: Array, lengths: Array | None, scale: float, log: bool
) -> None:
    (top, height), real = _rows_of(tile, data), data.dtype.type
    peaks = np.empty(height, data.dtype)
    for row in range(height):
        x, y = _live(data, top + row, lengths), out[top + row]
        peak = peaks[row] = _peak(x, scale)
        for i in range(len(x)):
            y[i] = (x[i] - peak) * real(scale)
        if lengths is not None:
            y[len(x) :].fill(0)  # whatever was there might be slow to exponentiate
    _exponentiate(out[top : top + height].ravel())
    for row in range(height):
        x, y = _live(data, top + row, lengths), out[top + row]
        total = _total(y[: len(x)], None)
        if log:
            peak, log_total = peaks[row], vmath.log(total)
            for i in range(len(x)):
                y[i] = (x[i] - peak) * real(scale) - log_total
        else:
            inverse = real(1) / total
            for i in range(len(x)):
                y[i] *= inverse
        if lengths is not None:
            y[len(x) :].fill(0)


@kernel(fastmath={"contract"})
def _rows_gradient_tile(
    tile: int,
    grad: Array,
    output: Array,
    out: Array,
    lengths: Array | None,
    scale: float,
    log: bool,
) -> None:
    (top, height), real, classes = _rows_of(tile, grad), grad.dtype.type, grad.shape[1]
    if log:
        logs, powers = output[top : top + height].ravel(), out[top : top + height].ravel()
        for i in range(height * classes):
            powers[i] = vmath.exp(logs[i])
    for row in range(top, top + height):
        g, y, d = _live(grad, row, lengths), output[row], out[row]
        if log:
            total = _total(g, None)
            for i in range(len(g)):
                d[i] = (g[i] - d[i] * total) * real(scale)
        else:
            total = _total(g, y)
            for i in range(len(g)):
                d[i] = y[i] * (g[i] - total) * real(scale)
        d[len(g) :].fill(0)


@kernel(inline=True)
def _column_tiling(array: Array) -> tuple[int, int, int]:
    """The outer positions and the columns of a tile, and the number of tiles side by side."""
    _, classes, inner = array.shape
    width = min(max(_TILE // classes // _FEWEST_COLUMNS, 1) * _FEWEST_COLUMNS, inner)
    return max(_TILE // (classes * inner), 1), width, -(-inner // width)


@kernel(inline=True)
def _columns_of(tile: int, array: Array) -> tuple[int, int, int, int]:
    """A tile's first outer position and their number, then the same for its columns."""
    depth, width, across = _column_tiling(array)
    top, left = tile // across * depth, tile % across * width
    return top, min(depth, len(array) - top), left, min(width, array.shape[2] - left)


@kernel
def _columns_tile(tile: int, data: Array, out: Array, scale: float, log: bool) -> None:
    top, depth, left, width = _columns_of(tile, data)
    classes, real = data.shape[1], data.dtype.type
    sign, factor = real(-1 if scale < 0 else 1), real(abs(scale))
    work, peaks = (
        np.empty((depth, classes, width), data.dtype),
        np.empty((depth, width), data.dtype),
    )
    for outer in range(depth):
        peak = peaks[outer]
        peak.fill(-np.inf)
        for c in range(classes):
            x = data[top + outer, c, left:]
            for i in range(width):
                peak[i] = sign * x[i] if sign * x[i] > peak[i] else peak[i]
        for c in range(classes):
            x, shifted = data[top + outer, c, left:], work[outer, c]
            for i in range(width):
                shifted[i] = (sign * x[i] - peak[i]) * factor
    _exponentiate(work.ravel())
    totals, terms = np.empty(width), np.empty(width, data.dtype)
    for outer in range(depth):
        totals.fill(0)
        for c in range(classes):
            for i in range(width):
                totals[i] += work[outer, c, i]
        for i in range(width):
            terms[i] = vmath.log(real(totals[i])) if log else real(1) / real(totals[i])
        for c in range(classes):
            x, y = data[top + outer, c, left:], out[top + outer, c, left:]
            if log:
                for i in range(width):
                    y[i] = (sign * x[i] - peaks[outer, i]) * factor - terms[i]
            else:
                for i in range(width):
                    y[i] = work[outer, c, i] * terms[i]


@kernel(fastmath={"contract"})
def _columns_gradient_tile(
    tile: int, grad: Array, output: Array, out: Array, scale: float, log: bool
) -> None:
    top, depth, left, width = _columns_of(tile, grad)
    totals, terms, real = np.empty(width), np.empty(width, grad.dtype), grad.dtype.type
    for outer in range(top, top + depth):
        totals.fill(0)
        for c in range(grad.shape[1]):
            g, y = grad[outer, c, left:], output[outer, c, left:]
            for i in range(width):
                totals[i] += g[i] if log else g[i] * y[i]
        for i in range(width):
            terms[i] = totals[i]
        for c in range(grad.shape[1]):
            g, y, d = grad[outer, c, left:], output[outer, c, left:], out[outer, c, left:]
            if log:
                for i in range(width):
                    d[i] = (g[i] - vmath.exp(y[i]) * terms[i]) * real(scale)
            else:
                for i in range(width):
                    d[i] = y[i] * (g[i] - terms[i]) * real(scale)


@kernel(inline=True)
def _count_row_tiles(array: Array) -> int:
    return -(-len(array) // _rows_of(0, array)[1])  # type: ignore[no-any-return]


@kernel(inline=True)
def _count_column_tiles(array: Array) -> int:
    depth, _, across = _column_tiling(array)
    return -(-len(array) // depth) * across  # type: ignore[no-any-return]


def _over_tiles(body: Any, count_tiles: Any) -> Any:
    @kernel
    def run(arguments: tuple[Any, ...]) -> None:
        parallel_for(body, count_tiles(arguments[0]), arguments, work=arguments[0].size * _EXP_WORK)

    return run


_FORWARD = (
    _over_tiles(_rows_tile, _count_row_tiles),
    _over_tiles(_columns_tile, _count_column_tiles),
)
_BACKWARD = (
    _over_tiles(_rows_gradient_tile, _count_row_tiles),
    _over_tiles(_columns_gradient_tile, _count_column_tiles),
)


def _run(
    kernels: Any, arrays: list[Array], axis: int, scale: float, log: bool, lengths: Array | None
) -> None:
    """Apply the kernel that suits the axis. The last of `arrays` is the result."""
    (by_rows, by_columns), shape, scale = kernels, arrays[0].shape, float(scale)
    if not arrays[0].size:
        return
    classes, inner = shape[axis], math.prod(shape[axis % len(shape) + 1 :])
    if inner == 1:
        by_rows((*[each.reshape(-1, classes) for each in arrays], lengths, scale, log))
    elif lengths is None:
        by_columns((*[each.reshape(-1, classes, inner) for each in arrays], scale, log))
    else:
        *sources, result = (np.moveaxis(each, axis, -1) for each in arrays)
        moved = [*map(np.ascontiguousarray, sources), np.empty(result.shape, result.dtype)]
        _run(kernels, moved, -1, scale, log, lengths)
        result[...] = moved[-1]


def softmax(
    data: Array,
    out: Array,
    axis: int = -1,
    scale: float = 1.0,
    log: bool = False,
    lengths: Array | None = None,
) -> Array:
    """Fill `out` with the softmax of `data * scale`, or with its logarithm, and return it.

    `lengths` is flat, with an integer of at least 0 for each position on the other axes. Classes
    from that one on take no part, and their result is 0.

    >>> softmax(np.zeros((1, 4)), np.empty((1, 4))).tolist()
    [[0.25, 0.25, 0.25, 0.25]]
    """
    _run(_FORWARD, [data, out], axis, scale, log, lengths)
    return out


def softmax_gradient(
    grad: Array,
    output: Array,
    out: Array,
    axis: int = -1,
    scale: float = 1.0,
    log: bool = False,
    lengths: Array | None = None,
) -> Array:
    """Fill `out` with the gradient of the data for which `softmax` gave `output`, and return it."""
    _run(_BACKWARD, [grad, output, out], axis, scale, log, lengths)
    return out
