"""C kernels: the variant for this CPU, called with NumPy arrays that are checked first."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ophost.errors import AllocationError, ContractError, OphostError, ParameterError, PluginError
from ophost.runtime.ccall import CheckedCall, forced_variant
from ophost.runtime.cloader import Library, open_library
from ophost.runtime.threads import instruction_sets, runner_address

_ABI_VERSION = 1  # OPH_ABI_VERSION in ophost.h
_NO_MEMORY = 1


def current_instruction_set() -> str:
    """The variant that C kernels use now: the CPU's best, unless another was asked for."""
    variant = forced_variant.get() or instruction_sets()[-1]
    if variant not in instruction_sets():
        raise ParameterError(
            f"this CPU cannot run the instruction set {variant!r}; "
            f"it runs {', '.join(instruction_sets())}"
        )
    return variant


@contextlib.contextmanager
def instruction_set(variant: str) -> Iterator[None]:
    """Make C kernels use one of `instruction_sets()` inside the block."""
    token = forced_variant.set(variant)
    try:
        current_instruction_set()
        yield
    finally:
        forced_variant.reset(token)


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
        function = _Exported(name, self._open)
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


class _Exported(CheckedCall):
    def __init__(self, name: str, open_variant: Callable[[str], Library]) -> None:
        super().__init__(name)
        self._open_variant = open_variant

    def _open(self) -> Library:
        library = self._open_variant(current_instruction_set())
        if self._name not in library.parameters:
            raise ContractError(f"the C source marks no function {self._name!r} with OPH_EXPORT")
        return library

    def _failure(self, status: int) -> OphostError:
        if status == _NO_MEMORY:
            return AllocationError(f"{self._name} ran out of memory")
        return super()._failure(status)
