"""The hooks that a plugin may implement. Each is called once, when the plugin is loaded."""

from collections.abc import Iterable
from typing import Any

import pluggy

from ophost.registry.declarations import (
    Declaration,
    Device,
    Iterator,
    Kernel,
    KVStore,
    Operator,
    Pass,
    Quantizer,
)
from ophost.runtime.locks import fork_safe_lock

hookspec = pluggy.HookspecMarker("ophost")
hookimpl = pluggy.HookimplMarker("ophost")


class Hooks:
    @hookspec
    def ophost_operators(self) -> Iterable[Operator] | None:
        """New operators."""

    @hookspec
    def ophost_kernels(self) -> Iterable[Kernel] | None:
        """Other implementations of operators, which may be another plugin's."""

    @hookspec
    def ophost_passes(self) -> Iterable[Pass] | None:
        """Rewrites of graphs."""

    @hookspec
    def ophost_quantizers(self) -> Iterable[Quantizer] | None:
        """Quantized forms for operators, which may be another plugin's."""

    @hookspec
    def ophost_iterators(self) -> Iterable[Iterator] | None:
        """Data iterators."""

    @hookspec
    def ophost_kvstores(self) -> Iterable[KVStore] | None:
        """Kinds of KVStore."""

    @hookspec
    def ophost_devices(self) -> Iterable[Device] | None:
        """Types of device."""


_KINDS = {
    "ophost_operators": Operator,
    "ophost_kernels": Kernel,
    "ophost_passes": Pass,
    "ophost_quantizers": Quantizer,
    "ophost_iterators": Iterator,
    "ophost_kvstores": KVStore,
    "ophost_devices": Device,
}


class PluginManager(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__("ophost")
        self.add_hookspecs(Hooks)
        self._registering = fork_safe_lock()

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # A function named like a hook is one, so that forgetting the decorator loses nothing.
        options = super().parse_hookimpl_opts(plugin, name)
        if options is None and name.startswith("ophost_") and callable(getattr(plugin, name)):
            return {}
        return options

    def declarations_of(self, plugin: object, name: str) -> list[Declaration]:
        """Register a plugin and call its hooks alone, so that a fault is known to be its own."""
        with self._registering:
            if not self.is_registered(plugin):
                self._register_checked(plugin, name)
            calls = [
                (hook, kind, implementation.function)
                for hook, kind in _KINDS.items()
                for implementation in getattr(self.hook, hook).get_hookimpls()
                if implementation.plugin is plugin
            ]
        return [_expect(kind, each, hook) for hook, kind, call in calls for each in call() or ()]

    def _register_checked(self, plugin: object, name: str) -> None:
        try:
            self.register(plugin, name)
            self.check_pending()
        except BaseException:
            if self.is_registered(plugin):
                self.unregister(plugin)
            raise


def _expect(kind: type, declaration: Any, hook: str) -> Any:
    if not isinstance(declaration, kind):
        raise TypeError(f"{hook} should give ophost.{kind.__name__} objects, not {declaration!r}")
    return declaration
