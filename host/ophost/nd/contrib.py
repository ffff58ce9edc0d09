"""The operators whose names start with `_contrib_`, without it."""

import sys
from typing import TYPE_CHECKING, Any

from ophost.nd.namespace import CONTRIB, offer_operators

offer_operators(sys.modules[__name__], CONTRIB)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
