"""`ophost new`."""

import enum
import keyword
import os
import re
import shlex
import sys
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from ophost import build, nd, sym
from ophost.cli.output import say
from ophost.errors import InputError
from ophost.registry.discovery import is_named
from ophost.registry.host import current_host
from ophost.version import PLUGIN_API, VERSION

_TEMPLATES = Path(__file__).with_name("templates")
# Packages that a plugin would replace or hide, in any environment where it is built or tested.
_TAKEN = sys.stdlib_module_names | {
    *("ophost", "ophost_ops", "ophost_torch", "ophost_jax", "mxnet", "torch", "jax"),
    *("numpy", "numba", "llvmlite", "scipy", "cffi", "pluggy", "typer", "click", "rich"),
    *("pip", "setuptools", "wheel", "build", "packaging", "pytest", "test", "tests"),
}


class Kind(enum.StrEnum):
    NUMPY = "numpy"
    NUMBA = "numba"
    C = "c"


def new(
    folder: Annotated[Path, typer.Argument(help="Where to write. Its name is the distribution's.")],
    kind: Annotated[Kind, typer.Option(help="What the operator is written in.")] = Kind.NUMPY,
    operator: Annotated[
        str | None, typer.Option(help="The operator's name. By default, the package's.")
    ] = None,
) -> None:
    """Write a new plugin, with an operator, tests and packaging."""
    distribution = Path(os.path.abspath(folder)).name
    package = _package_name(distribution)
    operator = package.removeprefix("ophost_") if operator is None else operator
    _check_operator_name(operator, distribution)
    files = _files(kind, distribution, package, operator)
    for name in files:
        path = folder / name
        blocked = [p for p in path.parents if os.path.lexists(p) and not p.is_dir()]
        if blocked or os.path.lexists(path):
            raise InputError(f"{[*blocked, path][0]} exists already, so nothing was written")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "x", encoding="utf-8") as file:
            file.write(text)
    say(f"Wrote {distribution}, with the operator {operator} in src/{package}/{operator}.py. Next:")
    say(f"  cd {shlex.quote(os.path.abspath(folder))}\n  pip install -e '.[test]'\n  pytest")


def _package_name(distribution: str) -> str:
    package = re.sub(r"[-_.]+", "_", distribution).lower()
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9._-]*[A-Za-z0-9])?", distribution):
        raise InputError(
            f"{distribution!r} is no valid package name. Use ASCII letters, digits, '-' and '_', "
            "starting with a letter and ending with a letter or a digit."
        )
    if keyword.iskeyword(package) or package in _TAKEN:
        raise InputError(
            f"{distribution!r} is no valid package name, as Python or a library has taken it. "
            f"Try 'my-{distribution}'."
        )
    return package


def _check_operator_name(name: str, distribution: str) -> None:
    remedy = "Choose another with --operator."
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        raise InputError(f"{name!r} is no valid name for an operator. {remedy}")
    host = current_host()
    host._load()
    rivals = [by for _, by in host._distinct_claims(name) if not is_named(by, [distribution])]
    if rivals or name in vars(nd) or name in vars(sym):
        owner = rivals[0] if rivals else "ophost"
        raise InputError(f"'{owner}' already provides {name!r}. {remedy}")


def _files(kind: Kind, distribution: str, package: str, operator: str) -> dict[str, str]:
    """The text of each file, by its path in the new folder."""
    major, minor = map(int, VERSION.split(".")[:2])
    words = {
        "distribution": distribution,
        "package": package,
        "operator": operator,
        "api": PLUGIN_API,
        "host_range": f">={major}.{minor},<{f'{major + 1}' if major else f'0.{minor + 1}'}",
    }
    templates = {
        "pyproject.toml": ["pyproject.toml"],
        "README.md": ["README.md"],
        ".gitignore": ["gitignore"],
        f"src/{package}/__init__.py": ["init.py"],
        f"src/{package}/{operator}.py": [f"{kind}_operator.py", "samples.py"],
        f"tests/test_{operator}.py": ["test.py"],
    }
    copies = {}
    if kind is Kind.C:
        templates["README.md"].append("c_README.md")
        templates[f"src/{package}/{operator}.c"] = ["c_kernel.c"]
        templates |= {"setup.py": ["c_setup.py"], "MANIFEST.in": ["c_MANIFEST.in"]}
        # pip builds in an environment without ophost, so the plugin carries what its build needs.
        copies["ophost_build/build.py"] = Path(build.__file__)
        copies["ophost_build/include/ophost.h"] = build.INCLUDE_DIR / "ophost.h"
    return {
        name: "".join(Template(_read(_TEMPLATES / f"{p}.tmpl")).substitute(words) for p in parts)
        for name, parts in templates.items()
    } | {name: _read(source) for name, source in copies.items()}


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")
