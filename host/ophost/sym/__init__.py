"""Symbols, and every operator of the current host as a function of them."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost.graph.compose import Group, Variable
from ophost.graph.symbol import Symbol, load, load_json
from ophost.namespace import publish as _publish
from ophost.operator_table import BINARY as _BINARY
from ophost.sampling import offer_samplers as _offer_samplers
from ophost.sym import functions as _functions
from ophost.sym.functions import Custom, arange, eye, full, linspace, ones, zeros

__all__ = [
    "Custom",
    "Group",
    "Symbol",
    "Variable",
    "arange",
    "eye",
    "full",
    "linspace",
    "load",
    "load_json",
    "ones",
    "var",
    "zeros",
]

var = Variable
globals().update({row.function: _functions.binary_function(row) for row in _BINARY})
pow = globals()["power"]
_functions.attach_methods()
_publish(__name__, "symbol", _functions.function_for)
_offer_samplers(_sys.modules[__name__])
vars(globals()["random"])["multinomial"] = _functions.multinomial

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
