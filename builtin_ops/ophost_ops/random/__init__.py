"""Random samplers."""

from ophost import Kernel, import_submodules
from ophost_ops.random.on_devices import KERNELS

import_submodules(__name__)


def ophost_kernels() -> list[Kernel]:
    return KERNELS
