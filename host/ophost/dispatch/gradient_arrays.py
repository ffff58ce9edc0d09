"""What the tape and the executor both do with gradients, which travel read-only."""

from collections.abc import Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray, copy_of
from ophost.array.sparse import wrap, zeros_of
from ophost.array.spec import Spec
from ophost.array.storage import Storage
from ophost.contract.array_plan import HELD_ONCE
from ophost.errors import ParameterError, ShapeError
from ophost.runtime.locks import fork_safe_lock

# NumPy adds without the GIL, so threads that share a weight would lose each other's gradients.
_adding = fork_safe_lock()


def with_zeros(grads: Sequence[NDArray | None], specs: Sequence[Spec]) -> list[NDArray]:
    return [
        zeros_of(spec)._read_only() if grad is None else grad
        for grad, spec in zip(grads, specs, strict=False)
    ]


def added(first: NDArray, second: NDArray) -> NDArray:
    is_queued = first._storage.is_busy or second._storage.is_busy
    if is_queued and type(first) is type(second) is NDArray:
        from ophost.dispatch.queued import queued_sum  # on demand, as it loads the engine

        return queued_sum(first, second, added)
    # Into new memory, as either may also be another array's gradient.
    if type(first) is not NDArray and first.stype == second.stype != "default":
        result: NDArray = wrap(first._value.plus(second._value).trusted(), first.context)
        result._storage.sparse.is_spare = True
    else:
        spec = second._spec.stored_as("default") if type(first) is not NDArray else first._spec
        result = NDArray(spec.empty(), spec, Storage())
        with np.errstate(all="ignore"):
            np.add(first._data, second._data, out=result._data)
        result._storage.is_spare = True
    return result._read_only()


def add_into(grads: list[Any], index: int, term: NDArray) -> None:
    """Add to one of the gradients, in its own memory if nothing else can reach that."""
    is_dense = type(term) is NDArray and not term._storage.is_busy
    if not (is_dense and grads[index]._storage.is_spare and _is_unshared(grads, index)):
        grads[index] = added(grads[index], term)
        return
    total = grads[index]._data.view()
    total.setflags(write=True)
    with np.errstate(all="ignore"):
        np.add(total, term._data, out=total)


def _is_unshared(grads: list[Any], index: int) -> bool:
    """A backward may hand a spare gradient on to two inputs, or keep it. Reference counts tell."""
    if getrefcount(grads[index]) != HELD_ONCE:
        return False
    grad = grads[index]
    return (
        type(grad) is NDArray
        and type(grad._data) is np.ndarray
        and not (grad._storage.is_busy or grad._storage.exposed)
        and getrefcount(grad._storage) == HELD_ONCE
        and getrefcount(grad._data) == getrefcount(grad._data.base) == HELD_ONCE
    )


def head_gradient(spec: Spec, given: Any) -> NDArray:
    """The gradient with which a backward pass starts at an array of this spec: ones by default."""
    if given is None:
        ones = spec.empty()
        ones.fill(1)
        return NDArray(ones, spec.stored_as("default"), Storage())._read_only()
    if isinstance(given, NDArray) and given._spec is spec:
        return given._read_only()
    data = given._data if isinstance(given, NDArray) else np.asarray(given)
    if data.shape != spec.shape:
        raise ShapeError(f"the head gradient should be {spec.shape}, but is {data.shape}")
    return copy_of(data, spec.ctx, spec.dtype)._read_only()


def checked_request(request: Any) -> str:
    if request not in ("write", "add", "null"):
        raise ParameterError(f"grad_req should be write, add or null, but is {request!r}")
    return str(request)


def store_gradients(
    results: list[tuple[NDArray, str, NDArray | None]], heads: Sequence[Any]
) -> None:
    """Write or add each gradient, of which None stands for zeros, to the user's array for it."""
    for _, _, gradient in results if len(results) > 1 else ():
        if gradient is not None and gradient._storage.is_busy:
            gradient._storage.wait()  # so that none is stored if one has failed
    # A head gradient may be one of the arrays about to be written, and have passed unchanged.
    for head in heads if len(results) > 1 else ():
        if isinstance(head, NDArray) and any(head._storage is each[0]._storage for each in results):
            results = [(a, request, g if g is None else g._copy()) for a, request, g in results]
    for array, request, gradient in results:
        if array._spec.stype != "default":
            _store_in_sparse(array, request, gradient)
        elif gradient is not None and gradient._spec.stype != "default":
            _store_from_sparse(array, request, gradient)
        elif request == "write" and gradient is not None and gradient._storage.is_spare:
            _take_over(array, gradient)
        elif request == "write":
            array._assign(0 if gradient is None else gradient._data)
        elif gradient is not None:
            data = array._for_writing()
            with _adding, np.errstate(all="ignore"):
                np.add(data, gradient._data, out=data, casting="unsafe")


def _store_in_sparse(array: Any, request: str, gradient: Any) -> None:
    with _adding:
        if request == "add" and gradient is not None:
            if gradient.dtype != array.dtype:
                gradient = gradient.astype(array.dtype)
            gradient = added(array, gradient)
        if gradient is None:
            if request == "write":
                array._assign(0)
        elif gradient._spec is array._spec and gradient._storage.sparse.is_spare:
            gradient._storage.sparse.is_spare = False  # it may be another array's gradient too
            array._replace(gradient._value)
        else:
            array._assign(gradient)


def _store_from_sparse(array: NDArray, request: str, gradient: Any) -> None:
    value, data = gradient._value, array._for_writing()
    with _adding, np.errstate(all="ignore"):
        if request == "write":
            data.fill(0)
        data[value.positions()] += value.data.astype(data.dtype, copy=False)


def _take_over(array: NDArray, gradient: NDArray) -> None:
    """Give `array` the gradient's memory, which saves a copy, unless its own is seen elsewhere."""
    storage = array._storage
    if (
        storage.viewed
        or storage.exposed
        or storage.is_busy
        or gradient._storage.viewed
        or array._spec is not gradient._spec
    ):
        array._assign(gradient)
        return
    array._for_writing()
    array._data = gradient._data.view()
    array._data.setflags(write=True)
