"""The Python side of `pool.c`: the number of threads, and the CPU's instruction sets."""

import functools
import os
from pathlib import Path

from ophost.build import variant_flags
from ophost.errors import ParameterError
from ophost.runtime.cloader import Library, open_library

MAX_THREADS = 1024


def _checked(count: object, source: str) -> int:
    if not str(count).strip().isdecimal() or not 1 <= int(str(count)) <= MAX_THREADS:
        raise ParameterError(f"{source} should be from 1 to {MAX_THREADS}, but is {count!r}")
    return int(str(count))


def _default_threads() -> int:
    if setting := os.environ.get("OPHOST_NUM_THREADS"):
        return _checked(setting, "OPHOST_NUM_THREADS")
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool() -> Library:
    pool = open_library(Path(__file__).with_name("pool.c"), "baseline")
    pool.symbols.oph_set_threads(_default_threads())
    return pool


def runner_address() -> int:
    """The address of the C function that runs a job on the pool."""
    pool = _pool()
    return int(pool.ffi.cast("uintptr_t", pool.symbols.oph_get_runner()))


def get_num_threads() -> int:
    """The number of threads that a kernel may use, the caller's included."""
    return int(_pool().symbols.oph_get_threads())


def set_num_threads(count: int) -> None:
    """Set the number of threads for kernels. NumPy's own settings are left alone."""
    _pool().symbols.oph_set_threads(_checked(count, "the number of threads"))


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The variants of C kernels that this CPU can run, slowest first."""
    return tuple(name for name in variant_flags() if _pool().symbols.oph_cpu_runs(name.encode()))
