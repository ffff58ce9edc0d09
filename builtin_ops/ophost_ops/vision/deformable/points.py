"""From offsets and mask to the pixels that each point reads and its shares of them, and back.

Tables are (image, group, tap, position in the band, 4), with the neighbours in reading order.
`mask` is None for the plain operator, which also selects its border rule. `grid` is
`Geometry.grid`.
"""

from typing import Any

from ophost import Array, kernel, parallel_for
from ophost_ops.common.bilinear import Neighbours, half_open_neighbours, zero_padded_neighbours

_POINT_WORK = 32


@kernel(inline=True)
def _neighbours(unmoved: float, offset: Any, extent: int, mask: Array | None) -> Any:
    coordinate = type(offset)(unmoved) + offset
    if mask is None:
        return half_open_neighbours(coordinate, extent)
    return zero_padded_neighbours(coordinate, extent)


@kernel(inline=True)
def counts(axis: Neighbours) -> tuple[bool, bool]:
    """Whether the low and the high neighbour matter to the sample or to its slope."""
    low = (axis.low_weight != 0) | (axis.low_slope != 0)
    return low, (axis.high_weight != 0) | (axis.high_slope != 0)


@kernel(inline=True)
def _run_of(array: Array, index: int, start: int) -> Array:
    """One channel of a batch, counting through all images, from a position on."""
    return array.reshape(-1)[index * array.shape[2] * array.shape[3] + start :]


@kernel
def _locate_tap(
    index: int,
    offset: Array,
    mask: Array | None,
    grid: Array,
    height: int,
    width: int,
    start: int,
    pixels: Array,
    shares: Array,
) -> None:
    taps, count = pixels.shape[2], pixels.shape[3]
    top, left = grid[0, index % taps], grid[1, index % taps]
    ys, xs = grid[0, taps + start :], grid[1, taps + start :]
    dy, dx = _run_of(offset, 2 * index, start), _run_of(offset, 2 * index + 1, start)
    if mask is not None:
        scales = _run_of(mask, index, start)
    pixel, share = pixels.reshape(-1)[4 * index * count :], shares.reshape(-1)[4 * index * count :]
    for p in range(count):
        y = _neighbours(top + ys[p], dy[p], height, mask)
        x = _neighbours(left + xs[p], dx[p], width, mask)
        upper, lower = y.low_weight, y.high_weight
        if mask is not None:
            upper, lower = upper * scales[p], lower * scales[p]
        (has_upper, has_lower), (has_left, has_right) = counts(y), counts(x)
        pixel[4 * p] = y.low * width + x.low if has_upper & has_left else -1
        pixel[4 * p + 1] = y.low * width + x.high if has_upper & has_right else -1
        pixel[4 * p + 2] = y.high * width + x.low if has_lower & has_left else -1
        pixel[4 * p + 3] = y.high * width + x.high if has_lower & has_right else -1
        share[4 * p], share[4 * p + 1] = upper * x.low_weight, upper * x.high_weight
        share[4 * p + 2], share[4 * p + 3] = lower * x.low_weight, lower * x.high_weight


@kernel
def locate(
    offset: Array,
    mask: Array | None,
    grid: Array,
    height: int,
    width: int,
    start: int,
    pixels: Array,
    shares: Array,
) -> None:
    """Fill a band's tables. A neighbour that does not count gets the pixel -1."""
    images, groups, taps, count, _ = pixels.shape
    tasks = images * groups * taps
    arguments = (offset, mask, grid, height, width, start, pixels, shares)
    parallel_for(_locate_tap, tasks, arguments, work=tasks * count * _POINT_WORK)


@kernel(inline=True)
def _total_dots(dots: Array, index: int, groups: int, channels: int, chunk: int) -> Array:
    """Add a tap's dots from the other chunks of its group to those from the first."""
    _, slots, taps, count, _ = dots.shape
    image, group = divmod(index // taps, groups)
    first, last = group * channels // chunk, ((group + 1) * channels - 1) // chunk
    at = ((image * slots + first + group) * taps + index % taps) * count * 4
    total = dots.reshape(-1)[at:]
    for later in range(1, last - first + 1):
        more = total[later * taps * count * 4 :]
        for i in range(4 * count):
            total[i] += more[i]
    return total


@kernel
def _differentiate_tap(
    index: int,
    offset: Array,
    mask: Array | None,
    grid: Array,
    height: int,
    width: int,
    start: int,
    dots: Array,
    per_group: int,
    chunk: int,
    d_offset: Array,
    d_mask: Array | None,
) -> None:
    taps, count = dots.shape[2], dots.shape[3]
    top, left = grid[0, index % taps], grid[1, index % taps]
    ys, xs = grid[0, taps + start :], grid[1, taps + start :]
    dy, dx = _run_of(offset, 2 * index, start), _run_of(offset, 2 * index + 1, start)
    d_dy, d_dx = _run_of(d_offset, 2 * index, start), _run_of(d_offset, 2 * index + 1, start)
    if mask is not None and d_mask is not None:
        scales, d_scales = _run_of(mask, index, start), _run_of(d_mask, index, start)
    dot = _total_dots(dots, index, offset.shape[1] // (2 * taps), per_group, chunk)
    for p in range(count):
        y = _neighbours(top + ys[p], dy[p], height, mask)
        x = _neighbours(left + xs[p], dx[p], width, mask)
        a, b, c, d = dot[4 * p], dot[4 * p + 1], dot[4 * p + 2], dot[4 * p + 3]
        upper, lower = a * x.low_weight + b * x.high_weight, c * x.low_weight + d * x.high_weight
        first, second = a * y.low_weight + c * y.high_weight, b * y.low_weight + d * y.high_weight
        by_y = upper * y.low_slope + lower * y.high_slope
        by_x = first * x.low_slope + second * x.high_slope
        if mask is not None and d_mask is not None:
            d_scales[p] = upper * y.low_weight + lower * y.high_weight
            by_y, by_x = by_y * scales[p], by_x * scales[p]
        d_dy[p], d_dx[p] = by_y, by_x


@kernel
def differentiate(
    offset: Array,
    mask: Array | None,
    grid: Array,
    height: int,
    width: int,
    start: int,
    dots: Array,
    per_group: int,
    chunk: int,
    d_offset: Array,
    d_mask: Array | None,
) -> None:
    """Write a band of `d_offset` and `d_mask` from `dots`, which this uses up.

    `dots` is the gradient of the shares, in the slots that deformable.c describes.
    """
    tasks = len(offset) * offset.shape[1] // 2
    arguments = (offset, mask, grid, height, width, start, dots, per_group, chunk, d_offset, d_mask)
    parallel_for(_differentiate_tap, tasks, arguments, work=tasks * dots.shape[3] * _POINT_WORK)
