"""Run a function of NumPy arrays on JAX arrays, whether they are traced or not."""

import atexit
import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ophost import Array, GradientError
from ophost_jax.arrays import is_traced, jax_dtype, narrowed, varying_like, wrong_device

_Tree = TypeVar("_Tree")

_DLPACK_CPU = 1
_C = ctypes.CDLL(None)


def cross(
    name: str, function: Callable[..., _Tree], layout: Callable[[], _Tree], *args: Any
) -> _Tree:
    """`function(*args)` for the operator `name`. The arguments and the result are pytrees.

    `layout` gives the result's shapes and dtypes. Only a trace asks for them.
    """
    arrays = jax.tree.leaves(args)
    if any(map(is_traced, arrays)):
        return _staged(name, function, layout(), args)
    device = next((array.device for array in arrays if _is_pinned(array)), None)

    def returned(result: Array) -> Any:
        narrow = narrowed(result, jax_dtype(result.dtype), f"{name}: a result")
        return jax.device_put(narrow, device)

    # Called here, so errors keep their types, and shapes may depend on the values.
    results: _Tree = jax.tree.map(returned, function(*jax.tree.map(_as_numpy, args)))
    return results


def _as_numpy(array: Any) -> Array:
    return np.asarray(array, jax.typeof(array).dtype)  # under grad, it may be a Python float


def _is_pinned(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.committed and len(array.devices()) == 1


def _staged(name: str, function: Callable[..., _Tree], layout: _Tree, args: Any) -> _Tree:
    _finish_at_exit(os.getpid())
    callback = functools.partial(_on_buffers, name, function, _float_environment())
    # Not `pure_callback`: that has XLA's threads copy large inputs while it holds one of them,
    # and so hangs when no other is free.
    staged = jax.custom_jvp(buffer_callback(callback, layout, vmap_method="sequential"))

    @staged.defjvp
    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise GradientError(f"{name}: an ophost operator has no second derivative in JAX")

    results: _Tree = staged(*args)
    return varying_like(results, args)


@functools.cache
def _finish_at_exit(process: int) -> None:
    """JAX does not wait for queued calls, and one that starts as Python ends aborts the process."""

    @atexit.register
    def finish() -> None:
        if os.getpid() == process:  # a forked child has none of XLA's threads
            for device in jax.local_devices(backend="cpu"):
                # A device works in order, so this sum is ready after all that came before it.
                (jax.device_put(0, device) + 1).block_until_ready()


def _on_buffers(
    name: str,
    function: Callable[..., Any],
    environment: bytes,
    context: Any,
    outputs: Any,
    *inputs: Any,
) -> None:
    """What XLA calls, on any of its threads. Computing with JAX in here could hang."""
    buffers = jax.tree.leaves(outputs)
    if buffers[0].__dlpack_device__()[0] != _DLPACK_CPU:
        raise wrong_device(f"{name}: the computation", "a GPU")
    with _floats_as_in(environment), _notes_in_message():
        # Copies, as XLA frees its buffers on return, and an operator may hold on to an input.
        results = function(*jax.tree.map(lambda buffer: np.asarray(buffer).copy(), inputs))
        for buffer, result in zip(buffers, jax.tree.leaves(results), strict=True):
            target = np.asarray(buffer)
            target[...] = narrowed(result, target.dtype, f"{name}: a result")


def _float_environment() -> bytes:
    """This thread's floating-point modes."""
    environment = ctypes.create_string_buffer(256)  # more than any platform's fenv_t
    _C.fegetenv(environment)
    return environment.raw


@contextlib.contextmanager
def _floats_as_in(environment: bytes) -> Iterator[None]:
    """XLA flushes subnormals to zero, as would for ever a worker thread that starts under it."""
    outer = _float_environment()
    _C.fesetenv(environment)
    try:
        yield
    finally:
        _C.fesetenv(outer)


@contextlib.contextmanager
def _notes_in_message() -> Iterator[None]:
    """XLA passes on an exception's text, but not the notes that name the operator."""
    try:
        yield
    except Exception as error:
        if notes := getattr(error, "__notes__", None):
            text = "\n".join([f"{type(error).__name__}: {error}", *notes])
            raise RuntimeError(text).with_traceback(error.__traceback__) from None
        raise
