"""The seed of the stream from which operators draw, and the samplers of `nd.random`."""

import sys

from ophost.namespace import PREFIXES, offer_operators
from ophost.nd.functions import function_for
from ophost.runtime.streams import seed

__all__ = ["seed"]

offer_operators(sys.modules[__name__], function_for, PREFIXES["random"])
