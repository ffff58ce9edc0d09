"""Weight updates."""

from ophost import Kernel, hookimpl, import_submodules
from ophost_ops.optimizer.on_devices import KERNELS

import_submodules(__name__)


@hookimpl
def ophost_kernels() -> list[Kernel]:
    return KERNELS
