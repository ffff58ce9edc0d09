"""The hooks that a plugin may implement. Each is called once, when the plugin is loaded."""

from collections.abc import Iterable
from typing import Any

import pluggy

from ophost.registry.declarations import Declaration, Kernel, Operator, Pass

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


_KINDS = {"ophost_operators": Operator, "ophost_kernels": Kernel, "ophost_passes": Pass}


class PluginManager(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__("ophost")
        self.add_hookspecs(Hooks)

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # A function named like a hook is one, so that forgetting the decorator loses nothing.
        options = super().parse_hookimpl_opts(plugin, name)
        if options is None and name.startswith("ophost_") and callable(getattr(plugin, name)):
            return {}
        return options

    def declarations_of(self, plugin: object, name: str) -> list[Declaration]:
        """Register a plugin and call its hooks alone, so that a fault is known to be its own."""
        others = self.get_plugins()
        found: list[Declaration] = []
        try:
            self.register(plugin, name)
            self.check_pending()
            for hook, kind in _KINDS.items():
                for answer in self.subset_hook_caller(hook, others)():
                    found += [_expect(kind, declaration, hook) for declaration in answer]
        except BaseException:
            if plugin not in others and self.is_registered(plugin):
                self.unregister(plugin)
            raise
        return found


def _expect(kind: type, declaration: Any, hook: str) -> Any:
    if not isinstance(declaration, kind):
        raise TypeError(f"{hook} should give ophost.{kind.__name__} objects, not {declaration!r}")
    return declaration
