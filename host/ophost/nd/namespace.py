"""Namespaces whose attributes are a host's operators."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ophost.nd.functions import function_for
from ophost.registry.host import Host, current, current_host

CONTRIB = "_contrib_"


def _function(name: str) -> Callable[..., Any]:
    host = current_host()
    function = host._functions.get(name)
    if function is None:
        host._load()
        cache = host._functions
        function = cache[name] = function_for(name, host._resolve_name(name).cls)
    return function


def _names(prefix: str) -> list[str]:
    names = current_host().operators()
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


class _OperatorAttribute:
    """Reaches an operator without the failed look-up that precedes `__getattr__`, which is slow."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        return current_host()._functions.get(self._name) or _function(self._name)


class OperatorModule(ModuleType):
    """A module that also has the current host's operators."""


def offer_operators(module: ModuleType, prefix: str = "") -> None:
    # A class for each module, since it collects that module's attributes.
    own_class = module.__class__ = type("OperatorModule", (OperatorModule,), {})

    def find(name: str) -> Callable[..., Any]:
        if name.startswith("__"):  # tools probe for these, which should load no plugin
            raise AttributeError(name)
        function = _function(prefix + name)
        setattr(own_class, name, _OperatorAttribute(prefix + name))
        return function

    vars(module).update(__getattr__=find, __dir__=lambda: {*vars(module), *_names(prefix)})


class BoundNamespace:
    """`host.nd`: a module's functions, each run with that host current."""

    def __init__(self, host: Host, module: ModuleType) -> None:
        self._host, self._module = host, module
        self._bound: dict[str, tuple[Any, Any]] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        member = _run_on(self._host, getattr, self._module, name)
        source, bound = self._bound.get(name, (None, None))
        if source is not member:
            bound = self._bind(member)
            self._bound[name] = (member, bound)
        return bound

    def _bind(self, member: Any) -> Any:
        if isinstance(member, OperatorModule):
            return BoundNamespace(self._host, member)
        if not callable(member) or isinstance(member, type):
            return member
        return functools.update_wrapper(functools.partial(_run_on, self._host, member), member)

    def __dir__(self) -> list[str]:
        with self._host:
            return dir(self._module)


def _run_on(host: Host, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    token = current.set(host)
    try:
        return function(*args, **keywords)
    finally:
        current.reset(token)


def attach_to_hosts(nd: ModuleType) -> None:
    """Give every Host its `nd`, which the registry's layer cannot import."""
    attribute = functools.cached_property(lambda host: BoundNamespace(host, nd))
    attribute.__set_name__(Host, "nd")
    Host.nd = attribute
