"""The random stream from which operators draw."""

import os

import numpy as np

from ophost.errors import ParameterError

_stream: "np.random.Generator | None" = None  # made on first use, as numpy.random is slow to import


def seed(seed_state: int | None) -> None:
    """Restart the operators' random stream from a number, or from the system's entropy."""
    global _stream
    if not isinstance(seed_state, int | np.integer | None):
        raise ParameterError(f"the seed should be an integer, but is {seed_state!r}")
    _stream = None if seed_state is None else np.random.default_rng(int(seed_state) % 2**64)


def stream() -> "np.random.Generator":
    global _stream
    if _stream is None:
        _stream = np.random.default_rng()
    return _stream


def swap_stream(other: "np.random.Generator") -> "np.random.Generator":
    """Put another stream in place, and return the one that it replaces."""
    global _stream
    previous, _stream = stream(), other
    return previous


# Forked children would otherwise all draw the same numbers.
os.register_at_fork(after_in_child=lambda: seed(None))
