"""An executor's operators between runs: some sets of them for each of its recent input shapes."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from ophost.array.spec import Spec
from ophost.graph.run import States
from ophost.runtime.context import Context
from ophost.runtime.locks import fork_safe_lock

_MOST_SHAPES = 64


class _Key:
    """Stands for a list of specs, and is quicker to compare."""


_keys: WeakValueDictionary[Any, _Key] = WeakValueDictionary()
_lock = fork_safe_lock()


def states_key(ctx: Context, specs: Iterable[Spec]) -> object:
    """The same object for equal specs, for as long as any program or executor holds it."""
    values = ctx, *((spec.shape, spec.dtype, spec.stype) for spec in specs)
    with _lock:
        return _keys.setdefault(values, _Key())


class IdleStates:
    def __init__(self) -> None:
        self._by_key: dict[object, list[States]] = {}  # the least recently used comes first
        self._latest: tuple[object, list[States]] = object(), []

    def __len__(self) -> int:
        return len(self._by_key)

    def under(self, key: object) -> list[States]:
        """Each thread that runs takes a set from this list, and then puts it back."""
        latest, idle = self._latest
        if key is latest:
            return idle
        dropped = None  # freed after the lock, as an operator's finalizer may run a graph
        with _lock:
            idle = self._by_key[key] = self._by_key.pop(key, [])
            if len(self._by_key) > _MOST_SHAPES:
                dropped = self._by_key.pop(next(iter(self._by_key)))
            self._latest = key, idle
        del dropped
        return idle
