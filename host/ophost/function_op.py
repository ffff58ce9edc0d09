"""What `@composite` and `@elementwise` share: an operator's class from a function's signature."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from ophost import nd, sym
from ophost.contract.array_op import ArrayOp
from ophost.errors import ContractError
from ophost.namespace import described
from ophost.registry.host import register


class Declared(NamedTuple):
    arguments: tuple[str, ...]
    annotations: dict[str, Any]  # of each parameter, `Any` if nothing tells its type
    defaults: dict[str, Any]


def read_signature(function: Callable[..., Any]) -> Declared:
    """Those of its parameters that are keyword-only or have a default are not inputs."""
    hints = typing.get_type_hints(function, include_extras=True)
    arguments, annotations, defaults = [], {}, {}
    for name, parameter in inspect.signature(function).parameters.items():
        has_default = parameter.default is not parameter.empty
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments.append(f"*{name}")
        elif parameter.kind is parameter.KEYWORD_ONLY or has_default:
            guess = type(parameter.default) if has_default else Any
            annotations[name] = hints.get(name, guess if guess in (float, int, bool, str) else Any)
            if has_default:
                defaults[name] = parameter.default
        elif parameter.kind is not parameter.VAR_KEYWORD:
            arguments.append(name)
    return Declared(tuple(arguments), annotations, defaults)


def register_function(
    function: Callable[..., Any],
    name: str | None,
    base: type[ArrayOp],
    declared: Declared,
    **members: Any,
) -> Any:
    """Register a subclass of `base`. Returns a function that calls it, on arrays or on symbols."""
    op_type = name or function.__name__
    taken = {*dir(ArrayOp), *dir(base), *members, "out", "name", "op_type"}
    for parameter in declared.annotations:
        if parameter in taken or parameter.startswith("_"):
            raise ContractError(f"{op_type}: a parameter cannot be named {parameter!r}. Rename it.")
    members |= declared.defaults | {
        "arguments": declared.arguments,
        "__annotations__": declared.annotations,
        "__doc__": function.__doc__,
        "__module__": function.__module__,
    }
    prop = register(op_type)(type(op_type, (base,), members))

    def call(*args: Any, **keywords: Any) -> Any:
        is_symbolic = any(isinstance(each, sym.Symbol) for each in (*args, *keywords.values()))
        return (sym if is_symbolic else nd).Custom(*args, op_type=op_type, **keywords)

    return described(call, op_type, prop, "name")
