"""Make a stretch of operator code draw the same random numbers each time."""

import os
import random
import threading
from typing import Any, Self

import numpy as np

from ophost.runtime.streams import stream, swap_stream

_lock = threading.RLock()  # the streams belong to the whole process


class Seeded:
    """Inside `with Seeded(seed):` random streams start from `seed`. Afterwards they are as before.

    That is the host's stream, and those of `np.random` and `random`, which classic operators use.
    """

    #: After the block, whether anything in it drew a number.
    drew = False

    def __init__(self, seed: int) -> None:
        self._seed = int(seed) % 2**64

    def __enter__(self) -> Self:
        _lock.acquire()
        own = swap_stream(np.random.default_rng(self._seed))
        self._outer = own, np.random.get_state(), random.getstate()
        np.random.seed(divmod(self._seed, 2**32))
        random.seed(self._seed)
        self._start = positions()
        return self

    def __exit__(self, *exception: object) -> None:
        self.drew = positions() != self._start
        own, of_numpy, of_python = self._outer
        swap_stream(own)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        _lock.release()


def positions() -> tuple[Any, ...]:
    """Where those streams stand. It changes when a number is drawn."""
    legacy: Any = np.random.get_state()
    return stream().bit_generator.state, legacy[1].tobytes(), legacy[2:], random.getstate()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
