"""Make a stretch of operator code draw the same random numbers each time."""

import contextlib
import os
import random
import threading
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ophost.runtime.streams import private_streams

_lock = threading.RLock()  # np.random and random belong to the whole process


class Seeded:
    """Inside `with Seeded(seed):` random streams start from `seed`. Afterwards they are as before.

    The host's streams are replaced for this thread alone. With `legacy`, so are those of
    `np.random` and `random`, which classic operators use, but for the whole process.
    """

    #: After the block: whether anything in it drew from the host's streams, or from those two.
    drew_own = drew_legacy = False

    def __init__(self, seed: int, legacy: bool = True) -> None:
        self._seed, self._legacy = int(seed) % 2**64, legacy

    @property
    def drew(self) -> bool:
        return self.drew_own or self.drew_legacy

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._streams = stack.enter_context(private_streams(self._seed))
            if self._legacy:
                stack.enter_context(self._legacy_seeded())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.drew_own = bool(self._streams)
        self._stack.close()

    @contextlib.contextmanager
    def _legacy_seeded(self) -> Iterator[None]:
        with _lock:
            of_numpy, of_python = np.random.get_state(), random.getstate()
            np.random.seed(divmod(self._seed, 2**32))
            random.seed(self._seed)
            start = legacy_positions()
            try:
                yield
            finally:
                self.drew_legacy = legacy_positions() != start
                np.random.set_state(of_numpy)
                random.setstate(of_python)


def legacy_positions() -> tuple[Any, ...]:
    """Where `np.random` and `random` stand. It changes when any thread draws a number."""
    legacy: Any = np.random.get_state()
    return legacy[1].tobytes(), legacy[2:], random.getstate()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
