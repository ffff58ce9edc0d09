"""Find a compiled C library, and open it with the prototypes that its source states."""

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


def open_library(source: Path, variant: str) -> Library:
    import cffi

    parameters, declarations = {}, ["int oph_connect(void *);"]
    for result, name, listed in _EXPORT.findall(source.read_text(encoding="utf-8")):
        parameters[name] = [parameter.text for parameter in parse_parameters(listed)]
        declarations.append(f"{result}{name}({', '.join(parameters[name])});")
    ffi: Any = cffi.FFI()
    ffi.cdef("".join(declarations))
    try:
        symbols = ffi.dlopen(str(library_path(source, variant)))
    except OSError as error:
        raise PluginError(f"cannot load the library built from {source}: {error}") from error
    return Library(ffi, ffi._backend.from_buffer, symbols, parameters)
