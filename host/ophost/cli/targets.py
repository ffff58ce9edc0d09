"""Find the operators that a word on the command line stands for."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ophost.compat import alias_mxnet
from ophost.errors import InputError, PluginError, UnknownOperatorError
from ophost.registry.declarations import SCRIPT, Provider
from ophost.registry.discovery import is_named
from ophost.registry.host import current_host
from ophost.testing.selection import operators_from, operators_of


def all_operators() -> list[str]:
    return operators_from(lambda provider: True)


def operators_in(target: str) -> list[str]:
    """The operators of a `.py` file or a distribution, or the one that has this name."""
    host = current_host()
    if target.endswith(".py"):
        return _operators_in_file(Path(target))
    providers = [Provider(each.plugin, each.distribution) for each in host.failures]
    providers += [plugin.provider for plugin in host._installed]
    if any(is_named(provider, [target]) for provider in providers):
        names = operators_of(target)
        return names if target in names or target not in host.operators() else [*names, target]
    try:
        host._resolve_op_type(target)
    except UnknownOperatorError as error:
        error.add_note("Nor is that an installed plugin, or a .py file.")
        raise
    return [target]


def _operators_in_file(path: Path) -> list[str]:
    from ophost.registry.hooks import PluginManager

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    host = current_host()
    host._load()  # first, so that the file is not taken for part of an installed plugin
    try:
        module = _run_file(path.resolve())
        for declaration in PluginManager().declarations_of(module, module.__name__):
            host.register(declaration)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", at line {f.lineno}" for f in frames if f.filename == str(path.resolve())]
        raise PluginError(
            f"{path} failed to load{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error
    names = operators_from(lambda provider: provider is SCRIPT)
    if not names:
        raise InputError(f'{path} registers no operator. Decorate one with @register("name").')
    return names


def _run_file(path: Path) -> ModuleType:
    """Run it as a module of its package, if it has one, under a name that hides no other."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    alias_mxnet(gpu="cpu")  # it may have been written for MXNet
    name = ".".join([*path.parent.relative_to(root).parts, f"_file_{path.stem.replace('.', '_')}"])
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python module")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
