"""Locks that a forked child can take, though the thread that held them does not exist there."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    """A re-entrant lock. The fork does not wait for it, so it cannot deadlock with another."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _property_locks() -> Iterator[Any]:
    """Before Python 3.12, a `cached_property` computes under one lock for all instances."""
    names = [name for name in sys.modules if name.startswith("ophost")]
    found = (each for name in names for each in getattr(sys.modules[name], "__dict__", {}).values())
    for cls in {each for each in found if issubclass(type(each), type)}:
        for member in vars(cls).values():
            if type(member) is functools.cached_property:
                yield vars(member)["lock"]


def _free_the_orphans() -> None:
    for lock in (*_locks, *(_property_locks() if sys.version_info < (3, 12) else ())):
        if lock.acquire(blocking=False):  # free, or held by the thread that forked
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_the_orphans)
