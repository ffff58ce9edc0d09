"""Random samplers."""

from ophost import Kernel, Manifest
from ophost_ops.random.on_devices import KERNELS

ophost_operators = Manifest(__name__).operators


def ophost_kernels() -> list[Kernel]:
    return KERNELS
