"""Operators as functions of arrays."""

from collections.abc import Callable
from typing import Any

from ophost.contract.prop import CustomOpProp
from ophost.dispatch.invoke import invoke
from ophost.namespace import described
from ophost.registry.host import current_host
from ophost.runtime.context import as_context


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


def function_for(op_name: str, cls: type[CustomOpProp]) -> Callable[..., Any]:
    """A function that calls the operator of this name, on whichever host is current by then."""

    def function(*args: Any, out: Any = None, name: str | None = None, **params: Any) -> Any:
        host = current_host()
        return invoke(host._by_name.get(op_name) or host._resolve_name(op_name), args, params, out)

    def create(*args: Any, ctx: Any = None, **params: Any) -> Any:
        out = params.get("out")
        if isinstance(ctx, str):  # as a saved graph spells it, which names no context of ours
            ctx = None
        if out is not None and (field := getattr(cls, "shape_parameter", None)):
            params = {field: out.shape, "dtype": out.dtype, **params}
        with as_context(ctx or getattr(out, "context", None)):
            return function(*args, **params)

    has_inputs = getattr(cls, "arguments", True)
    return described(function if has_inputs else create, op_name, cls, "out", "name")  # type: ignore[no-any-return]
