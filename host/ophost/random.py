"""The seed of the streams from which operators draw, and the samplers of `nd.random`."""

import sys

from ophost.namespace import PREFIXES, offer_operators
from ophost.nd.functions import function_for
from ophost.runtime.streams import seed

_OF_ND = vars(sys.modules["ophost.nd.random"])
_SAMPLERS = {name: value for name, value in _OF_ND.items() if not name.startswith("_")}
globals().update(_SAMPLERS)

__all__ = ["seed"]
__all__ += _SAMPLERS

offer_operators(sys.modules[__name__], function_for, PREFIXES["random"])
