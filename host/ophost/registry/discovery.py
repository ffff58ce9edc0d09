"""Find the installed plugins without importing them, and load one."""

import functools
import importlib
import pkgutil
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ophost.errors import PluginError
from ophost.registry import ledger
from ophost.registry.declarations import Declaration, Operator, Provider
from ophost.version import PLUGIN_API

if TYPE_CHECKING:
    from ophost.registry.hooks import PluginManager


@dataclass(frozen=True)
class Plugin:
    """An entry point, or an object that was given to `Host` directly."""

    provider: Provider
    module: str
    attribute: str | None = None
    instance: object = field(default=None, compare=False)


@dataclass(frozen=True)
class Failure:
    """A plugin that could not be loaded, and why."""

    plugin: str
    distribution: str | None
    error: BaseException

    def __str__(self) -> str:
        source = f" of {self.distribution!r}" if self.distribution else ""
        cause = f"{type(self.error).__name__}: {self.error}"
        return f"The plugin {self.plugin!r}{source} failed to load ({cause})."


def is_named(provider: Provider, names: Collection[str]) -> bool:
    """Whether one of `names` is the provider's, however either spells case, `-`, `_` and `.`."""
    own = {_normalised(name) for name in (provider.name, provider.distribution) if name}
    return any(_normalised(name) in own for name in names)


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_plugins() -> list[Plugin]:
    """In an order that does not depend on `sys.path` or on which was installed first."""
    from importlib.metadata import entry_points

    found = set()
    name_of = functools.cache(lambda dist: dist.name)  # which parses all of its metadata
    for point in entry_points(group="ophost"):
        module, _, attribute = point.value.partition("[")[0].partition(":")
        provider = Provider(point.name, name_of(point.dist) if point.dist else None)
        found.add(Plugin(provider, module.strip(), attribute.strip() or None))
    return sorted(found, key=lambda plugin: (str(plugin.provider), plugin.provider.name))


def without_repeats(plugins: list[Plugin]) -> list[Plugin]:
    """One plugin for each module, which may have been named twice, or also given itself."""
    first: dict[object, Plugin] = {}
    for plugin in plugins:
        is_object = plugin.instance is not None and not isinstance(plugin.instance, ModuleType)
        key = id(plugin.instance) if is_object else plugin if plugin.attribute else plugin.module
        first.setdefault(key, plugin)
    return list(first.values())


def plugin_of(instance: Any) -> Plugin:
    name = getattr(instance, "__name__", None) or f"{type(instance).__name__}-{id(instance):x}"
    return Plugin(Provider(name), name, instance=instance)


def import_plugin(plugin: Plugin) -> object:
    """The object with the plugin's hooks; None for an entry point that names one operator."""
    if plugin.instance is not None or plugin.attribute is not None:
        return plugin.instance
    with ledger.loading(plugin.module):
        return importlib.import_module(plugin.module)


def is_half_imported(module: object) -> bool:
    """True when the plugin's own import is what made the host load its plugins."""
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def declarations_of(
    plugin: Plugin, hooks: object, manager: "PluginManager", installed: Collection[Plugin]
) -> list[Declaration]:
    if hooks is None:
        return [Operator(plugin.provider.name, f"{plugin.module}:{plugin.attribute}")]
    _check_api(hooks)
    with ledger.loading(plugin.module):
        declared = manager.declarations_of(hooks, f"{plugin.provider}:{plugin.provider.name}")
    modules = {other.module for other in installed if other.attribute is None}
    named = {each.name for each in declared if isinstance(each, Operator)}
    registered = ledger.registered_by(plugin.module, modules)
    return [*declared, *(each for each in registered if each.name not in named)]


def _check_api(module: object) -> None:
    built_for = getattr(module, "OPHOST_API", PLUGIN_API)
    if built_for != PLUGIN_API:
        raise PluginError(
            f"it was built for version {built_for} of the plugin API, but this host has version "
            f"{PLUGIN_API}. Install matching releases of the two."
        )


def import_target(target: Any) -> Any:
    """The object that a "module:name" string stands for. Anything else is returned as it is."""
    if not isinstance(target, str):
        return target
    module = target.partition(":")[0]
    with ledger.loading(module):
        found = pkgutil.resolve_name(target)
    _check_api(sys.modules.get(module))
    return found


def class_in(target: Any, name: str) -> Any:
    """An operator's imported target; or, if that is a module, what it registered as `name`."""
    is_module = isinstance(target, ModuleType)
    return ledger.class_registered(target.__name__, name) if is_module else target


def origin_of(target: type | str) -> str:
    """Where a class is defined, as "module:name". Reloading its module does not change this."""
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def import_submodules(package: str) -> None:
    """Import every module of a package, so that each can `register` its operators."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__, f"{package}."):
        if not module.name.rpartition(".")[2].startswith("_"):
            importlib.import_module(module.name)
