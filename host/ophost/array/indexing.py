"""NumPy's indexing with MXNet's conventions, and the rules of `reshape`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray, copy_of
from ophost.errors import BoundsError, OphostError, ShapeError, was_queued
from ophost.runtime.dtypes import Array, Shape

_REFUSALS = (IndexError, TypeError, ValueError, OverflowError)  # all NumPy's, for a bad key


def numpy_key(key: Any) -> tuple[Any, ...]:
    """The key as a tuple whose arrays are all integer ones: float arrays are indices too."""
    items: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if isinstance(item, NDArray | np.ndarray | list | tuple | range):
            items += _index_arrays(np.asarray(item._data if isinstance(item, NDArray) else item))
        else:
            items.append(item)
    return tuple(items)


def _index_arrays(index: Array) -> Sequence[Array]:
    if index.dtype.kind == "b":
        return index.nonzero()
    if index.dtype.kind not in "iuf" or not (np.abs(index) < np.float64(2**62)).all():
        raise BoundsError("an index array should hold finite numbers within the array's extent")
    return [index.astype(np.int64, copy=False)]


def is_basic(items: tuple[Any, ...]) -> bool:
    """Whether a key selects each element at most once, by integers and slices."""
    return not any(isinstance(item, np.ndarray | bool) for item in items)


def _check_masks(shape: Shape, key: Any) -> None:
    """Refuse a boolean mask of the wrong shape, which as positions might happen to fit."""
    items = key if type(key) is tuple else (key,)
    plain = [np.asarray(item._data) if isinstance(item, NDArray) else item for item in items]
    if any(isinstance(i, np.ndarray | list) and np.asarray(i).dtype.kind == "b" for i in plain):
        np.broadcast_to(False, shape)[tuple(plain)]


def read(array: NDArray, key: Any) -> NDArray:
    """`array[key]`: a view if the selected elements are contiguous, and otherwise a copy."""
    data = array._data
    try:
        if type(key) is int or type(key) is slice:
            items, may_be_view = (key,), True
        else:
            _check_masks(data.shape, key)
            items = numpy_key(key)
            may_be_view = is_basic(items)
        part = data[items]
        if part.ndim == 0:  # MXNet has no scalars: one element is a view of shape (1,)
            part = data[(*items, None)]
    except _REFUSALS as error:
        raise _bad_key(error, array) from None
    if may_be_view and part.flags.c_contiguous:
        return array._view(part)
    return copy_of(part, array.context)


def write(array: NDArray, key: Any, value: Any) -> None:
    """`array[key] = value`, past the tape."""
    if key is ... or (type(key) is slice and key == slice(None)):
        array._assign(value)
        return
    try:
        _check_masks(array.shape, key)
        items = numpy_key(key)
        if len(items) == array.ndim and all(isinstance(i, int | np.integer) for i in items):
            items = (*items, None)  # so that one element takes a value of shape (1,)
        array._assign(value, items)
    except _REFUSALS as error:
        raise _bad_key(error, array) from None


def _bad_key(error: Exception, array: NDArray) -> Exception:
    if isinstance(error, OphostError) or was_queued(error):
        return error
    return BoundsError(f"{error}; the array has shape {array.shape}")


def reshaped(shape: Shape, target: Sequence[int], reverse: bool = False) -> Shape:
    """The shape that `target` stands for, with MXNet's special extents.

    0 copies an extent, -1 is inferred, -2 copies all that remain, -3 merges two, and -4 splits
    one into the two numbers that follow it. `reverse` matches extents from the right.

    >>> reshaped((2, 3, 4), (0, -3)), reshaped((2, 3, 4), (-4, 1, -1, -2))
    ((2, 12), (1, 2, 3, 4))
    """
    try:
        return _reshaped(tuple(shape), tuple(map(operator.index, target)), bool(reverse))
    except (StopIteration, TypeError, ValueError):
        raise ShapeError(f"cannot reshape {shape} to {tuple(target)}") from None


@functools.lru_cache(maxsize=1024)
def _reshaped(shape: Shape, target: Shape, reverse: bool) -> Shape:
    step = -1 if reverse else 1
    source, codes = iter(shape[::step]), iter(target[::step])
    result: list[int] = []
    for code in codes:
        if code == 0:
            result.append(next(source))
        elif code == -2:
            result += source
        elif code == -3:
            result.append(next(source) * next(source))
        elif code == -4:
            result += _fill([next(codes), next(codes)], next(source))
        else:
            result.append(code)
            next(source, None)
    return tuple(map(int, _fill(result, math.prod(shape))[::step])) or (1,)


def _fill(extents: list[int], size: int) -> list[int]:
    known = math.prod(extent for extent in extents if extent != -1)
    if extents.count(-1) == 1 and known > 0:
        extents[extents.index(-1)] = size // known
    if min(extents, default=0) < 0 or math.prod(extents) != size:
        raise ValueError(extents)
    return extents
