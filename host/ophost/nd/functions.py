"""Operators as Python functions, with the signature and documentation of their props."""

import inspect
from collections.abc import Callable
from typing import Any

from ophost.contract.array_op import ArrayOp
from ophost.contract.params import REQUIRED, type_text
from ophost.contract.prop import CustomOpProp
from ophost.dispatch.invoke import invoke
from ophost.registry.host import current_host


def Custom(
    *args: Any, op_type: str, out: Any = None, name: str | None = None, **params: Any
) -> Any:
    """Call the operator `op_type`, which "distribution:name" picks from one package.

    Inputs, then auxiliary states, are given in order or by name. Other keywords are parameters.
    """
    host = current_host()
    operator = host._by_op_type.get(op_type) or host._resolve_op_type(op_type)
    return invoke(operator, args, params, out)


def call(op_name: str, args: tuple[Any, ...], params: dict[str, Any], out: Any = None) -> Any:
    """Call the current host's `nd.<op_name>`."""
    host = current_host()
    return invoke(host._by_name.get(op_name) or host._resolve_name(op_name), args, params, out)


def function_for(
    op_name: str, cls: type[CustomOpProp], by_op_type: bool = False
) -> Callable[..., Any]:
    """A function that calls the operator of this name, on whichever host is current by then."""

    def function(*args: Any, out: Any = None, name: str | None = None, **params: Any) -> Any:
        if by_op_type:
            return Custom(*args, op_type=op_name, out=out, **params)
        return call(op_name, args, params, out)

    function.__name__ = function.__qualname__ = op_name.removeprefix("_contrib_")
    function.__module__ = "ophost.nd"
    function.__doc__ = _documentation(cls)
    vars(function).update(__signature__=_signature(cls), prop=cls)
    return function


def _signature(cls: type[CustomOpProp]) -> inspect.Signature:
    Parameter = inspect.Parameter
    names = (*cls.arguments, *cls.auxiliary_states) if issubclass(cls, ArrayOp) else ("*inputs",)
    if any(name.startswith("*") for name in names):
        only = names[0][1:] if len(names) == 1 else "inputs"
        inputs = [Parameter(only, Parameter.VAR_POSITIONAL)]
    else:
        inputs = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names]
    keywords = {name: p.replace(kind=p.KEYWORD_ONLY) for name, p in cls._parameters().items()}
    keywords |= {n: Parameter(n, Parameter.KEYWORD_ONLY, default=None) for n in ("out", "name")}
    taken = {parameter.name for parameter in inputs}
    return inspect.Signature([*inputs, *(p for name, p in keywords.items() if name not in taken)])


def _documentation(cls: type[CustomOpProp]) -> str:
    lines = [inspect.cleandoc(cls.__doc__ or "")]
    if issubclass(cls, ArrayOp) and cls.fields():
        lines += ["", "Parameters", "----------"]
        for name, field in cls.fields().items():
            default = "required" if field.default is REQUIRED else f"default {field.default!r}"
            lines += [f"{name} : {type_text(field.kind)}, {default}", f"    {field.param.doc}"]
    return "\n".join(line.rstrip() for line in lines)
