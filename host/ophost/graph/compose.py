"""Make symbols: variables, groups, and calls of operators."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray
from ophost.array.spec import STORAGE_TYPES, as_stype
from ophost.contract.array_op import ArrayOp
from ophost.dispatch.arguments import array_as_parameter, match_names, split_positional
from ophost.errors import InputError, ParameterError
from ophost.graph import node as nodes
from ophost.graph.binding import as_shape
from ophost.graph.naming import new_name, scoped_attributes
from ophost.graph.rewriting import outputs_of
from ophost.graph.symbol import Symbol
from ophost.graph.symbol_json import is_attribute
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.dtypes import TYPE_CODES, as_dtype


def Variable(
    name: str,
    attr: dict[str, str] | None = None,
    shape: Sequence[int] | None = None,
    lr_mult: float | None = None,
    wd_mult: float | None = None,
    dtype: Any = None,
    init: Any = None,
    stype: str | None = None,
    **kwargs: Any,
) -> Symbol:
    """An input of a graph. `shape`, `dtype` and `stype` are defaults, and 0 is an unknown extent.

    Further keywords are attributes, and start and end with two underscores.
    """
    if not isinstance(name, str):
        raise ParameterError(f"a variable's name should be text, but is {name!r}")
    for key in kwargs:
        if not (key.startswith("__") and key.endswith("__")):
            raise ParameterError(f"an attribute given by keyword is spelt __{key}__")
    if shape is not None:
        shape = [extent or 0 for extent in as_shape(name, np.atleast_1d(shape).tolist()) or ()]
    given = {
        "__shape__": None if shape is None else tuple(shape),
        "__lr_mult__": lr_mult,
        "__wd_mult__": wd_mult,
        "__dtype__": None if dtype is None else TYPE_CODES[as_dtype(dtype)],
        "__storage_type__": None if stype is None else STORAGE_TYPES.index(as_stype(stype)),
        "__init__": init.dumps() if hasattr(init, "dumps") else init,
    }
    given |= kwargs
    own = {key: str(value) for key, value in given.items() if value is not None}
    return Symbol([(nodes.Variable(name, scoped_attributes(attr) | own, nodes.calling_line()), 0)])


def Group(symbols: Iterable[Symbol]) -> Symbol:
    """One symbol with the outputs of all of these."""
    members = list(symbols)
    if not members or not all(isinstance(member, Symbol) for member in members):
        raise InputError("Group takes a list of one or more symbols")
    return Symbol(head for member in members for head in member._heads)


def apply(
    operator: ResolvedOperator, args: Sequence[Any], keywords: dict[str, Any], hint: str
) -> Symbol:
    """A node for one call. An input that is not given becomes the variable `<node>_<input>`."""
    name, origin = new_name(keywords.pop("name", None), hint), nodes.calling_line()
    try:
        attributes = scoped_attributes(keywords.pop("attr", None))
        positional, params = split_positional(operator, args, (Symbol,))
        named, is_typed = {}, issubclass(operator.cls, ArrayOp)
        for key, value in keywords.items():
            if key in params:
                raise ParameterError(f"the parameter {key} is given twice")
            if isinstance(value, Symbol):
                named[key] = value
            elif key not in operator.parameters and is_attribute(key):
                attributes[key] = str(value)
            elif isinstance(value, NDArray | np.ndarray):
                if key not in operator.parameters:
                    raise InputError(f"{key} should be a Symbol. Arrays are given to bind().")
                params[key] = array_as_parameter(value, is_typed)
            elif key != "out" or value is not None:
                params[key] = value
        if is_typed and "num_args" in operator.parameters and params.get("num_args") is None:
            params["num_args"] = len(positional) + len(named)  # MXNet needs it in the JSON

        inputs, absent = [], []
        for key, symbol in match_names(operator, positional, named, params).items():
            if symbol is not None:
                inputs.append(symbol._only_head())
            elif key in operator.optional_inputs:
                absent.append(key)
            else:
                inputs.append((nodes.Variable(f"{name}_{key}", attributes, origin), 0))
        node = nodes.Operation(operator, name, inputs, params, attributes, origin, tuple(absent))
    except Exception as error:
        nodes.explain(error, operator.name, name, origin, "the constructor")
        raise
    return Symbol(outputs_of(node))
