"""Hand a kernel to numba, with a disk cache that notices a change to anything it was made from."""

import contextlib
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding
from numba.core.caching import FunctionCache

from ophost.runtime.fingerprint import Fingerprint
from ophost.runtime.threads import runner_address
from ophost.version import VERSION

# Compiled code calls the pool by name, since an address would not outlive the process.
RUNNER_SYMBOL = "ophost_run_job"
binding.add_symbol(RUNNER_SYMBOL, runner_address())


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's cache watches only the function's own file, and lets disk errors escape."""

    def __init__(self, home: FunctionType, dispatcher: Any) -> None:
        super().__init__(home)
        self._dispatcher = dispatcher

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba would add a pickle of the closure, which the stamp covers.
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Stamped now, not when built: the kernel's helpers may be defined below it.
        made_from = Fingerprint(self._dispatcher, VERSION, numba.config.BOUNDSCHECK)
        self._cache_file._source_stamp = made_from.digest, made_from.sources()
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged or unreadable entry only means compiling again
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


def tagged(function: Any, *made_from: Any) -> FunctionType:
    """A copy of the function, named after its contents and after `made_from`.

    numba names both cache files and machine-code symbols after the function. Two kernels from one
    factory would otherwise overwrite each other's files, or be linked to each other's code.
    """
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    copy.__qualname__ = f"{function.__qualname__}_{Fingerprint(function, made_from).digest[:20]}"
    return copy


def compile_uncached(function: FunctionType, **options: Any) -> Any:
    return numba.njit(nogil=True, error_model="numpy", **options)(function)


def cache_beside(home: FunctionType, dispatcher: Any) -> None:
    """Keep the dispatcher's code on disk, under the file and the name of `home`."""
    # numba raises when no cache directory is writable, or the function has no file.
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(home, dispatcher)


def compile_lazily(function: Any, options: dict[str, Any]) -> Any:
    if function.__closure__ or "<locals>" in function.__code__.co_qualname:
        function = tagged(function, options)
    dispatcher = compile_uncached(function, **options)
    cache_beside(function, dispatcher)
    return dispatcher
