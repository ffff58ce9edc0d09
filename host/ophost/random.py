"""The seed of the streams from which operators draw, and the samplers of `nd.random`."""

import sys

from ophost import nd
from ophost.namespace import PREFIXES, offer_operators
from ophost.nd.functions import function_for
from ophost.runtime.streams import seed

_SAMPLERS = {name: value for name, value in vars(nd.random).items() if not name.startswith("_")}
globals().update(_SAMPLERS)

__all__ = ["seed"]
__all__ += _SAMPLERS

offer_operators(sys.modules[__name__], function_for, PREFIXES["random"])
