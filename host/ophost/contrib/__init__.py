"""Other spellings of `nd.contrib` and `sym.contrib`, and MXNet's first autograd interface."""

import importlib
import sys
from types import ModuleType

import ophost.nd
import ophost.sym
from ophost.contrib import autograd

nd = ndarray = ophost.nd.contrib
sym = symbol = ophost.sym.contrib
sys.modules.update(
    {f"{__name__}.{name}": globals()[name] for name in ("nd", "ndarray", "sym", "symbol")}
)

__all__ = ["autograd", "nd", "ndarray", "sym", "symbol"]


def __getattr__(name: str) -> ModuleType:
    if name in ("quantization", "quant"):  # on demand, to keep `import ophost` quick
        return importlib.import_module(f"{__name__}.quantization")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
