"""Indexing, reshaping, copying and casting on the tape.

These only move values, so their gradients need no operator, and they work on any host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ophost.array import indexing
from ophost.array.ndarray import NDArray, copy_of
from ophost.array.sparse import BaseSparseNDArray, converted
from ophost.array.spec import Spec
from ophost.array.storage import Storage
from ophost.dispatch.destinations import check_overwritable
from ophost.dispatch.tape import Node
from ophost.errors import GradientError, ShapeError
from ophost.runtime.context import Context, as_context
from ophost.runtime.dtypes import Array, Shape, as_dtype
from ophost.runtime.modes import this_thread

# Gives a source's gradient, in any shape of the right size and any dtype, from the result's.
_Pullback = Callable[[Array], Array]


def _as_gradient(values: Array, spec: Spec) -> NDArray:
    if not spec.ctx.is_cpu:
        return copy_of(values.reshape(spec.shape), spec.ctx, spec.dtype)._read_only()
    data = np.ascontiguousarray(values, spec.dtype).reshape(spec.shape)
    return NDArray(data, spec.stored_as("default"), Storage())._read_only()


def _is_recorded(array: Any) -> bool:
    return isinstance(array, NDArray) and array._entry is not None and this_thread.modes.recording


def _record(name: str, result: NDArray, *sources: tuple[NDArray, _Pullback]) -> NDArray:
    if recorded := [pair for pair in sources if _is_recorded(pair[0])]:
        parents = [source._entry for source, _ in recorded]
        ways = [(source._spec, pullback) for source, pullback in recorded]

        def backward(out_grads: list[NDArray], wanted: Sequence[Any]) -> list[NDArray]:
            return [_as_gradient(pullback(out_grads[0]._data), spec) for spec, pullback in ways]

        Node(name, backward, parents, parents, [result])
    return result


def _unchanged(grad: Array) -> Array:
    return grad


def reshape(array: NDArray, *extents: Any, shape: Any = None, reverse: bool = False) -> NDArray:
    """A view with another shape, given as a tuple or as numbers, with MXNet's special extents."""
    if shape is None:
        shape = extents[0] if len(extents) == 1 else extents
    target = indexing.reshaped(array.shape, [*shape] if np.iterable(shape) else [shape], reverse)
    return _record("reshape", array._view(array._data.reshape(target)), (array, _unchanged))


def copy(array: NDArray) -> NDArray:
    """A copy in new memory."""
    return _record("copy", array._copy(), (array, _unchanged))


def tostype(array: NDArray, stype: str) -> NDArray:
    """A copy in a storage type: "default", "row_sparse" or "csr"."""
    result = converted(array, stype)
    if _is_recorded(array):  # a sparse gradient passes as it is
        Node("tostype", lambda out_grads, _: out_grads, [array._entry], [array._entry], [result])
    return result


def astype(array: NDArray, dtype: Any, copy: bool = True) -> NDArray:
    """The values cast to `dtype`; the array itself if it has that dtype and `copy` is false."""
    dtype = as_dtype(dtype)
    if not copy and dtype == array._spec.dtype:
        return array
    if isinstance(array, BaseSparseNDArray):
        return _record("astype", array._copy(dtype=dtype), (array, _unchanged))
    return _record("astype", copy_of(array._data, array.context, dtype), (array, _unchanged))


def copyto(array: NDArray, other: NDArray | Context) -> NDArray:
    """Copy the values into an array of the same shape, or into a new one on a context."""
    if not isinstance(other, NDArray):
        return _record("copyto", array._copy(as_context(other)), (array, _unchanged))
    if other.shape != array.shape:
        raise ShapeError(f"cannot copy an array of shape {array.shape} to one of {other.shape}")
    setitem(other, ..., array)
    return other


def as_in_context(array: NDArray, context: Context) -> NDArray:
    """The array itself if it is on that context, and otherwise a copy that is."""
    return array if array.context is context else copyto(array, context)


def getitem(array: NDArray, key: Any) -> NDArray:
    result = indexing.read(array, key)
    return _record_selection(array, key, result) if _is_recorded(array) else result


def sparse_rows(array: BaseSparseNDArray, key: Any) -> NDArray:
    """`array[key]`: a copy of the rows, but for `[:]`, which is the array itself."""
    if type(key) is slice and key == slice(None):
        return array
    result = array._rows(key)
    return _record_selection(array, key, result) if _is_recorded(array) else result


def _record_selection(array: NDArray, key: Any, result: NDArray) -> NDArray:
    spec, items = array._spec, _private_key(key)

    def scatter(grad: Array) -> Array:
        total: Array = spec.zeros()
        if indexing.is_basic(items):
            total[items] = grad.reshape(np.shape(total[items]))
        else:
            np.add.at(total, items, grad)  # an index may be repeated
        return total

    return _record("indexing", result, (array, scatter))


def setitem(array: NDArray, key: Any, value: Any) -> None:
    if not _is_recorded(array) and not _is_recorded(value):
        indexing.write(array, key, value)
        return
    check_overwritable(array)
    items = _private_key(key)
    if _is_recorded(value) and not indexing.is_basic(items):
        raise GradientError(
            "a recorded value cannot be assigned through an index array. Use nd.where or nd.take."
        )
    indexing.write(array, key, value)
    shape = value.shape if isinstance(value, NDArray) else ()

    def not_overwritten(grad: Array) -> Array:
        rest = grad.copy()
        rest[items] = 0
        return rest

    _record(
        "assignment", array, (array, not_overwritten), (value, lambda g: _fold(g[items], shape))
    )


def _private_key(key: Any) -> tuple[Any, ...]:
    """The key with its own copy of each index array, which the caller may change."""
    return tuple(i.copy() if isinstance(i, np.ndarray) else i for i in indexing.numpy_key(key))


def _fold(grad: Array, shape: Shape) -> Array:
    """Sum a gradient over the axes along which a value of this shape was broadcast."""
    extents = ((1,) * grad.ndim + shape)[len(shape) :]
    total: Array = grad.sum(axis=tuple(axis for axis, n in enumerate(extents) if n == 1))
    return total
