"""The one table in which the host names operators: those behind `+`, `x.sum()` and the like."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ophost import autograd
from ophost.array.creation import to_dlpack_for_read
from ophost.array.ndarray import NDArray, borrow
from ophost.dispatch import movement
from ophost.errors import DTypeError, InputError
from ophost.nd.functions import call


class Binary(NamedTuple):
    function: str  # its name in `nd`
    special: str | None  # its special method, without underscores
    ufunc: np.ufunc
    of_arrays: str
    array_first: str  # with a number on the right
    number_first: str


def _row(
    function: str, special: str | None, ufunc: np.ufunc, arrays: str, scalar: str, reflected: str
) -> Binary:
    names = f"broadcast_{arrays}", f"_{scalar}_scalar", f"_{reflected}_scalar"
    return Binary(function, special, ufunc, *names)


BINARY = [
    _row("add", "add", np.add, "add", "plus", "plus"),
    _row("subtract", "sub", np.subtract, "sub", "minus", "rminus"),
    _row("multiply", "mul", np.multiply, "mul", "mul", "mul"),
    _row("divide", "truediv", np.divide, "div", "div", "rdiv"),
    _row("modulo", "mod", np.mod, "mod", "mod", "rmod"),
    _row("power", "pow", np.power, "power", "power", "rpower"),
    _row("maximum", None, np.maximum, "maximum", "maximum", "maximum"),
    _row("minimum", None, np.minimum, "minimum", "minimum", "minimum"),
    _row("equal", "eq", np.equal, "equal", "equal", "equal"),
    _row("not_equal", "ne", np.not_equal, "not_equal", "not_equal", "not_equal"),
    _row("greater", "gt", np.greater, "greater", "greater", "lesser"),
    _row("greater_equal", "ge", np.greater_equal, "greater_equal", "greater_equal", "lesser_equal"),
    _row("lesser", "lt", np.less, "lesser", "lesser", "greater"),
    _row("lesser_equal", "le", np.less_equal, "lesser_equal", "lesser_equal", "greater_equal"),
    _row("logical_and", None, np.logical_and, "logical_and", "logical_and", "logical_and"),
    _row("logical_or", None, np.logical_or, "logical_or", "logical_or", "logical_or"),
    _row("logical_xor", None, np.logical_xor, "logical_xor", "logical_xor", "logical_xor"),
]

# `x.name(...)` is `nd.name(x, ...)`.
METHODS = """
    abs arccos arccosh arcsin arcsinh arctan arctanh argmax argmax_channel argmin argsort
    broadcast_axes broadcast_like broadcast_to cbrt ceil clip cos cosh degrees depth_to_space diag
    exp expand_dims expm1 fix flatten flip floor log log10 log1p log2 log_softmax max mean min
    nanprod nansum norm one_hot ones_like pad pick prod radians rcbrt reciprocal relu repeat
    reshape_like rint round rsqrt shape_array sigmoid sign sin sinh size_array slice slice_axis
    slice_like softmax softmin sort space_to_depth split sqrt square squeeze sum swapaxes take tan
    tanh tile topk transpose trunc zeros_like
""".split()  # noqa: SIM905
UNARY = {"__neg__": "negative", "__abs__": "abs"}

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_ARRAYS = (NDArray, np.ndarray)


def _combine(row: Binary, lhs: Any, rhs: Any, out: NDArray | None = None) -> Any:
    """`lhs` and `rhs`, each an array or a number, under one row. NotImplemented for all else."""
    if type(lhs) is NDArray is type(rhs):
        return call(row.of_arrays, (lhs, rhs), {}, out)
    if isinstance(lhs, _ARRAYS) and isinstance(rhs, _NUMBERS):
        return call(row.array_first, (lhs,), {"scalar": rhs}, out)
    if isinstance(lhs, _NUMBERS) and isinstance(rhs, _ARRAYS):
        return call(row.number_first, (rhs,), {"scalar": lhs}, out)
    if isinstance(lhs, _ARRAYS) and isinstance(rhs, _ARRAYS):
        return call(row.of_arrays, (_like(lhs, rhs), _like(rhs, lhs)), {}, out)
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
        if isinstance(lhs, _NUMBERS) and isinstance(rhs, _NUMBERS):
            return row.ufunc(lhs, rhs).item()
        result = _combine(row, lhs, rhs)
        if result is NotImplemented:
            kinds = f"{type(lhs).__name__} and {type(rhs).__name__}"
            raise InputError(f"{row.function} takes arrays and numbers, not {kinds}")
        return result

    function.__name__ = function.__qualname__ = row.function
    function.__doc__ = f"`{row.of_arrays}`, where either side may also be a number."
    return function


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> Any:
    """Join a list of arrays along an axis."""
    if len(arrays) == 1 and not always_copy:
        return arrays[0]
    return call("Concat", tuple(arrays), {"dim": axis})


def moveaxis(tensor: NDArray, source: Any, destination: Any) -> Any:
    """Move axes to new places, as `np.moveaxis` does."""
    # NumPy works out the order, on an array whose extents are its axes' numbers.
    numbered = np.broadcast_to(False, range(tensor.ndim))
    return call("transpose", (tensor,), {"axes": np.moveaxis(numbered, source, destination).shape})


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


def _array_function(self: NDArray, function: Any, types: Any, args: Any, options: Any) -> Any:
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
        __getitem__=movement.getitem,
        __setitem__=movement.setitem,
        __array_ufunc__=_array_ufunc,
        __array_function__=_array_function,
        reshape=movement.reshape,
        astype=movement.astype,
        copy=movement.copy,
        copyto=movement.copyto,
        as_in_context=movement.as_in_context,
        attach_grad=autograd.attach_grad,
        grad=property(autograd.attached_grad),
        backward=autograd.backward_from,
        to_dlpack_for_read=to_dlpack_for_read,
        to_dlpack_for_write=to_dlpack_for_read,
    )
    for name, member in members.items():
        setattr(NDArray, name, member)
