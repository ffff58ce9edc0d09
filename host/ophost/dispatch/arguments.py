"""Sort the many ways of writing a call into inputs and parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ophost.array.ndarray import NDArray, borrow
from ophost.contract.array_op import ArrayOp
from ophost.contract.inference import Names, names_of
from ophost.contract.params import as_text
from ophost.contract.prop import CustomOpProp
from ophost.dispatch.keys import exact_key, remember
from ophost.errors import InputError, ParameterError, suggest
from ophost.registry.resolved import ResolvedOperator

_ARRAYS = (NDArray, np.ndarray)


class Arranged(NamedTuple):
    inputs: list[NDArray]
    params: dict[str, Any]
    absent: tuple[str, ...]  # optional inputs left out
    is_plain: bool  # only NumPy arrays were given, so NumPy arrays are returned
    copied: list[tuple[Any, NDArray]]  # each NumPy array that could not be shared, and its copy


def arrange(operator: ResolvedOperator, args: Sequence[Any], keywords: dict[str, Any]) -> Arranged:
    """Inputs come first or by name; parameters follow them in order, or come by name."""
    positional, params = split_positional(operator, args, _ARRAYS)
    named = {}
    for name, value in keywords.items():
        if name in params:
            raise ParameterError(f"the parameter {name} is given twice")
        if not isinstance(value, _ARRAYS):
            params[name] = value
        elif name not in operator.parameters:
            named[name] = value
        else:
            params[name] = array_as_parameter(value, issubclass(operator.cls, ArrayOp))

    absent: tuple[str, ...] = ()
    has_gaps = operator.optional_inputs and any(x is None for x in positional)
    if named or has_gaps:
        by_name = match_names(operator, positional, named, params)
        absent = tuple(name for name, array in by_name.items() if array is None)
        if missing := [name for name in absent if name not in operator.optional_inputs]:
            raise InputError(f"expected {', '.join(by_name)}; missing {', '.join(missing)}")
        positional = list(by_name.values())
    given = [array for array in positional if array is not None]
    inputs, is_plain, copied = [], bool(given), []
    for array in given:
        if isinstance(array, np.ndarray):
            inputs.append(borrow(array))
            if not inputs[-1]._storage.exposed:
                inputs[-1]._data.setflags(write=array.flags.writeable)
                copied.append((array, inputs[-1]))
        else:
            is_plain = False
            inputs.append(array if type(array) is NDArray else _as_base_class(array))
    return Arranged(inputs, params, absent, is_plain, copied)


def _as_base_class(array: NDArray) -> NDArray:
    plain = array._rewrapped()
    plain._entry = array._entry
    return plain


def array_as_parameter(value: Any, is_typed: bool) -> Any:
    if isinstance(value, NDArray):
        value._refuse_to_leave_tape("making a parameter of")
        value = value.asnumpy()
    if not is_typed:
        return as_text(value)
    return value.item() if value.size == 1 else value.tolist()


def split_positional(
    operator: ResolvedOperator, args: Sequence[Any], kinds: tuple[type, ...]
) -> tuple[list[Any], dict[str, Any]]:
    """The leading arguments that are inputs, of one of `kinds` or None, and the rest by name."""
    declared = operator.declared_inputs
    count = 0
    for value in args:
        if not isinstance(value, kinds) and (value is not None or count >= len(declared)):
            break
        count += 1
    if count == len(args):
        return list(args), {}
    names, rest = list(operator.parameters), args[count:]
    if len(rest) > len(names) or (
        count == 0 and (declared or not issubclass(operator.cls, ArrayOp))
    ):
        raise InputError(
            f"argument {count + 1} should be an input ({kinds[0].__name__}), but is a "
            f"{type(rest[0]).__name__}. Convert it, or give a parameter by its name."
        )
    if any(isinstance(value, kinds) for value in rest):
        raise InputError(
            f"argument {count + 1} is a {type(rest[0]).__name__}, but inputs follow it"
        )
    return list(args[:count]), dict(zip(names, rest, strict=False))


def match_names(
    operator: ResolvedOperator,
    positional: list[Any],
    named: dict[str, Any],
    params: dict[str, Any],
) -> dict[str, Any]:
    """Each input that the operator takes with these parameters, in order; None if not given."""
    # Room for every optional input, so that none is taken to be left out.
    count = len(positional) + len(named) + len(operator.optional_inputs)
    names = prop_for(operator, params, count)[1].inputs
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
    return {name: given.get(name) for name in names}


def prop_for(
    operator: ResolvedOperator, params: dict[str, Any], count: int, absent: tuple[str, ...] = ()
) -> tuple[CustomOpProp, Names]:
    """A shared prop, for what can be asked before shapes are known."""
    key = ("prop", operator, count, absent, *exact_key(params, frozenset()))
    found: tuple[CustomOpProp, Names] | None = operator.host._plans.get(key)
    if found is None:
        prop = operator.build_prop(params, count, absent)
        found = prop, names_of(prop)
        remember(operator.host._plans, key, found)
    return found
