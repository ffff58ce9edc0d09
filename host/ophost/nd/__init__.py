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
from ophost.array.files import load, load_frombuffer, save
from ophost.array.ndarray import NDArray
from ophost.namespace import publish as _publish
from ophost.nd import methods as _methods
from ophost.nd.functions import Custom
from ophost.nd.functions import function_for as _function_for
from ophost.nd.methods import concatenate, moveaxis
from ophost.nd.samplers import draw as _draw
from ophost.operator_table import BINARY as _BINARY
from ophost.runtime.context import synchronize_devices as _synchronize_devices
from ophost.sampling import offer_samplers as _offer_samplers

__all__ = [
    "Custom",
    "NDArray",
    "arange",
    "array",
    "concatenate",
    "empty",
    "eye",
    "from_dlpack",
    "from_numpy",
    "full",
    "linspace",
    "load",
    "load_frombuffer",
    "moveaxis",
    "ones",
    "save",
    "to_dlpack_for_read",
    "to_dlpack_for_write",
    "waitall",
    "zeros",
]


def waitall() -> None:
    """Wait for all queued work. Raises the first of its exceptions that nobody has seen."""
    from ophost.runtime.engine import ENGINE  # on demand, to keep `import ophost` quick

    ENGINE.wait_for_all()
    _synchronize_devices()


_methods.attach_methods()
globals().update({row.function: _methods.binary_function(row) for row in _BINARY})
true_divide = globals()["divide"]

_publish(__name__, "ndarray", _function_for)
_offer_samplers(_sys.modules[__name__], _draw)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
