"""Sums over the ranks of a job, for operators and scripts. A single process is a job of one rank.

Every rank must make the same calls in the same order. One that does not gets a `CollectiveError`.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ophost.errors import DTypeError, OphostError
from ophost.runtime.dtypes import Array

__all__ = [
    "CollectiveError",
    "Exchange",
    "Job",
    "all_reduce",
    "alone",
    "current_job",
    "is_alone",
    "join",
    "num_ranks",
    "rank",
    "standing_in",
]


class CollectiveError(OphostError, RuntimeError):
    """The ranks of a job disagree on what to do next, or one of them has left."""


class Exchange:
    """One meeting of all ranks. Its methods wait for the others, and take C-contiguous arrays.

    This class is the meeting of one rank with itself. A transport overrides every method.
    """

    def sum(self, arrays: Sequence[Array], totals: Sequence[Array]) -> None:
        """Write each array's sum over the ranks to its total, which may be the array itself."""
        for array, total in zip(arrays, totals, strict=True):
            total[...] = array

    def broadcast(self, array: Array) -> None:
        """Overwrite the array with rank 0's."""

    def gather(self, array: Array) -> list[Array]:
        """Each rank's array. Their first axes may differ in length."""
        return [array]


class Job:
    """The processes that train together. This class is a single process."""

    rank = 0
    size = 1

    def begin(self, purpose: str, background: bool = False) -> Exchange:
        """Announce this rank's next exchange, without waiting. All must give the same `purpose`.

        A `background` exchange is carried out by another thread, one at a time and in the order
        of these calls, and never holds up the others.
        """
        return Exchange()


_SINGLE = _joined = Job()
_is_alone = ContextVar("is_alone", default=False)
_is_standing_in = ContextVar("is_standing_in", default=False)


def join(job: Job) -> None:
    """Make this process a rank of `job`, as a distributed KVStore does when it is created."""
    global _joined
    _joined = job


def is_alone() -> bool:
    """Whether this is within an `alone` block."""
    return _is_alone.get()


def current_job() -> Job:
    return _SINGLE if is_alone() else _joined


def rank() -> int:
    return current_job().rank


def num_ranks() -> int:
    return current_job().size


def all_reduce(values: Any, name: str = "all_reduce") -> Array:
    """The sum of `values` over the ranks, as a new NumPy array that is the same on all of them.

    Ranks whose `name`, shape or dtype differ get an error that shows both.

    >>> all_reduce([1.5, 2.0]).tolist()
    [1.5, 2.0]
    """
    total = np.array(values, order="C")
    if total.dtype.kind not in "fiu":
        raise DTypeError(f"{name}: only real numbers can be summed, but these are {total.dtype}")
    if _is_standing_in.get():
        total.fill(0)
    current_job().begin(f"{name} of {total.dtype} {total.shape}").sum([total], [total])
    return total


def alone() -> contextlib.AbstractContextManager[None]:
    """Within this block, operators and modules see a job of one rank and send nothing."""
    return _setting(_is_alone)


def standing_in() -> contextlib.AbstractContextManager[None]:
    """Within this block `all_reduce` adds zeros for this rank, which has run out of data."""
    return _setting(_is_standing_in)


@contextlib.contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


# A forked child, such as a data loader, is no rank.
os.register_at_fork(after_in_child=lambda: join(_SINGLE))
