"""Modules whose attributes are the current host's operators, as `nd` and `sym` are."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ophost.contract.array_op import ArrayOp
from ophost.contract.params import REQUIRED, type_text
from ophost.contract.prop import CustomOpProp
from ophost.errors import UnsupportedError
from ophost.registry.host import Host, current, current_host

# From an operator's name and class, to the function that stands for it.
Maker = Callable[[str, type[CustomOpProp]], Callable[..., Any]]
# `nd.contrib.X` is the operator `_contrib_X`, and so on.
PREFIXES = {"contrib": "_contrib_", "linalg": "_linalg_", "random": "_random_"}
_LACKING = {
    "image": "the image operators. Prepare images with Pillow or OpenCV",
}


def _function(make: Maker, name: str) -> Callable[..., Any]:
    host = current_host()
    host._load()
    cache = host._functions
    return cache.setdefault((make, name), make(name, host._resolve_name(name).cls))


class _OperatorAttribute:
    """Reaches an operator without the failed look-up that precedes `__getattr__`, which is slow."""

    def __init__(self, make: Maker, name: str) -> None:
        self._key = (make, name)

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        return current_host()._functions.get(self._key) or _function(*self._key)


class OperatorModule(ModuleType):
    """A module that also has the current host's operators."""


def offer_operators(module: ModuleType, make: Maker, prefix: str = "") -> None:
    # A class for each module, since it collects that module's attributes.
    own_class = module.__class__ = type("OperatorModule", (OperatorModule,), {})

    def find(name: str) -> Any:
        if name.startswith("__"):  # tools probe for these, which should load no plugin
            raise AttributeError(name)
        if name == "sparse" and hasattr(module, "__path__"):  # imported on demand
            return importlib.import_module(f"{module.__name__}.sparse")
        if name in _LACKING and not prefix:
            raise UnsupportedError(f"ophost does not offer {_LACKING[name]}.")
        function = _function(make, prefix + name)
        setattr(own_class, name, _OperatorAttribute(make, prefix + name))
        return function

    def names() -> set[str]:
        found = (name for name in current_host().operators() if name.startswith(prefix))
        return {*vars(module), *(name.removeprefix(prefix) for name in found)}

    vars(module).update(__getattr__=find, __dir__=names)


def publish(module_name: str, old_name: str, make: Maker) -> None:
    """Give a package the operators and its sub-namespaces."""
    module = sys.modules[module_name]
    offer_operators(module, make)
    for name, prefix in (PREFIXES | {"op": "", "_internal": ""}).items():
        child = ModuleType(f"{module_name}.{name}", f"The operators {prefix}*.")
        offer_operators(child, make, prefix)
        sys.modules[child.__name__] = vars(module)[name] = child
    # MXNet's classes are also `mx.ndarray.ndarray.NDArray` and `mx.symbol.symbol.Symbol`.
    vars(module)[old_name] = module


def offer_on_hosts(name: str) -> None:
    """Give every Host its own view of the module `ophost.<name>`, imported on first use."""
    attribute = functools.cached_property(
        lambda host: BoundNamespace(host, importlib.import_module(f"ophost.{name}"))
    )
    attribute.__set_name__(Host, name)
    setattr(Host, name, attribute)


class BoundNamespace:
    """`host.nd` or `host.sym`: the module's functions, each run with that host current."""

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


def short_name(op_name: str) -> str:
    """An operator's name within its sub-namespace."""
    prefix = next((prefix for prefix in PREFIXES.values() if op_name.startswith(prefix)), "")
    return op_name.removeprefix(prefix)


def described(function: Any, op_name: str, cls: type[CustomOpProp], *extras: str) -> Any:
    """The function, with the operator's name, signature and documentation."""
    function.__name__ = function.__qualname__ = short_name(op_name)
    function.__doc__ = _documentation(cls)
    vars(function).update(__signature__=_signature(cls, extras), prop=cls)
    return function


def _signature(cls: type[CustomOpProp], extras: tuple[str, ...]) -> inspect.Signature:
    Parameter = inspect.Parameter
    names = (*cls.arguments, *cls.auxiliary_states) if issubclass(cls, ArrayOp) else ("*inputs",)
    if any(name.startswith("*") for name in names):
        only = names[0][1:] if len(names) == 1 else "inputs"
        inputs = [Parameter(only, Parameter.VAR_POSITIONAL)]
    else:
        inputs = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names]
    keywords = {name: p.replace(kind=p.KEYWORD_ONLY) for name, p in cls._parameters().items()}
    keywords |= {n: Parameter(n, Parameter.KEYWORD_ONLY, default=None) for n in extras}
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
