"""A list of a package's operators, so that a host imports only the modules that it uses."""

import importlib
import json
import os
import sys
import zlib
from pathlib import Path

from ophost.registry import ledger
from ophost.registry.declarations import Operator

_MANIFEST = "_manifest"
_HEAD = """\
# Generated from the package's modules. While it is stale they are all imported, which is slower.
# fmt: off
# ruff: noqa
"""


class Manifest:
    """The operators that the modules of a package `register`, at any depth.

    In the package's `__init__.py`, write `ophost_operators = Manifest(__name__).operators`, and
    save `text()` as `path` before a release. The file only saves time: if it is missing, or a
    module has changed since, every module is imported to see what it registers.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._folder = sys.modules[package].__path__[0]
        self.path = Path(self._folder, f"{_MANIFEST}.py")
        ledger.declared_by_hook.add(package)

    def operators(self) -> list[Operator]:
        """The declarations, each with the name of its module as the target."""
        if self.path.is_file():
            saved = importlib.import_module(f"{self._package}.{_MANIFEST}")
            if self._checksum() == saved.CHECKSUM:
                return [
                    Operator(name, self._package + module, aliases=aliases, priority=priority)
                    for name, module, aliases, priority in saved.OPERATORS
                ]
        return self._scan()

    def text(self) -> str:
        """What the file at `path` should hold."""
        rows = [
            [each.name, str(each.target).removeprefix(self._package), each.aliases, each.priority]
            for each in self._scan()
        ]
        lines = "".join(f"    {json.dumps(row, ensure_ascii=False)},\n" for row in rows)
        return f"{_HEAD}CHECKSUM = {self._checksum()}\nOPERATORS = [\n{lines}]\n"

    def _sources(self) -> list[str]:
        """The paths of the modules from the package's folder, without ".py"."""
        found = []
        for folder, children, files in os.walk(self._folder):
            children[:] = [name for name in children if _is_public(name)]
            prefix = folder.removeprefix(self._folder) + os.sep
            modules = (name.removesuffix(".py") for name in files if name.endswith(".py"))
            found += [prefix + name for name in modules if name != _MANIFEST]
        return sorted(found)

    def _checksum(self) -> int:
        checksum = 0
        for source in self._sources():
            with open(f"{self._folder}{source}.py", "rb", buffering=0) as file:
                checksum = zlib.crc32(source.encode() + file.read(), checksum)
        return checksum

    def _scan(self) -> list[Operator]:
        with ledger.loading(self._package):
            for source in self._sources():
                if _is_public(os.path.basename(source)):
                    importlib.import_module(self._package + source.replace(os.sep, "."))
        return [
            Operator(each.name, module, aliases=list(each.aliases), priority=each.priority)
            for module, each in ledger.registered_within(self._package)
        ]


def _is_public(name: str) -> bool:
    return name.isidentifier() and not name.startswith("_")
