"""Hand a kernel to numba, with a disk cache that notices a change to anything it was made from."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core.caching import FunctionCache

from ophost.runtime.threads import runner_address
from ophost.version import VERSION

# Compiled code calls the pool by name, since an address would not outlive the process.
RUNNER_SYMBOL = "ophost_run_job"
binding.add_symbol(RUNNER_SYMBOL, runner_address())

_LIBRARIES = sys.stdlib_module_names | {"numpy", "numba", "scipy"}


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's cache watches only the function's own file, and lets disk errors escape."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function)
        settings = (VERSION, numba.config.BOUNDSCHECK, sorted(options["fastmath"] or ()))
        self._function, self._settings = function, settings

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Stamped now, not when built: the kernel's helpers may be defined below it.
        self._cache_file._source_stamp = (self._settings, sorted(_ingredients(self._function)))
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged or unreadable entry only means compiling again
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


def compile_lazily(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    # numba raises when no cache directory is writable, or the function has no file.
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _Cache(function, options)
    return dispatcher


def _ingredients(kernel: Callable[..., Any]) -> set[str]:
    """Digests of the packages whose functions the kernel reaches, and the constants it freezes."""
    found = {_package_digest("ophost")}
    pending: list[Any] = [kernel]
    seen = set()
    while pending:
        function = pending.pop()
        if function in seen or function.__module__.partition(".")[0] in _LIBRARIES:
            continue
        seen.add(function)
        found.add(_package_digest(function.__module__.partition(".")[0]))
        for name, value in _globals_read(function):
            value = getattr(value, "py_func", value)
            if hasattr(value, "__code__"):
                pending.append(value)
            elif isinstance(value, np.ndarray):
                found.add(f"{name}={hashlib.sha256(value.tobytes()).hexdigest()}")
            elif isinstance(value, int | float | str | tuple | np.generic):
                found.add(f"{name}={value!r}")
    return found


def _globals_read(function: Any) -> Iterator[tuple[str, Any]]:
    names = _names(function.__code__)
    for cell in function.__closure__ or ():
        yield "closure", cell.cell_contents
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        if not isinstance(value, ModuleType):
            yield name, value
        elif value.__name__.partition(".")[0] not in _LIBRARIES:
            yield from ((member, vars(value)[member]) for member in names & vars(value).keys())


def _names(code: CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _package_digest(name: str) -> str:
    module = sys.modules.get(name)
    # Keyed on the spec, which a reload replaces.
    return _digest_sources(module, id(getattr(module, "__spec__", None)))


@functools.cache
def _digest_sources(module: ModuleType | None, spec_id: int) -> str:
    folders = getattr(module, "__path__", ())
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    digest = hashlib.sha256()
    for file in files or [Path(getattr(module, "__file__", None) or "")]:
        if file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()
