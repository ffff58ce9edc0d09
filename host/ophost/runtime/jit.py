"""Hand a kernel to numba, with a disk cache that notices a change to anything it was made from."""

import contextlib
import os
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from ophost.runtime.fingerprint import Fingerprint
from ophost.runtime.threads import runner_address
from ophost.version import VERSION

# Compiled code calls the pool by name, since an address would not outlive the process.
RUNNER_SYMBOL = "ophost_run_job"
binding.add_symbol(RUNNER_SYMBOL, runner_address())
# Of the symbols that numba's code may call on, these alone are defined by the compiler's modules.
_HASH_KEY = b"_numba_hashsecret_"


# A child of a process that is compiling would find this lock held for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class _LabelledFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Two processes that save different signatures at once may give them the same file."""

    def save(self, key: Any, data: Any) -> None:
        super().save(key, ((key, self._source_stamp), data))

    def load(self, key: Any) -> Any:
        label, data = super().load(key) or (None, None)
        return data if label == (key, self._source_stamp) else None


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """numba's cache watches only the function's own file, and lets disk errors escape."""

    def __init__(self, home: FunctionType, dispatcher: Any) -> None:
        super().__init__(home)
        self._cache_file.__class__ = _LabelledFiles
        self._dispatcher = dispatcher
        self.behind: _Cache | None = None  # where to look next

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba would add a pickle of the closure, which the stamp covers.
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Stamped now, not when built: the kernel's helpers may be defined below it.
        made_from = Fingerprint(self._dispatcher, VERSION, numba.config.BOUNDSCHECK)
        self._cache_file._source_stamp = made_from.digest, made_from.sources()
        try:
            found = self._load(signature, context)
        except Exception:  # a damaged or unreadable entry only means compiling again
            with contextlib.suppress(OSError):
                self.flush()
            found = None
        return found or (self.behind and self.behind.load_overload(signature, context))

    def _load(self, signature: Any, context: Any) -> Any:
        """As numba's `load_overload`, which first imports the whole compiler and SciPy's BLAS."""
        saved = self._cache_file.load(self._index_key(signature, context.codegen()))
        if saved is None:
            return None
        rtsys.initialize(context)
        _, _, (machine_code, _) = saved[0]
        if _HASH_KEY in machine_code:
            context.refresh()
        return self._impl.rebuild(context, saved)

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


class _NeverWritten:
    def ensure_cache_path(self) -> None:
        """numba would pass over a folder that it cannot write to."""


class _WarmedPlaces(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = tuple(
        type(locator.__name__, (_NeverWritten, locator), {})
        for locator in (caching.UserProvidedCacheLocator, caching.InTreeCacheLocator)
    )


class _WarmedCache(_Cache):
    """What was compiled before an installation became read-only."""

    _impl_class = _WarmedPlaces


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
    return numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)


def cache_beside(home: FunctionType, dispatcher: Any) -> None:
    """Keep the dispatcher's code on disk, under the file and the name of `home`."""
    # numba raises when the function has no file, and then when no folder is writable.
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = warmed = _WarmedCache(home, dispatcher)
        dispatcher._cache = writable = _Cache(home, dispatcher)
        if writable.cache_path != warmed.cache_path:
            writable.behind = warmed


def writable_cache_path(dispatcher: Any) -> str | None:
    return dispatcher.stats.cache_path if type(dispatcher._cache) is _Cache else None


def compile_lazily(function: Any, options: dict[str, Any]) -> Any:
    if function.__closure__ or "<locals>" in function.__code__.co_qualname:
        function = tagged(function, options)
    dispatcher = compile_uncached(function, **options)
    cache_beside(function, dispatcher)
    return dispatcher
