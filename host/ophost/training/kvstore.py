"""MXNet's KVStore: arrays under keys, which sum what devices and ranks push to them.

There are no servers. Every rank keeps all values, and applies the same updates to them.
"""

import functools
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ophost import autograd, nd
from ophost.array.atomic import atomic_write
from ophost.array.ndarray import NDArray
from ophost.collective import Job
from ophost.errors import (
    BoundsError,
    ContractError,
    InputError,
    OphostError,
    ParameterError,
    ShapeError,
    UnsupportedError,
    suggest,
)
from ophost.registry import declarations
from ophost.registry.host import current_host
from ophost.runtime.context import CPU
from ophost.training import exchanges
from ophost.training.base_optimizer import Optimizer
from ophost.training.updater import Updater

__all__ = ["KVStore", "KVStoreBase", "create"]

Key = int | str
_Class = TypeVar("_Class", bound=type)

# In MXNet these differ only in where the sum is taken.
_LOCAL = (
    "local",
    "device",
    "nccl",
    "local_update_cpu",
    "local_allreduce_cpu",
    "local_allreduce_device",
)


class KVStoreBase:
    """The base of a store that shares nothing with `KVStore` but the names of its methods."""

    OPTIMIZER = "optimizer"

    @staticmethod
    def register(klass: _Class) -> _Class:
        """A class decorator: `create` then knows the class by its name in lower case."""
        current_host().register(declarations.KVStore(klass.__name__.lower(), klass))
        return klass


class KVStore(KVStoreBase):
    """`create` makes one. A plugin's subclass passes the `job` that carries its traffic.

    Methods take a key or a list of keys, and for each key an array or a list with one per device.
    """

    def __init__(self, name: str = "local", job: Job | None = None) -> None:
        self.type, self.job = name, job or Job()
        self._values: dict[Key, NDArray] = {}
        self._updater: Callable[[Any, NDArray, NDArray], object] | None = None

    @property
    def rank(self) -> int:
        return self.job.rank

    @property
    def num_workers(self) -> int:
        return self.job.size

    def is_capable(self, capability: str) -> bool:
        if str(capability).lower() != self.OPTIMIZER:
            raise ParameterError(f"the only capability is 'optimizer', not {capability!r}")
        return True

    def init(self, key: Any, value: Any) -> None:
        """Give each key its first value, which on all ranks is rank 0's."""
        groups = _grouped(key, value)
        if len({type(each) for each in (*groups, *list(self._values)[:1])}) > 1:
            raise InputError("a KVStore's keys should be all integers or all strings")
        for each, arrays in groups.items():
            if each in self._values or len(arrays) > 1:
                raise ParameterError(f"the key {each!r} should be initialized only once")
        with autograd.pause():
            for each, (array,) in groups.items():
                self._values[each] = exchanges.broadcast(self.job, each, array)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Sum each key's arrays over devices and ranks. The sum replaces the key's value.

        With an optimizer it is that value's gradient instead, and the call waits for the update.
        Ranks send in the order of their calls, which must be the same, whatever the `priority`.
        """
        with autograd.pause():
            groups = self._checked(key, value)
            own = {each: _added(arrays, self._values[each]) for each, arrays in groups.items()}
            if self.num_workers > 1:
                totals = exchanges.start_sums(self.job, own, in_place=False)
            else:
                totals = {each: array.copyto(CPU) for each, array in own.items()}
            for each, total in totals.items():
                if self._updater is None:
                    self._values[each] = total
                else:
                    self._updater(each, total, self._values[each])

    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        """Copy each key's value to `out`, skipping sparse arrays if `ignore_sparse`.

        A value that is still on its way is copied when it arrives, higher priorities first.
        """
        with autograd.pause():
            for each, arrays in self._checked(key, out).items():
                value = self._values[each]
                for array in arrays:
                    if value._storage.is_busy and array.stype == "default":
                        exchanges.start_copy(value, array, priority)
                    elif array.stype == "default" or not ignore_sparse:
                        value.copyto(array)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """`push`, then `pull` into `out`, or into `value` itself."""
        out = value if out is None else out
        self._checked(key, out)
        self.push(key, value, priority)
        self.pull(key, out, priority, ignore_sparse=False)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """`init`, then `pull` into `out`."""
        self.init(key, value)
        self.pull(key, out, priority, ignore_sparse=False)

    def row_sparse_pull(
        self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None
    ) -> None:
        """Make each row-sparse `out` hold just the rows `row_ids`, which may repeat.

        `row_ids` is one array for all, or has an array in place of each of `out`'s.
        """
        self._checked(key, out)
        targets, ids = _paired(key, out), _flattened(row_ids)
        if len(ids) not in (1, len(targets)):
            raise InputError(f"there are {len(targets)} outputs, but {len(ids)} arrays of row_ids")
        for (each, array), rows in zip(targets, ids * len(targets), strict=False):
            if array.stype != "row_sparse":
                raise InputError(f"the output for {each!r} should be row_sparse. Use pull.")
            _retained(self._values[each], rows).copyto(array)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """From now on a push updates the value by this optimizer."""
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"the optimizer should be an Optimizer, but is {optimizer!r}")
        self._updater = Updater(optimizer)

    def _set_updater(self, updater: Callable[[Any, NDArray, NDArray], object]) -> None:
        """From now on a push calls `updater(key, total, value)`, which changes the value."""
        if not callable(updater):
            raise InputError(f"the updater should be a function, but is {updater!r}")
        self._updater = updater

    def save_optimizer_states(
        self, fname: str | os.PathLike[str], dump_optimizer: bool = False
    ) -> None:
        """Any one rank can save them, as all have the same."""
        states = self._own_updater().get_states(dump_optimizer)
        with atomic_write(fname) as file:
            file.write(states)

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        self._own_updater().set_states(Path(fname).read_bytes())

    def set_gradient_compression(self, compression_params: Any) -> None:
        if compression_params != {"type": "none"}:
            raise UnsupportedError("ophost does not compress gradients. Use float16 or row_sparse.")

    def barrier(self) -> None:
        """Wait until all ranks have got here."""
        self.job.begin("a barrier").sum([], [])

    _barrier = barrier

    def _own_updater(self) -> Updater:
        if not isinstance(self._updater, Updater):
            raise OphostError("this KVStore has no optimizer. Call set_optimizer first.")
        return self._updater

    def _checked(self, key: Any, value: Any) -> dict[Key, list[NDArray]]:
        groups = _grouped(key, value)
        for each, arrays in groups.items():
            if each not in self._values:
                hint = suggest(each, map(str, self._values)) if isinstance(each, str) else ""
                raise ParameterError(f"the key {each!r} has not been initialized.{hint}")
            shape = self._values[each].shape
            for array in arrays:
                if array.shape != shape:
                    raise ShapeError(f"the key {each!r} has shape {shape}, not {array.shape}")
        return groups


def create(name: str = "local") -> Any:
    """A new store: "local" for one process, or one from a plugin, such as "dist_sync"."""
    if not isinstance(name, str):
        raise InputError(f"the KVStore's name should be a string, but is {name!r}")
    host = current_host()
    if name not in host.provided(declarations.KVStore):
        name = name.lower()
    if name in _LOCAL:
        return KVStore(name)
    advice = "'local' is built in. For 'dist_sync', install ophost-mpi and run under mpiexec."
    store = host.find(declarations.KVStore, name, advice)()
    if not isinstance(store, KVStoreBase):
        raise ContractError(f"the KVStore {name!r} should be a subclass of kv.KVStore")
    return store


def _flattened(value: Any) -> list[NDArray]:
    if isinstance(value, list | tuple) and value:
        return [array for item in value for array in _flattened(item)]
    if not isinstance(value, NDArray):
        raise InputError(f"a KVStore takes NDArrays and lists of them, not {value!r:.80}")
    if value.stype == "csr":
        raise InputError("a KVStore takes dense and row_sparse arrays, not csr. Use tostype.")
    return [value]


def _paired(key: Any, value: Any) -> list[tuple[Key, NDArray]]:
    if isinstance(key, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(key):
            raise InputError(f"{len(key)} keys need a list of {len(key)} values")
        return [pair for each in zip(key, value, strict=True) for pair in _paired(*each)]
    if not isinstance(key, numbers.Integral | str):
        raise InputError(f"a key should be an integer or a string, but is {key!r}")
    plain = str(key) if isinstance(key, str) else int(key)
    return [(plain, array) for array in _flattened(value)]


def _grouped(key: Any, value: Any) -> dict[Key, list[NDArray]]:
    groups: dict[Key, list[NDArray]] = {}
    for each, array in _paired(key, value):
        groups.setdefault(each, []).append(array)
    return groups


def _added(arrays: list[NDArray], like: NDArray) -> NDArray:
    """Their sum on the CPU in the dtype of `like`. It may be the only array itself."""
    moved = (x.as_in_context(CPU).astype(like.dtype, copy=False) for x in arrays)
    total: NDArray = functools.reduce(nd.elemwise_add, moved)
    return total


def _retained(value: NDArray, row_ids: NDArray) -> NDArray:
    """A row-sparse array with exactly these rows of the value, even those that are zero."""
    ids = np.unique(row_ids.asnumpy())
    if len(ids) and not (ids[0] >= 0 and ids[-1] < len(value)):
        raise BoundsError(
            f"row_ids should be from 0 to {len(value) - 1}, but go from {ids[0]} to {ids[-1]}"
        )
    rows = np.unique(ids.astype(np.int64))
    if value.stype == "default":
        return exchanges.rows_of(value, rows, value._data[rows])
    stored = value.indices._data
    places = np.searchsorted(stored, rows)
    is_stored = places < len(stored)
    is_stored[is_stored] = stored[places[is_stored]] == rows[is_stored]
    values = np.zeros((len(rows), *value.shape[1:]), value.dtype)
    values[is_stored] = value.data._data[places[is_stored]]
    return exchanges.rows_of(value, rows, values)
