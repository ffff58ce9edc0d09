"""Sums and linear maps by channel, each in one pass over an array with its channels on any axis.

The array is read as rows that consist of slots. A slot is a run of values of one channel. If the
channel axis is followed by many values, vectors go along those. Otherwise each value of a row is
a slot of its own, and vectors go across the slots.
"""

import math
from typing import Any

import numpy as np

from ophost import Array, Shape, kernel, parallel_for

_SHORTEST_RUN = 32
_SHORTEST_ROW = 256  # shorter rows of single values are joined, so that they fill vectors
_TILE_SLOTS = 1024  # of single values: their sums stay in the first-level cache
_TILE_VALUES = 16384
_MOST_BANDS = 32  # each band of rows has sums of its own, which one thread then adds up

# (channels, values after the channel axis, slots in a row, values in a slot, a tile's slots, rows)
Tiling = tuple[int, int, int, int, int, int]


def tiling_of(shape: Shape, axis: int) -> Tiling:
    """How to share an array of this shape out among tasks."""
    channels, inner = shape[axis], max(math.prod(shape[axis + 1 :]), 1)
    width = max(channels, 1) * inner
    if inner >= _SHORTEST_RUN:
        run, tile_slots, fewest_rows = inner, -(-_TILE_VALUES // inner), 1
    else:
        width *= max(_SHORTEST_ROW // width, 1)
        if width < _SHORTEST_ROW:
            width *= 8 // math.gcd(width, 8)  # leaves no scalar tail
        run, tile_slots, fewest_rows = 1, _TILE_SLOTS, 64
    slots = width // run if channels else 0
    rows = -(-math.prod(shape) // width)
    tile_width = min(tile_slots * run, width)
    tile_rows = max(fewest_rows, _TILE_VALUES // tile_width, -(-rows // _MOST_BANDS))
    return channels, inner, slots, run, tile_slots, tile_rows


@kernel
def _count_tiles(size: int, tiling: Tiling) -> tuple[int, int]:
    """The number of bands of rows, and of tiles in each."""
    _, _, slots, run, tile_slots, tile_rows = tiling
    return -(-size // max(slots * run * tile_rows, 1)), -(-slots // tile_slots)


@kernel
def _locate(tile: int, size: int, tiling: Tiling) -> Any:
    """A tile's band, first slot and width in values, and where each of its rows starts."""
    _, _, slots, run, tile_slots, tile_rows = tiling
    band, column = divmod(tile, -(-slots // tile_slots))
    first, width = column * tile_slots, slots * run
    top = band * tile_rows * width
    starts = range(top + first * run, min(top + tile_rows * width, size), width)
    return band, first, min(tile_slots, slots - first) * run, starts


@kernel
def _spread(by_channel: Array, tiling: Tiling) -> Array:
    """Turn rows that have a number for each channel into rows that have one for each slot."""
    channels, inner, slots, run, _, _ = tiling
    if slots == channels:
        return by_channel
    by_slot = np.empty((len(by_channel), slots), by_channel.dtype)
    repeats = inner // run
    for row in range(len(by_channel)):
        for start in range(0, slots, channels * repeats):
            for channel in range(channels):
                for i in range(repeats):
                    by_slot[row, start + channel * repeats + i] = by_channel[row, channel]
    return by_slot


@kernel(fastmath={"contract", "reassoc"})
def _sum_run(x: Array, g: Array | None, start: int, count: int, centre: float) -> Any:
    total = products = 0.0
    for i in range(count):
        at = np.uint64(start + i)
        deviation = _minus(x[at], centre)
        factor = deviation if g is None else np.float64(g[at])
        total += factor
        products += factor * deviation
    return total, products


@kernel(inline=True)
def _minus(value: float, centre: float) -> Any:
    """Apart from its caller, whose licence to reorder sums must not reach this difference."""
    return np.float64(value) - centre


@kernel(fastmath={"contract"})
def _sum_tile(
    tile: int, x: Array, g: Array | None, centres: Array, sums: Array, tiling: Tiling
) -> None:
    band, first, width, starts = _locate(tile, x.size, tiling)
    run, centre = tiling[3], centres[first:]
    totals, products = sums[band, 0, first:], sums[band, 1, first:]
    for start in starts:
        if run > 1:
            for slot in range(width // run):
                total, product = _sum_run(x, g, start + slot * run, run, centre[slot])
                totals[slot] += total
                products[slot] += product
        else:
            for slot in range(min(width, x.size - start)):
                at = np.uint64(start + slot)
                deviation = _minus(x[at], centre[slot])
                factor = deviation if g is None else np.float64(g[at])
                totals[slot] += factor
                products[slot] += factor * deviation


@kernel
def centred_sums(x: Array, g: Array | None, centres: Array, tiling: Tiling) -> Array:
    """The sums of `g` and of `g * (x - centre)` over each channel, as float64 `(2, channels)`.

    `x` and `g` are flat. `centres` is float64 `(1, channels)`. None for `g` means `x - centre`.
    """
    channels, inner, slots, run, _, _ = tiling
    bands, columns = _count_tiles(x.size, tiling)
    partial = np.zeros((bands, 2, slots))
    arguments = (x, g, _spread(centres, tiling)[0], partial, tiling)
    parallel_for(_sum_tile, bands * columns, arguments, work=x.size)
    sums, repeats = np.zeros((2, channels)), inner // run
    for kind in range(2 if bands else 0):
        total = partial[0, kind]
        for band in range(1, bands):
            for slot in range(slots):
                total[slot] += partial[band, kind, slot]
        for start in range(0, slots, channels * repeats):
            for channel in range(channels):
                for i in range(repeats):
                    sums[kind, channel] += total[start + channel * repeats + i]
    return sums


@kernel(fastmath={"contract"})
def _map_tile(
    tile: int, x: Array, g: Array | None, out: Array, terms: Array, tiling: Tiling
) -> None:
    _, first, width, starts = _locate(tile, x.size, tiling)
    run, centres, slopes = tiling[3], terms[0, first:], terms[1, first:]
    shifts, gains = terms[2, first:], terms[3, first:]
    for start in starts:
        if run > 1:
            for slot in range(width // run):
                centre, slope, shift, gain = centres[slot], slopes[slot], shifts[slot], gains[slot]
                for i in range(run):
                    at = np.uint64(start + slot * run + i)
                    value = (x[at] - centre) * slope + shift
                    out[at] = value if g is None else value + gain * g[at]
        else:
            for slot in range(min(width, x.size - start)):
                at = np.uint64(start + slot)
                value = (x[at] - centres[slot]) * slopes[slot] + shifts[slot]
                out[at] = value if g is None else value + gains[slot] * g[at]


@kernel
def linear_map(x: Array, g: Array | None, out: Array, terms: Array, tiling: Tiling) -> None:
    """`out = (x - centre) * slope + shift + gain * g`, without the last term if `g` is None.

    The arrays are flat. `terms` is float64, with a row each of centres, slopes, shifts and gains.
    """
    rounded = np.empty(terms.shape, x.dtype)
    for channel in range(terms.shape[1]):
        for row in range(4):
            rounded[row, channel] = terms[row, channel]
        # What rounding takes from a large centre can be much of the spread, so the shift gets it.
        lost = terms[0, channel] - rounded[0, channel]
        if abs(lost) > 0:
            rounded[2, channel] = terms[2, channel] - lost * terms[1, channel]
    bands, columns = _count_tiles(x.size, tiling)
    arguments = (x, g, out, _spread(rounded, tiling), tiling)
    parallel_for(_map_tile, bands * columns, arguments, work=x.size)
