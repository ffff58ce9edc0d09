"""Calls a CustomOp whose methods cannot simply take their arguments by position."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal, NamedTuple

from ophost.contract import execution
from ophost.contract.resources import Resources
from ophost.errors import ContractError
from ophost.runtime.context import Context

_SIGNATURES = {
    "forward": ("is_train", "req", "in_data", "out_data", "aux"),
    "backward": ("req", "out_grad", "in_data", "out_data", "in_grad", "aux"),
}


class _Style(NamedTuple):
    way: Literal["position", "name"] | None  # None if it fits neither
    takes_call: bool = False
    is_async: bool = False


def needs_adapter(op: Any) -> bool:
    styles = {_style(getattr(op, method, None), method) for method in _SIGNATURES}
    return styles != {_Style("position")} or not hasattr(op, "__dict__")


class Adapter:
    __slots__ = ("__dict__", "_ctx", "_is_train", "_op")

    def __init__(self, op: Any, ctx: Context) -> None:
        self.__dict__ = getattr(op, "__dict__", {})  # so that what it keeps is guarded
        self._op, self._ctx, self._is_train = op, ctx, False

    def forward(self, is_train: bool, *arrays: Any) -> Any:
        self._is_train = is_train
        return self._call("forward", is_train, *arrays)

    def backward(self, *arrays: Any) -> Any:
        return self._call("backward", *arrays)

    def _call(self, method: str, *arguments: Any) -> Any:
        names, function = _SIGNATURES[method], getattr(self._op, method, None)
        way, takes_call, is_async = _style(function, method)
        if way is None or function is None:
            found = f"takes {inspect.signature(function)}" if callable(function) else "has none"
            raise ContractError(
                f"{method} should be `{method}(self, {', '.join(names)})`, "
                f"but {type(self._op).__name__} {found}"
            )
        options = {"call": Resources(self._ctx, self._is_train)} if takes_call else {}
        run = execution.blocking(function) if is_async else function
        if way == "name":
            return run(**dict(zip(names, arguments, strict=True)), **options)
        return run(*arguments, **options)


def _style(function: Any, method: str) -> _Style:
    if isinstance(function, MethodType):  # reading a signature costs more than a small call
        return _style_of_method(function.__func__, method)
    return _read_style(function, method) if callable(function) else _Style(None)


@functools.lru_cache(maxsize=1024)
def _style_of_method(function: Callable[..., Any], method: str) -> _Style:
    return _read_style(MethodType(function, object()), method)


def _read_style(function: Callable[..., Any], method: str) -> _Style:
    """By position if that fits. MXNet passes keywords, so the names may be in any order."""
    names, signature = _SIGNATURES[method], inspect.signature(function)
    takes_call = "call" in signature.parameters
    options = {"call": ""} if takes_call else {}
    options |= {"on_complete": ""} if execution.takes_callback(function) else {}

    def accepts(*positional: str, **keywords: str) -> bool:
        try:
            return bool(signature.bind(*positional, **keywords, **options))
        except TypeError:
            return False

    own = tuple(signature.parameters)[: len(names)]
    if accepts(**dict.fromkeys(names, "")) and (own != names or not accepts(*names)):
        return _Style("name", takes_call, execution.is_async(function))
    return _Style("position" if accepts(*names) else None, takes_call, execution.is_async(function))
