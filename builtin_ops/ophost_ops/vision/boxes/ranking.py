"""The best of many scores, in order: a selection and a stable radix sort, in linear time."""

from typing import Any

import numpy as np

from ophost import Array, kernel

_FEW = 48  # up to here, insertion beats filling a histogram
_SIGN = np.uint64(1 << 63)
_ONE = np.uint64(1)


@kernel(inline=True)
def _key(score: Any) -> Any:
    """An integer that falls as the score rises. The low bits that a float32 lacks stay zero."""
    bits = np.float64(score).view(np.uint64)
    return bits if bits >= _SIGN else _SIGN - bits


@kernel
def _bits_in_use(keys: Array) -> tuple[Any, int, int]:
    """The least key, and the range of the bits in which the distances from it differ."""
    least, most, used = keys[0], keys[0], _SIGN
    for i in range(len(keys)):
        least, most, used = min(least, keys[i]), max(most, keys[i]), used | keys[i]
    start = 0
    while not (used >> np.uint64(start)) & _ONE:
        start += 1
    stop = start
    while stop < 64 and (most - least) >> np.uint64(stop):
        stop += 1
    return least, start, stop


@kernel(inline=True)
def _digit(key: Any, least: Any, shift: int, width: int) -> Any:
    return ((key - least) >> np.uint64(shift)) & np.uint64((1 << width) - 1)


@kernel(inline=True)
def _widest_digit(count: int) -> int:
    return 11 if count > 2048 else 8


@kernel
def _digit_starts(keys: Array, least: Any, shift: int, width: int) -> Array:
    """For each value of one digit, how many keys have a smaller one."""
    starts = np.zeros(1 << width, np.int64)
    for i in range(len(keys)):
        starts[_digit(keys[i], least, shift, width)] += 1
    total = 0
    for digit in range(len(starts)):
        starts[digit], total = total, total + starts[digit]
    return starts


@kernel
def _shortlist(keys: Array, order: Array, limit: int) -> int:
    """Move to the front the keys whose first digit lets them be among the `limit` least."""
    least, _, stop = _bits_in_use(keys)
    width = _widest_digit(len(keys))
    shift = max(stop - width, 0)
    starts = _digit_starts(keys, least, shift, width)
    count = np.uint64(0)
    for i in range(len(keys)):
        key = keys[i]
        keys[count], order[count] = key, order[i]
        count += np.uint64(starts[_digit(key, least, shift, width)] < limit)
    return np.int64(count)  # type: ignore[return-value]


@kernel
def _insertion_sort(keys: Array, order: Array) -> None:
    for i in range(1, len(keys)):
        key, index, place = keys[i], order[i], i
        while place > 0 and keys[place - 1] > key:
            keys[place], order[place] = keys[place - 1], order[place - 1]
            place -= 1
        keys[place], order[place] = key, index


@kernel
def _radix_sort(keys: Array, order: Array) -> Array:
    least, start, stop = _bits_in_use(keys)
    passes = -((start - stop) // _widest_digit(len(keys)))
    width = -((start - stop) // max(passes, 1))
    next_keys, next_order = np.empty(len(keys), np.uint64), np.empty(len(keys), np.int64)
    for step in range(passes):
        shift = start + step * width
        starts = _digit_starts(keys, least, shift, width)
        for i in range(len(keys)):
            digit = _digit(keys[i], least, shift, width)
            place = np.uint64(starts[digit])
            starts[digit] += 1
            next_keys[place], next_order[place] = keys[i], order[i]
        keys, order, next_keys, next_order = next_keys, next_order, keys, order
    return order


@kernel
def best_first(scores: Array, floor: Any, limit: int) -> Array:
    """The indices of the `limit` highest scores above `floor`. The earlier of equals goes first."""
    keys, order = np.empty(len(scores), np.uint64), np.empty(len(scores), np.int64)
    found = np.uint64(0)
    for i in range(len(scores)):
        keys[found], order[found] = _key(scores[i]), i
        found += np.uint64(scores[i] > floor)
    count = int(np.int64(found))
    if count > _FEW and count > limit + limit // 2:
        count = _shortlist(keys[:count], order, limit)
    if count > _FEW:
        order = _radix_sort(keys[:count], order)
    else:
        _insertion_sort(keys[:count], order)
    return order[: min(count, limit)]
