"""Operators as functions of symbols, and the methods of Symbol that stand for them."""

import operator
from collections.abc import Callable
from typing import Any

from ophost.contract.prop import CustomOpProp
from ophost.errors import InputError
from ophost.graph.compose import apply
from ophost.graph.symbol import Symbol
from ophost.namespace import PREFIXES, described, short_name
from ophost.operator_table import (
    BINARY,
    METHODS,
    MULTINOMIAL,
    NUMBERS,
    SYMBOL_CREATORS,
    SYMBOL_METHODS,
    UNARY,
    Binary,
)
from ophost.registry.host import Host, current_host


def Custom(*args: Any, op_type: str, **keywords: Any) -> Symbol:
    """A node that calls the operator `op_type`. Inputs that are not given become variables."""
    return apply(current_host()._resolve_op_type(op_type), args, keywords, "custom")


def call(host: Host, op_name: str, /, *args: Any, **keywords: Any) -> Symbol:
    # MXNet names a node after the function, which for a sampler is the operator itself.
    is_sampler = op_name.startswith(PREFIXES["random"]) and not op_name.endswith("_like")
    hint = op_name if is_sampler else short_name(op_name)
    return apply(host._resolve_name(op_name), args, keywords, hint.lower())


def _method(op_name: str) -> Callable[..., Symbol]:
    return lambda self, *args, **keywords: call(self._host(), op_name, self, *args, **keywords)


def function_for(op_name: str, cls: type[CustomOpProp]) -> Any:
    def function(*args: Any, **keywords: Any) -> Symbol:
        return call(current_host(), op_name, *args, **keywords)

    return described(function, op_name, cls, "name", "attr")


def _create(kind: str, ctx: Any = None, **params: Any) -> Symbol:
    # The context is the executor's. MXNet's JSON always has the dtype.
    params["dtype"] = "float32" if params["dtype"] is None else params["dtype"]
    return call(current_host(), SYMBOL_CREATORS[kind], **params)


def zeros(shape: Any, dtype: Any = None, **keywords: Any) -> Symbol:
    """An array of zeros. An extent of 0 is inferred from where the array is used."""
    return _create("zeros", shape=shape, dtype=dtype, **keywords)


def ones(shape: Any, dtype: Any = None, **keywords: Any) -> Symbol:
    """The same with ones."""
    return _create("ones", shape=shape, dtype=dtype, **keywords)


def full(shape: Any, val: float, dtype: Any = None, **keywords: Any) -> Symbol:
    """The same with `val`."""
    return _create("full", shape=shape, value=val, dtype=dtype, **keywords)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    dtype: Any = None,
    **keywords: Any,
) -> Symbol:
    """The numbers from `start` (or 0) up to `stop`, each `repeat` times."""
    return _create(
        "arange", start=start, stop=stop, step=step, repeat=repeat, dtype=dtype, **keywords
    )


def linspace(
    start: float, stop: float, num: int, endpoint: bool = True, dtype: Any = None, **keywords: Any
) -> Symbol:
    """`num` evenly spaced numbers."""
    return _create(
        "linspace", start=start, stop=stop, num=num, endpoint=endpoint, dtype=dtype, **keywords
    )


def eye(N: int, M: int = 0, k: int = 0, dtype: Any = None, **keywords: Any) -> Symbol:
    """An N by M (or N by N) matrix with ones on diagonal `k`."""
    return _create("eye", N=N, M=M, k=k, dtype=dtype, **keywords)


def multinomial(
    data: Symbol, shape: Any = (), get_prob: bool = True, dtype: Any = "int32", **keywords: Any
) -> Symbol:
    """As `nd.random.multinomial`, but `get_prob` is true by default, as in MXNet."""
    keywords |= {"shape": shape, "get_prob": get_prob, "dtype": dtype}
    return call(current_host(), MULTINOMIAL, data, **keywords)


def _combine(row: Binary, lhs: Any, rhs: Any) -> Any:
    if isinstance(lhs, Symbol) and isinstance(rhs, Symbol):
        return call(lhs._host(), row.same_shape, lhs, rhs)
    if isinstance(lhs, Symbol) and isinstance(rhs, NUMBERS):
        return call(lhs._host(), row.number_last, lhs, scalar=rhs)
    if isinstance(lhs, NUMBERS) and isinstance(rhs, Symbol):
        return call(rhs._host(), row.number_first, rhs, scalar=lhs)
    if isinstance(lhs, NUMBERS) and isinstance(rhs, NUMBERS):
        return row.ufunc(lhs, rhs).item()
    return NotImplemented


def binary_function(row: Binary) -> Callable[[Any, Any], Any]:
    def function(left: Any, right: Any) -> Any:
        result = _combine(row, left, right)
        if result is NotImplemented:
            kinds = f"{type(left).__name__} and {type(right).__name__}"
            raise InputError(f"{row.function} takes symbols and numbers, not {kinds}")
        return result

    function.__name__ = function.__qualname__ = row.function
    function.__doc__ = "Elementwise, on symbols of one shape. Either side may also be a number."
    return function


def _special_methods(row: Binary) -> dict[str, Any]:
    methods: dict[str, Any] = {f"__{row.special}__": lambda x, other: _combine(row, x, other)}
    if hasattr(operator, f"i{row.special}"):
        methods[f"__r{row.special}__"] = lambda x, other: _combine(row, other, x)
    return methods


def attach_methods() -> None:
    named = {name: name for name in METHODS} | SYMBOL_METHODS | UNARY
    members: dict[str, Any] = {name: _method(op_name) for name, op_name in named.items()}
    members["__neg__"] = lambda x: x * -1  # as in MXNet, so that later nodes get its names too
    for row in BINARY:
        members |= _special_methods(row) if row.special else {}
    for name, member in members.items():
        setattr(Symbol, name, member)
