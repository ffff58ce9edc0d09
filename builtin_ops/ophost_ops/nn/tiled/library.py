"""The C library, and the arguments that several of its functions take."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary, get_num_threads
from ophost_ops.common.counts import ceil_div

LIBRARY = CLibrary(Path(__file__).with_name("convolve.c"))
SPARE = 16  # the widest vector, and a cache line, in floats
WIDEST_PANEL = 64
SCALE, SHIFT, SLOPE, CENTRE = range(4)  # the rows of an epilogue's terms


class Epilogue(NamedTuple):
    """`clip(leaky(x * scale + shift + residual, slope), low, high)`, for each channel."""

    terms: Array  # (4, channels + SPARE)
    residual: Array | None = None
    low: float = -math.inf
    high: float = math.inf
    has_slope: bool = False


def neutral_terms(channels: int, dtype: type = np.float32) -> Array:
    terms: Array = np.zeros((4, channels + SPARE), dtype)
    terms[SCALE] = 1
    return terms


def table(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


def rounded_up(count: int, multiple: int = SPARE) -> int:
    return ceil_div(count, multiple) * multiple


def even_block(count: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest, equal blocks of at most `most` that hold `count`."""
    return rounded_up(ceil_div(count, ceil_div(count, most)), multiple)


def aligned(floats: Array) -> Array:
    """The part that starts on a cache line."""
    return floats[-floats.ctypes.data % 64 // 4 :]


def buffer(size: int, call: Call) -> Array:
    return call.scratch((size + SPARE,), np.float32)


def room_stride(size: int) -> int:
    return rounded_up(size) + SPARE  # a line for `Room` of rooms.h


def rooms(size: int, tasks: int, call: Call) -> tuple[Array, int, int]:
    """Scratch space of `size` floats for each thread."""
    count, size = min(get_num_threads(), tasks), room_stride(size)
    return buffer(count * size, call), count, size
