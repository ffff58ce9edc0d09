"""Sort the many ways of writing a call into inputs and parameters, and make a key of those."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ophost.array.ndarray import NDArray, borrow
from ophost.contract.array_op import ArrayOp
from ophost.contract.params import as_text
from ophost.errors import InputError, ParameterError, suggest
from ophost.registry.resolved import ResolvedOperator

_ARRAYS = (NDArray, np.ndarray)
_MOST_PLANS = 4096


def extend_key(key: list[Any], params: dict[str, Any], runtime: frozenset[str]) -> bool:
    """Add the parameters to a cache key. False if one of them is an array."""
    for name, value in params.items():
        kind = type(value)
        if kind is not int and kind is not str:
            if isinstance(value, _ARRAYS):
                return False
            value = None if name in runtime else _exactly(value)
        key.append(name)
        if name not in runtime:
            key.append(value)
    return True


def _exactly(value: Any) -> Any:
    """A hashable that tells apart values which Python calls equal, such as 1, 1.0 and True."""
    kind = type(value)
    if kind is tuple or kind is list:
        for member in value:
            if type(member) is not int:
                return kind, *map(_exactly, value)
        return kind, *value
    if kind is float:
        return kind, value.hex()
    return kind, as_text(value)


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _MOST_PLANS:
        cache.clear()  # a plan is quick to make again, and this keeps a hit free of bookkeeping
    cache[key] = value


class Arranged(NamedTuple):
    inputs: list[NDArray]
    params: dict[str, Any]
    absent: tuple[str, ...]  # optional inputs left out
    is_plain: bool  # only NumPy arrays were given, so NumPy arrays are returned


def arrange(operator: ResolvedOperator, args: Sequence[Any], keywords: dict[str, Any]) -> Arranged:
    """Inputs come first or by name; parameters follow them in order, or come by name."""
    positional, params = _split_positional(operator, args)
    named = {}
    for name, value in keywords.items():
        if name in params:
            raise ParameterError(f"the parameter {name} is given twice")
        if not isinstance(value, _ARRAYS):
            params[name] = value
        elif name not in operator.parameters:
            named[name] = value
        else:
            params[name] = _array_as_parameter(value, issubclass(operator.cls, ArrayOp))

    absent: tuple[str, ...] = ()
    has_gaps = operator.optional_inputs and any(x is None for x in positional)
    if named or has_gaps:
        given, absent = _match_names(operator, positional, named, params)
    else:
        given = [array for array in positional if array is not None]
    inputs, is_plain = [], bool(given)
    for array in given:
        if isinstance(array, np.ndarray):
            inputs.append(borrow(array))
        else:
            is_plain = False
            inputs.append(array if type(array) is NDArray else _as_base_class(array))
    return Arranged(inputs, params, absent, is_plain)


def _as_base_class(array: NDArray) -> NDArray:
    plain = NDArray(array._data, array._spec, array._storage)
    plain._entry = array._entry
    return plain


def _array_as_parameter(value: Any, is_typed: bool) -> Any:
    if isinstance(value, NDArray):
        value._refuse_to_leave_tape("making a parameter of")
        value = value.asnumpy()
    if not is_typed:
        return as_text(value)
    return value.item() if value.size == 1 else value.tolist()


def _split_positional(
    operator: ResolvedOperator, args: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    declared = operator.declared_inputs
    count = 0
    for value in args:
        if not isinstance(value, _ARRAYS) and (value is not None or count >= len(declared)):
            break
        count += 1
    if count == len(args):
        return list(args), {}
    names, rest = list(operator.parameters), args[count:]
    if len(rest) > len(names) or (
        count == 0 and (declared or not issubclass(operator.cls, ArrayOp))
    ):
        raise InputError(
            f"argument {count + 1} should be an NDArray or a NumPy array, but is a "
            f"{type(rest[0]).__name__}. Make an array with nd.array(), and name any parameter."
        )
    if any(isinstance(value, _ARRAYS) for value in rest):
        raise InputError(
            f"argument {count + 1} is a {type(rest[0]).__name__}, but arrays follow it"
        )
    return list(args[:count]), dict(zip(names, rest, strict=False))


def _match_names(
    operator: ResolvedOperator,
    positional: list[Any],
    named: dict[str, Any],
    params: dict[str, Any],
) -> tuple[list[Any], tuple[str, ...]]:
    names = _input_names(operator, params, len(positional) + len(named))
    if any(array is not None for array in positional[len(names) :]):
        raise InputError(f"expected {len(names)} inputs ({', '.join(names)}), but got more")
    given = {name: x for name, x in zip(names, positional, strict=False) if x is not None}
    for name, array in named.items():
        if name not in names:
            hint = suggest(name, names) or f" With these parameters it takes {', '.join(names)}."
            raise InputError(f"there is no input {name!r}.{hint}")
        if name in given:
            raise InputError(f"the input {name} is given twice")
        given[name] = array
    absent = tuple(name for name in names if name not in given)
    optional = operator.optional_inputs
    if missing := [name for name in absent if name not in optional]:
        raise InputError(f"expected the inputs {', '.join(names)}; missing {', '.join(missing)}")
    return [given[name] for name in names if name in given], absent


def _input_names(operator: ResolvedOperator, params: dict[str, Any], count: int) -> list[str]:
    key: list[Any] = ["inputs", operator, count]
    extend_key(key, params, operator.runtime_fields)
    names: list[str] | None = operator.host._plans.get(tuple(key))
    if names is None:
        # Room for every optional input, so that none is taken to be left out.
        prop = operator.build_prop(params, count + len(operator.optional_inputs))
        names = [*prop.list_arguments(), *prop.list_auxiliary_states()]
        remember(operator.host._plans, tuple(key), names)
    return names
