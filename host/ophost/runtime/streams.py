"""The random streams from which operators draw: one for each context."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

import numpy as np

from ophost.errors import ParameterError
from ophost.runtime.context import CPU, Context


class Streams(dict[Context, "np.random.Generator"]):
    """Each is made on first use, as numpy.random is slow to import."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed

    def __missing__(self, ctx: Context) -> "np.random.Generator":
        # Devices that share a seed must not drop the same elements.
        place = () if ctx is CPU else (zlib.crc32(repr(ctx).encode()),)
        generator = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=place))
        return self.setdefault(ctx, generator)


class _Redirected(Streams):
    def __init__(self, outer: Streams, ctx: Context) -> None:
        self._outer, self._ctx = outer, ctx

    def __missing__(self, ctx: Context) -> "np.random.Generator":
        return self._outer[self._ctx if ctx is CPU else ctx]


_shared = Streams(None)
_streams: ContextVar[Streams] = ContextVar("streams", default=_shared)
#: The process's streams, or those of the innermost `private_streams` block.
current_streams = _streams.get


def seed(seed_state: int | None, ctx: Context | Literal["all"] = "all") -> None:
    """Restart the operators' random streams from a number, or from the system's entropy.

    With "all", each context gets other numbers. One that is named gets the same whichever it is.
    """
    if not isinstance(seed_state, int | np.integer | None):
        raise ParameterError(f"the seed should be an integer, but is {seed_state!r}")
    number, streams = None if seed_state is None else int(seed_state) % 2**64, current_streams()
    if isinstance(ctx, Context):
        streams[ctx] = np.random.default_rng(number)
    elif isinstance(ctx, str) and ctx == "all":
        streams.seed = number
        streams.clear()
    else:
        raise ParameterError(f"ctx should be 'all' or a context such as cpu(), but is {ctx!r}")


@contextlib.contextmanager
def _using(streams: Streams) -> Iterator[Streams]:
    token = _streams.set(streams)
    try:
        yield streams
    finally:
        _streams.reset(token)


def private_streams(seed: int) -> contextlib.AbstractContextManager[Streams]:
    """Inside the block this thread alone draws from new streams, which stay empty until it does."""
    return _using(Streams(seed))


def drawing_for(ctx: Context) -> contextlib.AbstractContextManager[Streams]:
    """Inside the block the CPU, which stands in for that device, draws from the device's stream."""
    return _using(_Redirected(current_streams(), ctx))


def _part_from_the_parent() -> None:
    for streams in (_shared, current_streams()):
        streams.seed = None
        streams.clear()


# Forked children would otherwise all draw the same numbers.
os.register_at_fork(after_in_child=_part_from_the_parent)
