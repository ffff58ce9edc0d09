"""Describe all that compiled code is made from, in a way that holds from process to process."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"numpy", "numba", "scipy"}


def package_of(value: Any) -> str:
    """The top package of a module, or of the module that defines a function."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0]


def is_from_library(value: Any) -> bool:
    """Whether a function or module belongs to Python, NumPy, numba or SciPy."""
    return package_of(value) in _LIBRARIES


class Fingerprint:
    """`digest` covers some values, the functions that they reach and the constants of those."""

    def __init__(self, *values: Any) -> None:
        self._packages = {"ophost.runtime"}  # all of the host that generates code
        self._seen: dict[Any, int] = {}
        self.digest = hashlib.sha256(repr(self._describe(values, [])).encode()).hexdigest()

    def sources(self) -> list[str]:
        """Digests of the files of each package reached, for what no function shows."""
        return sorted(map(_package_digest, self._packages))

    def _describe(self, value: Any, names: list[str]) -> Any:
        """`names` are those that the code which holds the value may look up in it."""
        if isinstance(value, tuple):
            return getattr(value, "_fields", ()), [self._describe(each, names) for each in value]
        if isinstance(value, np.ndarray):
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, CodeType):
            constants = self._describe(value.co_consts, names)
            return value.co_code, value.co_names, value.co_varnames, constants
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, dict):
            return self._describe(tuple(value.items()), names)
        if isinstance(value, ModuleType):
            return value.__name__, self._members(value, names)
        if isinstance(getattr(value, "py_func", None), FunctionType):  # ours, or numba's own
            return self._describe((value.py_func, getattr(value, "targetoptions", None)), names)
        if isinstance(value, FunctionType) and not is_from_library(value):
            return self._function(value)
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        if callable(value) and hasattr(value, "__qualname__"):
            inner = self._describe(getattr(value, "__wrapped__", None), names)
            return getattr(value, "__module__", None), value.__qualname__, inner
        return type(value).__name__, repr(value)

    def _members(self, module: ModuleType, names: list[str]) -> Any:
        key = (module, *names)
        if is_from_library(module) or key in self._seen:
            return None
        self._seen[key] = len(self._seen)
        return self._describe({n: vars(module)[n] for n in names if n in vars(module)}, names)

    def _function(self, function: FunctionType) -> Any:
        if function in self._seen:
            return self._seen[function]
        self._seen[function] = len(self._seen)
        if package_of(function) != "ophost":
            self._packages.add(package_of(function))
        names, space = sorted(_names(function.__code__)), function.__globals__
        read = {name: space[name] for name in names if name in space}
        defaults = function.__defaults__, function.__kwdefaults__
        return self._describe((function.__code__, defaults, tuple(_closure(function)), read), names)


def _closure(function: FunctionType) -> Iterator[tuple[int, Any]]:
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield index, cell.cell_contents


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
    files = sorted(file for folder in folders for file in _sources_in(folder))
    digest = hashlib.sha256()
    for file in files or [getattr(module, "__file__", None) or ""]:
        with contextlib.suppress(OSError), open(file, "rb", buffering=0) as source:
            digest.update(source.read())
    return digest.hexdigest()


def _sources_in(top: str) -> Iterator[str]:
    for folder, children, names in os.walk(top):
        children[:] = [name for name in children if name != "__pycache__"]  # full of kernels
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
