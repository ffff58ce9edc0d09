"""Weighs the tables that plans hold, so that a cache of plans is bounded in bytes too."""

import itertools
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray

_MOST_BYTES = 128 << 20
_FEWEST_KEPT = 8  # however large they are, or a loop over a few would remake them at every call
_DEEPEST, _WIDEST = 4, 64
_SCALARS = frozenset({int, float, str, bool, type(None)})


def bytes_held(value: Any, depth: int = _DEEPEST) -> int:
    """An estimate, from the arrays that are within a few steps through members and attributes."""
    if isinstance(value, (tuple, list)):
        members: Any = value
    elif isinstance(value, dict):
        members = [*value.values()]
    elif isinstance(value, NDArray):
        return int(value.size * np.dtype(value.dtype).itemsize)
    elif hasattr(type(value), "nbytes"):  # NumPy's arrays, and those of devices
        return int(value.nbytes)
    else:
        members = () if isinstance(value, type) else [*getattr(value, "__dict__", {}).values()]
    total = 0
    for member in itertools.islice(members, _WIDEST if depth else 0):
        if type(member) not in _SCALARS:
            total += bytes_held(member, depth - 1)
    return total * len(members) // _WIDEST if len(members) > _WIDEST else total


class Allowance:
    """The bytes that a cache has taken in since it was last emptied."""

    spent = largest = 0

    def is_exceeded_by(self, size: int) -> bool:
        """Count a new entry. If this is true, the caller empties the cache before it adds that."""
        self.spent, self.largest = self.spent + size, max(self.largest, size)
        if self.spent <= max(_MOST_BYTES, _FEWEST_KEPT * self.largest):
            return False
        self.spent = self.largest = size
        return True
