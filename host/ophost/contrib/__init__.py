"""Other spellings of `nd.contrib` and `sym.contrib`, and MXNet's first autograd interface."""

import sys

import ophost.nd
import ophost.sym
from ophost.contrib import autograd

nd = ndarray = ophost.nd.contrib
sym = symbol = ophost.sym.contrib
sys.modules.update(
    {f"{__name__}.{name}": globals()[name] for name in ("nd", "ndarray", "sym", "symbol")}
)

__all__ = ["autograd", "nd", "ndarray", "sym", "symbol"]
