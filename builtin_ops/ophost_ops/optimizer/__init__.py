"""Weight updates."""

from ophost import Kernel, Manifest, hookimpl
from ophost_ops.optimizer.on_devices import KERNELS

ophost_operators = Manifest(__name__).operators


@hookimpl
def ophost_kernels() -> list[Kernel]:
    return KERNELS
