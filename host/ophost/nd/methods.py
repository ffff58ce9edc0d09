"""The methods of NDArray, and the functions of `nd`, that stand for operators."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ophost import autograd
from ophost.array.creation import to_dlpack_for_read
from ophost.array.ndarray import NDArray, borrow
from ophost.array.sparse import BaseSparseNDArray, RowSparseNDArray
from ophost.dispatch import movement
from ophost.errors import DTypeError, InputError, ParameterError
from ophost.nd.functions import call
from ophost.operator_table import BINARY, CONCATENATE, METHODS, NUMBERS, TRANSPOSE, UNARY, Binary

_ARRAYS = (NDArray, np.ndarray)


def _combine(row: Binary, lhs: Any, rhs: Any, out: NDArray | None = None) -> Any:
    """`lhs` and `rhs`, each an array or a number, under one row. NotImplemented for all else."""
    if type(lhs) is NDArray is type(rhs):
        return call(row.broadcast, (lhs, rhs), {}, out)
    if isinstance(lhs, _ARRAYS) and isinstance(rhs, NUMBERS):
        return call(row.number_last, (lhs,), {"scalar": rhs}, out)
    if isinstance(lhs, NUMBERS) and isinstance(rhs, _ARRAYS):
        return call(row.number_first, (rhs,), {"scalar": lhs}, out)
    if isinstance(lhs, _ARRAYS) and isinstance(rhs, _ARRAYS):
        # As in MXNet, the operators that do not broadcast are the ones that stay sparse.
        is_elementwise = isinstance(lhs, BaseSparseNDArray) and lhs.shape == rhs.shape
        name = row.same_shape if is_elementwise and row.special else row.broadcast
        return call(name, (_like(lhs, rhs), _like(rhs, lhs)), {}, out)
    return NotImplemented


def _like(array: Any, other: Any) -> Any:
    """A NumPy operand takes the dtype of the NDArray beside it, as a number does."""
    if isinstance(array, NDArray) or not isinstance(other, NDArray):
        return array
    if not np.can_cast(array.dtype, other.dtype, "same_kind"):
        raise DTypeError(
            f"cannot combine a {array.dtype} NumPy array with a {np.dtype(other.dtype)} NDArray. "
            "Use astype()."
        )
    return movement.as_in_context(borrow(array).astype(other.dtype, copy=False), other.context)


def binary_function(row: Binary) -> Callable[[Any, Any], Any]:
    def function(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, NUMBERS) and isinstance(rhs, NUMBERS):
            return row.ufunc(lhs, rhs).item()
        result = _combine(row, lhs, rhs)
        if result is NotImplemented:
            kinds = f"{type(lhs).__name__} and {type(rhs).__name__}"
            raise InputError(f"{row.function} takes arrays and numbers, not {kinds}")
        return result

    function.__name__ = function.__qualname__ = row.function
    function.__doc__ = f"`{row.broadcast}`, where either side may also be a number."
    return function


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> Any:
    """Join a list of arrays along an axis."""
    if len(arrays) == 1 and not always_copy:
        return arrays[0]
    return call(CONCATENATE, tuple(arrays), {"dim": axis})


def moveaxis(tensor: NDArray, source: Any, destination: Any) -> Any:
    """Move axes to new places, as `np.moveaxis` does."""
    # NumPy works out the order, on an array whose extents are its axes' numbers.
    numbered = np.broadcast_to(False, range(tensor.ndim))
    try:
        axes = np.moveaxis(numbered, source, destination).shape
    except (TypeError, ValueError) as error:
        raise ParameterError(f"moveaxis: {error}") from None
    return call(TRANSPOSE, (tensor,), {"axes": axes})


def _method(op_name: str) -> Callable[..., Any]:
    def method(self: NDArray, *args: Any, out: Any = None, **params: Any) -> Any:
        params.pop("name", None)
        return call(op_name, (self, *args), params, out)

    method.__name__, method.__doc__ = op_name, f"`nd.{op_name}` of this array."
    return method


def _special_methods(row: Binary) -> dict[str, Any]:
    methods: dict[str, Any] = {f"__{row.special}__": lambda x, other: _combine(row, x, other)}
    if hasattr(operator, f"i{row.special}"):
        methods[f"__r{row.special}__"] = lambda x, other: _combine(row, other, x)
        methods[f"__i{row.special}__"] = lambda x, other: _combine(row, x, other, out=x)
    return methods


_BY_UFUNC = {row.ufunc: row for row in BINARY if row.special}


def _as_numpy(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, NDArray) else value


def _array_ufunc(self: NDArray, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
    # NumPy sends `numpy_array * x` here, which must reach the tape. The rest is plain NumPy.
    if ufunc in _BY_UFUNC and method == "__call__" and not options:
        result = _combine(_BY_UFUNC[ufunc], *args)
        if result is not NotImplemented:
            return result
    options = {name: _as_numpy(value) for name, value in options.items()}
    if "out" in options:
        options["out"] = tuple(map(_as_numpy, options["out"]))
    return getattr(ufunc, method)(*map(_as_numpy, args), **options)


_READ_NO_VALUES = (np.shape, np.ndim, np.size, np.zeros_like, np.ones_like, np.empty_like)


def _array_function(self: NDArray, function: Any, types: Any, args: Any, options: Any) -> Any:
    if function in _READ_NO_VALUES and args and args[0] is self:  # so no gradient is lost
        return function(self._data, *args[1:], **options)
    # Without this, `np.mean(x)` would call `x.mean` with NumPy's parameters.
    options = {name: _as_numpy(value) for name, value in options.items()}
    return function._implementation(*map(_as_numpy, args), **options)


def attach_methods() -> None:
    members: dict[str, Any] = {name: _method(name) for name in METHODS}
    members |= {special: _method(name) for special, name in UNARY.items()}
    for row in _BY_UFUNC.values():
        members |= _special_methods(row)
    members.update(
        T=property(lambda x: x if x.ndim < 2 else x.transpose()),
        __pos__=movement.copy,
        __copy__=movement.copy,
        __deepcopy__=lambda x, memo: movement.copy(x),
        __getitem__=movement.getitem,
        __setitem__=movement.setitem,
        __array_ufunc__=_array_ufunc,
        __array_function__=_array_function,
        reshape=movement.reshape,
        astype=movement.astype,
        copy=movement.copy,
        copyto=movement.copyto,
        tostype=movement.tostype,
        as_in_context=movement.as_in_context,
        attach_grad=autograd.attach_grad,
        grad=property(autograd.attached_grad),
        backward=autograd.backward_from,
        to_dlpack_for_read=to_dlpack_for_read,
        to_dlpack_for_write=to_dlpack_for_read,
    )
    for name, member in members.items():
        setattr(NDArray, name, member)
    BaseSparseNDArray.__getitem__ = movement.sparse_rows  # type: ignore[method-assign,assignment]
    RowSparseNDArray.retain = _method("retain")  # type: ignore[attr-defined]
