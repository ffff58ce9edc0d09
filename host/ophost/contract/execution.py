"""An operator's execution type: whether a call runs inline or on the engine."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ophost.contract.custom_op import CustomOp
from ophost.errors import ContractError

if TYPE_CHECKING:
    from ophost.contract.prop import CustomOpProp

EXEC_TYPES = ("sync", "async", "cross_device_copy", "subgraph")


def takes_callback(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None:
        return False
    return "on_complete" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def is_async(method: Any) -> bool:
    return takes_callback(method) or any(
        map(inspect.iscoroutinefunction, (method, inspect.unwrap(method)))
    )


def has_async_methods(cls: type) -> bool:
    return any(is_async(getattr(cls, name, None)) for name in ("forward", "backward"))


def blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, made to return only when its work is done."""
    if not is_async(method):
        return method
    # On demand, to keep `import ophost` quick.
    from ophost.runtime.blocking import await_callback, call_to_end

    return functools.partial(await_callback if takes_callback(method) else call_to_end, method)


class BlockingOp:
    """Stands in for an `ArrayOp` with an asynchronous method, so that its plan can run it."""

    def __init__(self, op: Any) -> None:
        self._op, self.forward, self.backward = op, blocking(op.forward), blocking(op.backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


def exec_type_of(prop: "CustomOpProp") -> str:
    declared = prop.exec_type
    if declared is None:
        classes = (type(prop), *_operator_classes(prop))
        return "async" if any(map(has_async_methods, classes)) else "sync"
    if declared not in EXEC_TYPES:
        raise ContractError(f"exec_type should be one of {', '.join(EXEC_TYPES)}, not {declared!r}")
    return declared


def _operator_classes(prop: "CustomOpProp") -> list[type]:
    """The `CustomOp` classes that `create_operator` names. Calling it could have side effects."""
    function: Any = inspect.unwrap(prop.create_operator)
    if not hasattr(function, "__code__"):
        return []
    scopes = function.__globals__, vars(type(prop))
    named = [scope.get(name) for name in function.__code__.co_names for scope in scopes]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            named.append(cell.cell_contents)
    return [each for each in named if isinstance(each, type) and issubclass(each, CustomOp)]
