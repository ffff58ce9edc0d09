"""Every operator of the current host as a function of tensors, named as in `ophost.nd`.

Each also takes `training`. By default that is whether autograd records the call.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost.bridge import mirror as _mirror
from ophost_torch.calls import call as _call

_mirror(__name__, _call, ["training"])

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
