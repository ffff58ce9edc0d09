"""Operators on sparse arrays, and the sparse kernels of other families' operators."""

from ophost import Kernel, hookimpl, import_submodules
from ophost_ops.sparse.base import KERNELS

import_submodules(__name__)


@hookimpl
def ophost_kernels() -> list[Kernel]:
    return KERNELS
