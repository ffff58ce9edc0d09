"""Cache keys for parameters.

A host's `_plans` has the plans, under exact keys. Its `_calls` is a short cut to them, under keys
that are quicker to make, for calls that are repeated with the very same parameters, or
with others only in run-time fields.
"""

import marshal
from collections.abc import Iterable
from typing import Any

import numpy as np

from ophost.contract.params import as_text

_MOST_ENTRIES = 4096
_PLAIN = {int, float, str, bool, type(None)}
_TOLD_BY_TEXT = (np.generic, np.dtype, bytes, range, set)


def quick_key(params: dict[str, Any]) -> bytes | None:
    """Tells plain values apart exactly, and never equals theirs if another value is among them."""
    try:
        return marshal.dumps(params, 2)  # later versions depend on reference counts
    except ValueError:
        return None


def is_plain(values: Iterable[Any]) -> bool:
    """Whether there are only Python's own numbers, text and None, or tuples and lists of such."""
    for value in values:
        kind = type(value)
        if kind not in _PLAIN and not (kind in (tuple, list) and is_plain(value)):
            return False
    return True


def exact_key(params: dict[str, Any], runtime: frozenset[str]) -> list[Any]:
    """The names and values, but only the names of run-time fields."""
    return [name if name in runtime else (name, _exactly(value)) for name, value in params.items()]


def _exactly(value: Any) -> Any:
    """A hashable that tells apart values which Python calls equal, such as 1, 1.0 and True."""
    kind = type(value)
    if kind is int or kind is str or kind is bool or value is None:
        return kind, value
    if kind is tuple or kind is list:
        for member in value:
            if type(member) is not int:
                return kind, *map(_exactly, value)
        return kind, *value
    if kind is float:
        return kind, value.hex()
    if isinstance(value, tuple):
        return kind, *map(_exactly, value)
    if kind is dict:
        return kind, *map(_exactly, value.items())
    if isinstance(value, np.ndarray):
        return kind, value.dtype, as_text(value)
    if isinstance(value, _TOLD_BY_TEXT):
        return kind, as_text(value)
    # Two objects may print alike. An operator that gets the object itself keeps its id in use.
    return kind, as_text(value), id(value)


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _MOST_ENTRIES:
        cache.clear()  # a plan is quick to make again, and this keeps a hit free of bookkeeping
    cache[key] = value
