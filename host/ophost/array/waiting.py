"""Makes the users of an array wait for the engine, at no cost while the engine has no array.

Every route to an array's values, through any view, reads `NDArray._data`, and every write goes
through `_assign` or `_for_writing`. While some storage is busy, those are replaced on the class by
versions that test it first. The rest of the host therefore needs to know nothing of the engine.
"""

import weakref
from typing import Any

from ophost.array.ndarray import NDArray, read_only_view
from ophost.array.storage import Storage
from ophost.runtime.dtypes import Array
from ophost.runtime.engine import ENGINE
from ophost.runtime.tasks import Variable

# Changing a class slows the code that uses it for a while, so the tests stay for this many reads.
_LINGER = 10_000

_busy: "weakref.WeakSet[Storage]" = weakref.WeakSet()
_reads_left = _LINGER


class ArrayVariable(Variable):
    """The variable of a storage, which is busy while it has users or carries a failure."""

    holds_values = True
    size = 0  # of the largest view that has been pushed

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = weakref.ref(storage)

    def changed(self) -> None:
        global _reads_left
        storage = self._storage()
        if storage is None:
            return
        if self.writer or self.readers or self.failure:
            _busy.add(storage)
            _reads_left = _LINGER
            _equip(_WAITING)
            storage.__class__ = _BusyStorage
        else:
            storage.__class__ = Storage
            _busy.discard(storage)

    def written(self) -> None:
        if storage := self._storage():
            vars(storage)["version"] = vars(storage).get("version", 0) + 1


def variable_of(array: NDArray) -> ArrayVariable:
    storage = array._storage
    variable: ArrayVariable = vars(storage).get("variable") or vars(storage).setdefault(
        "variable", ArrayVariable(storage)
    )
    variable.size = max(variable.size, array.size)
    return variable


def unguarded(array: NDArray) -> NDArray:
    """The memory as a dense array that never waits, for the task that has the turn on it."""
    return NDArray(array._data, array._spec.stored_as("default"), Storage())


class _BusyStorage(Storage):
    is_busy = True

    @property
    def version(self) -> int:
        """It waits, so that neither a cache nor a tape takes a queued write for none."""
        ENGINE.wait(self.variable)
        return int(vars(self).get("version", 0))

    @version.setter
    def version(self, version: int) -> None:
        vars(self)["version"] = version

    def wait(self, to_write: bool = False) -> None:
        ENGINE.wait(self.variable, to_write)
        ENGINE.check(self.variable)

    def expose(self, data: Array) -> None:
        self.wait(to_write=True)  # the borrower may write
        Storage.expose(self, data)


def _get_data(array: NDArray) -> Any:
    global _reads_left
    if array._storage.is_busy:
        array._storage.wait()
    else:
        _reads_left -= 1
        if _reads_left < 0:
            _retire()
    return array._memory


def _retire() -> None:
    global _reads_left
    _reads_left = _LINGER
    if ENGINE.lock.acquire(blocking=False):
        try:
            if not _busy:
                _equip(_PLAIN)
        finally:
            ENGINE.lock.release()


def _for_writing(array: NDArray) -> Any:
    if array._storage.is_busy:
        ENGINE.wait_to_write(array._storage.variable)
    return _PLAIN["_for_writing"](array)


def _assign(array: NDArray, value: Any, index: Any = ...) -> None:
    if array._storage.is_busy:
        variable = array._storage.variable
        ENGINE.wait_to_write(variable)
        if variable.failure and index is ... and array.size >= variable.size:
            if isinstance(value, NDArray):
                value.wait_to_read()  # it may be the failed array itself
            ENGINE.forget_failure(variable)
    _PLAIN["_assign"](array, value, index)


# A new wrapper reads no values. These two need not wait, so the tape can record queued work.


def _read_only(array: NDArray) -> NDArray:
    if array._storage.is_busy and type(array) is NDArray:
        return NDArray(read_only_view(array._memory), array._spec, array._storage)
    return _PLAIN["_read_only"](array)  # type: ignore[no-any-return]


def _rewrapped(array: NDArray) -> NDArray:
    if array._storage.is_busy and type(array) is NDArray:
        return NDArray(array._memory, array._spec, array._storage)
    return _PLAIN["_rewrapped"](array)  # type: ignore[no-any-return]


def _equip(members: dict[str, Any]) -> None:
    if vars(NDArray)["_data"] is not members["_data"]:
        for name, member in members.items():
            setattr(NDArray, name, member)


#: The slot itself, under a second name that never waits.
NDArray._memory = vars(NDArray)["_data"]  # type: ignore[attr-defined]
_WAITING: dict[str, Any] = {
    "_for_writing": _for_writing,
    "_assign": _assign,
    "_read_only": _read_only,
    "_rewrapped": _rewrapped,
    "_data": property(_get_data, vars(NDArray)["_data"].__set__),  # on last and off first
}
_PLAIN = {name: vars(NDArray)[name] for name in reversed(_WAITING)}
