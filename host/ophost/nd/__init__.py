"""Arrays, and every operator of the current host as a function of them."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost.array.creation import (
    arange,
    array,
    empty,
    eye,
    from_dlpack,
    from_numpy,
    full,
    linspace,
    ones,
    to_dlpack_for_read,
    to_dlpack_for_write,
    zeros,
)
from ophost.array.ndarray import NDArray
from ophost.nd import contrib
from ophost.nd import methods as _methods
from ophost.nd import namespace as _namespace
from ophost.nd.functions import Custom
from ophost.nd.methods import concatenate, moveaxis

__all__ = [
    "Custom",
    "NDArray",
    "arange",
    "array",
    "concatenate",
    "contrib",
    "empty",
    "eye",
    "from_dlpack",
    "from_numpy",
    "full",
    "linspace",
    "moveaxis",
    "ones",
    "to_dlpack_for_read",
    "to_dlpack_for_write",
    "waitall",
    "zeros",
]


def waitall() -> None:
    """Return when all results are ready, which they are as soon as their calls have returned."""


_methods.attach_methods()
globals().update({row.function: _methods.binary_function(row) for row in _methods.BINARY})
true_divide = globals()["divide"]

_this = _sys.modules[__name__]
_namespace.offer_operators(_this)
_namespace.attach_to_hosts(_this)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
