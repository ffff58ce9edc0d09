"""Operators on sequences."""

from ophost import Kernel, Manifest
from ophost_ops import bulk

ophost_operators = Manifest(__name__).operators


def ophost_kernels() -> list[Kernel]:
    return list(bulk.sequence_kernels())
