"""numba kernels that cost nothing, not even numba's import, until they are first called."""

import functools
import operator
import sys
from collections.abc import Callable, Set
from typing import TYPE_CHECKING, Any, overload

from ophost.errors import ContractError

# LLVM's other flags assume that NaN and infinity never occur, which removes guards against them.
_SAFE_FASTMATH = frozenset({"contract", "reassoc", "arcp", "nsz"})


class NumbaKernel:
    """A function that numba compiles on first use. Other kernels can call it."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.py_func = function
        self.targetoptions = options  # as numba's dispatchers name them

    @functools.cached_property
    def dispatcher(self) -> Any:
        """numba's own object, for `inspect_asm` and the like."""
        from ophost.runtime.jit import compile_lazily

        return compile_lazily(self.py_func, self.targetoptions)

    @functools.cached_property
    def _callee(self) -> Any:
        """What other kernels call: a second dispatcher, which is far quicker to compile."""
        from ophost.runtime.callee import compile_callee
        from ophost.runtime.jit import tagged

        # A copy, or numba would refuse a kernel that calls itself.
        return compile_callee(tagged(self.py_func, self.targetoptions), **self.targetoptions)

    @property
    def _numba_type_(self) -> Any:
        return self._callee._numba_type_

    if TYPE_CHECKING:

        def __call__(self, *arguments: Any) -> Any: ...

    else:
        # Python looks this up and calls the result, so no frame of ours comes between.
        __call__ = property(operator.attrgetter("dispatcher"))

    def __reduce__(self) -> Any:
        # numba's cache pickles a kernel that is passed as an argument, with its closure.
        name = self.py_func.__qualname__
        if getattr(sys.modules.get(self.py_func.__module__), name, None) is self:
            return name
        return NumbaKernel, (self.py_func, self.targetoptions)


@overload
def kernel(function: Callable[..., Any], /) -> NumbaKernel: ...
@overload
def kernel(
    *, inline: bool = False, fastmath: Set[str] = frozenset()
) -> Callable[[Callable[..., Any]], NumbaKernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    inline: bool = False,
    fastmath: Set[str] = frozenset(),
) -> Any:
    """Compile a function with numba when it is first called, and cache the code on disk.

    The kernel releases the GIL, and divides by zero as NumPy does. Indices are not checked.
    `inline` is for a helper in an inner loop. `fastmath` may hold "contract" (fused multiply-add),
    "reassoc" (lets sums vectorise), "arcp" and "nsz".
    """
    if not isinstance(fastmath, Set) or not fastmath <= _SAFE_FASTMATH:
        raise ContractError(f"fastmath should be a subset of {sorted(_SAFE_FASTMATH)}")
    options = {"forceinline": inline, "fastmath": set(fastmath) or False}
    if function is None:
        return functools.partial(NumbaKernel, options=options)
    return NumbaKernel(function, options)


class _ParallelFor:
    """`parallel_for(body, count, args, work=...)` calls `body(i, *args)` for each `i < count`.

    Use it inside a kernel; `body` is a kernel too. The calls run on the host's threads, in any
    order, so no two may write the same element. `work` is a rough count of the element operations
    of all calls together: a small job stays on the calling thread. The first exception of any
    call is raised once all threads have stopped.
    """

    @property
    def _numba_type_(self) -> Any:
        from ophost.runtime.parallel import PARALLEL_FOR_TYPE

        return PARALLEL_FOR_TYPE

    def __call__(self, body: Any, count: int, args: tuple[Any, ...], work: int = 0) -> None:
        # Reached only from plain Python, as when NUMBA_DISABLE_JIT is set for debugging.
        for index in range(count):
            body(index, *args)

    def __repr__(self) -> str:
        return "parallel_for"  # part of the cache's stamp, so without an address


parallel_for = _ParallelFor()
