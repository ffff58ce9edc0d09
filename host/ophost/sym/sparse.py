"""Every operator of the current host, as in `sym`: all of them take sparse arrays."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost.namespace import offer_operators as _offer_operators
from ophost.sym.functions import function_for as _function_for

_offer_operators(_sys.modules[__name__], _function_for)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
