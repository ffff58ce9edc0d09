"""Find a compiled C library, and open it with the prototypes that its source states."""

import ctypes
import importlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ophost.errors import PluginError
from ophost.runtime.cprototype import parse_parameters

_EXPORT = re.compile(r"^OPH_EXPORT\s+([^(]*?)(\w+)\s*\(([^)]*)\)", re.MULTILINE)


class Library(NamedTuple):
    ffi: Any
    from_buffer: Any  # `ffi.from_buffer` without its Python wrapper, which doubles its cost
    symbols: Any
    parameters: dict[str, list[str]]  # for each exported function, its parameters as C text


def library_path(source: Path, variant: str) -> Path:
    """Where the build puts `source`'s library, unless `OPHOST_C_DIR` holds another build of it."""
    name = f"_{source.stem}_{variant}.abi3.so"
    override = os.environ.get("OPHOST_C_DIR")
    return Path(override, name) if override else source.with_name(name)


class _Functions:
    """A library's functions as attributes, each given its C type when it is first used."""

    def __init__(self, ffi: Any, library: ctypes.CDLL, types: dict[str, str]) -> None:
        self._ffi, self._library, self._types = ffi, library, types

    def __getattr__(self, name: str) -> Any:
        address = ctypes.cast(self._library[name], ctypes.c_void_p).value
        return vars(self).setdefault(name, self._ffi.cast(self._types[name], address))


def open_library(source: Path, variant: str) -> Library:
    # The FFI of cffi's compiled modules reads a type in C. `cffi.FFI` would import pycparser.
    backend: Any = importlib.import_module("_cffi_backend")

    parameters, types = {}, {"oph_connect": "int (*)(void *)"}
    for result, name, listed in _EXPORT.findall(source.read_text(encoding="utf-8")):
        parameters[name] = [parameter.text for parameter in parse_parameters(listed)]
        # cffi ignores `const`, and cannot read it in every place where C allows it.
        types[name] = re.sub(r"\bconst\b", "", f"{result}(*)({', '.join(parameters[name])})")
    try:
        library = ctypes.CDLL(str(library_path(source, variant).absolute()))
    except OSError as error:
        raise PluginError(f"cannot load the library built from {source}: {error}") from error
    ffi = backend.FFI()
    return Library(ffi, backend.from_buffer, _Functions(ffi, library, types), parameters)
