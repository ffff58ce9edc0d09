"""The current host's operators as functions of JAX arrays, named and called as in `ophost.nd`.

Each also takes `is_train`, `rng_key` (for an operator that draws random numbers) and `bound` (for
an output whose shape depends on the values). One with auxiliary states returns `(result, states)`.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost.bridge import mirror as _mirror
from ophost_jax.call import call as _call

_mirror(__name__, _call, ("is_train", "rng_key", "bound"))

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
