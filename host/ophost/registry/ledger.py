"""Remembers what each module registered as it was imported.

Python imports a module once, but any number of hosts may load it as a plugin, before or after the
program has imported it itself.
"""

import contextlib
import sys
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from itertools import takewhile
from types import FrameType

from ophost.errors import PluginError
from ophost.registry.declarations import Operator

_loading: ContextVar[str | None] = ContextVar("loading", default=None)
# (module, operator's name) -> the declaration, the module's spec, and the plugin that imported it
_ledger: dict[tuple[str, str], tuple[Operator, object, str | None]] = {}
#: The packages with a `Manifest`. Importing one of their modules, by any route, changes no host.
declared_by_hook: set[str] = set()


@contextlib.contextmanager
def loading(module: str) -> Iterator[None]:
    """Mark the code in the block as run by a host, on behalf of the plugin in `module`."""
    token = _loading.set(module)
    try:
        yield
    finally:
        _loading.reset(token)


def note(declaration: Operator) -> bool:
    """Record a call of `register`. True if it came from the program, and not from a host."""
    module = next(_running_modules(), "__main__")
    plugin = _loading.get()
    if module != "__main__" or plugin:
        _ledger[module, declaration.name] = (declaration, _spec_of(module), plugin)
    return plugin is None and not any(_is_within(module, each) for each in tuple(declared_by_hook))


def _is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def registered_within(package: str) -> list[tuple[str, Operator]]:
    """What the package's modules have registered, each after its module, in a fixed order."""
    return [
        (module, declaration)
        for (module, _), (declaration, spec, _) in sorted(_ledger.copy().items())
        if _is_within(module, package) and spec is _spec_of(module)
    ]


def class_registered(module: str, name: str) -> type | str:
    """The class that an imported module has registered under this name."""
    if (module, name) not in _ledger:
        raise PluginError(f"the module {module!r} registers no operator {name!r}")
    return _ledger[module, name][0].target


def _running_modules() -> Iterator[str]:
    """The modules whose top-level code this thread is running, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            yield frame.f_globals.get("__name__", "__main__")
        frame = frame.f_back


def is_importing_package_of(module: str) -> bool:
    """Whether this thread is in the midst of importing any part of a module's package."""
    return any(_kinship(running, module) for running in _running_modules() if running != "__main__")


def registered_by(plugin: str, plugins: Collection[str]) -> list[Operator]:
    """What belongs to the plugin in module `plugin`, of all the installed `plugins`.

    A module belongs to the plugins nearest to it in its own package. If the package has none, it
    belongs to the plugin that imported it.
    """
    owned: dict[tuple[str, str | None], bool] = {}
    found, top = [], plugin.partition(".")[0]
    for (module, _), (declaration, spec, loader) in list(_ledger.items()):
        if loader != plugin and not module.startswith(top):
            continue  # first, or the work would grow as the cube of the number of plugins
        if spec is not _spec_of(module):
            continue  # left by an import that failed, or that has since been done again
        if (module, loader) not in owned:
            package = module.partition(".")[0]
            kin = (other for other in plugins if other.startswith(package))
            nearest = max(_kinship(module, other) for other in (plugin, *kin))
            is_owner = _kinship(module, plugin) == nearest if nearest else loader == plugin
            owned[module, loader] = is_owner
        if owned[module, loader]:
            found.append(declaration)
    return found


def _spec_of(module: str) -> object:
    return getattr(sys.modules.get(module), "__spec__", None)


def _kinship(module: str, other: str) -> int:
    """How many leading parts of their dotted names two modules share."""
    pairs = zip(module.split("."), other.split("."), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
