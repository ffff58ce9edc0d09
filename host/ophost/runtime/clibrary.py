"""C kernels: the variant for this CPU, called with NumPy arrays that are checked first."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from ophost.errors import AllocationError, ContractError, DataError, ParameterError, PluginError
from ophost.runtime.cloader import Library, open_library
from ophost.runtime.threads import instruction_sets, runner_address

_ABI_VERSION = 1  # OPH_ABI_VERSION in ophost.h
_NO_MEMORY = 1
_ELEMENTS = {"float": np.dtype("float32"), "double": np.dtype("float64")} | {
    f"{sign}int{bits}_t": np.dtype(f"{sign}int{bits}")
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}

_forced: ContextVar[str | None] = ContextVar(
    "variant", default=os.environ.get("OPHOST_ISA") or None
)


def current_instruction_set() -> str:
    """The variant that C kernels use now: the CPU's best, unless another was asked for."""
    variant = _forced.get() or instruction_sets()[-1]
    if variant not in instruction_sets():
        raise ParameterError(
            f"this CPU cannot run the instruction set {variant!r}; "
            f"it runs {', '.join(instruction_sets())}"
        )
    return variant


@contextlib.contextmanager
def instruction_set(variant: str) -> Iterator[None]:
    """Make C kernels use one of `instruction_sets()` inside the block."""
    token = _forced.set(variant)
    try:
        current_instruction_set()
        yield
    finally:
        _forced.reset(token)


class CLibrary:
    """The `OPH_EXPORT` functions of a C source that `ophost.build.c_extensions` compiled.

    `CLibrary(Path(__file__).with_name("scale.c")).scale(x, out, x.size)` passes each array as a
    pointer, having checked its dtype, contiguity and (unless `const`) writability against the
    prototype. `None` is the null pointer. A result of type `int` is a status, and raises unless
    it is 0; any other result is returned. Nothing is loaded before the first call.
    """

    def __init__(self, source: str | Path) -> None:
        self._source = Path(source)
        self._libraries: dict[str, Library] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _CFunction(name, self._open)
        setattr(self, name, function.call)
        return function.call

    def _open(self, variant: str) -> Library:
        if variant not in self._libraries:
            library = open_library(self._source, variant)
            version = library.symbols.oph_connect(library.ffi.cast("void *", runner_address()))
            if version != _ABI_VERSION:
                raise PluginError(
                    f"{self._source} was built against version {version} of ophost.h, but this "
                    f"host has version {_ABI_VERSION}. Rebuild its package."
                )
            self._libraries.setdefault(variant, library)
        return self._libraries[variant]


class _CFunction:
    def __init__(self, name: str, open_variant: Callable[[str], Library]) -> None:
        self._name, self._open = name, open_variant
        self._variants: dict[str | None, tuple[Any, ...]] = {}

    def _load(self) -> tuple[Any, ...]:
        library = self._open(current_instruction_set())
        if self._name not in library.parameters:
            raise ContractError(f"the C source marks no function {self._name!r} with OPH_EXPORT")
        ffi, function = library.ffi, getattr(library.symbols, self._name)
        pointers = []
        for position, text in enumerate(library.parameters[self._name]):
            if "*" in text:
                words = re.findall(r"\w+", text.partition("*")[0])
                element = next(word for word in words if word != "const")
                dtype = None if element == "void" else _ELEMENTS[element]
                ctype = ffi.typeof("char[]" if dtype is None else f"{element}[]")
                pointers.append((position, dtype, ctype, "const" not in words))
        returns_status = ffi.typeof(function).result is ffi.typeof("int")
        loaded = (function, pointers, returns_status, library)
        return self._variants.setdefault(_forced.get(), loaded)

    def call(self, *arguments: Any) -> Any:
        function, pointers, returns_status, library = (
            self._variants.get(_forced.get()) or self._load()
        )
        passed, from_buffer = [*arguments], library.from_buffer
        try:
            for position, dtype, ctype, written in pointers:
                array = arguments[position]
                if array is None:
                    passed[position] = library.ffi.NULL
                elif array.dtype is dtype or dtype is None or array.dtype == dtype:
                    passed[position] = from_buffer(ctype, array, written)
                else:
                    raise TypeError(f"its dtype is {array.dtype}")
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            declared = library.parameters[self._name][position]
            raise ContractError(
                f"{self._name} cannot take this array as `{declared}`: {error}"
            ) from None
        result = function(*passed)
        if not returns_status:
            return result
        if result == _NO_MEMORY:
            raise AllocationError(f"{self._name} ran out of memory")
        if result:
            raise DataError(f"{self._name} failed with status {result}")
        return None
