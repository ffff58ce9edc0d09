"""What has been computed from an array's contents, kept until they change."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from ophost.array.ndarray import NDArray

_Value = TypeVar("_Value")
_MOST_KEPT = 256  # for one buffer, which any number of views and keys could otherwise fill


def derived(array: NDArray, key: Hashable, make: Callable[[], _Value]) -> _Value:
    """What `make()` gave for this key, unless the array has been written since or can be unseen."""
    storage = array._storage
    if storage.exposed:
        storage.derived = None
        return make()
    kept = storage.derived
    if kept is None or kept[0] != storage.version or len(kept[1]) > _MOST_KEPT:
        kept = storage.derived = storage.version, {}
    key = key, array._spec, array._data.ctypes.data if storage.viewed else 0
    try:
        value: _Value = kept[1][key]
    except KeyError:
        value = kept[1].setdefault(key, make())
    return value
