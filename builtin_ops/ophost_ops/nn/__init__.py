"""The layers of neural networks."""

from ophost import Kernel, Pass, import_submodules
from ophost_ops import bulk

import_submodules(__name__)


def ophost_kernels() -> list[Kernel]:
    return list(bulk.elementwise_kernels("Activation"))


def ophost_passes() -> list[Pass]:
    return [
        Pass("channels last", "ophost_ops.nn.inference.layout:keep_channels_last", priority=-20),
        Pass("epilogues", "ophost_ops.nn.inference.epilogues:fuse_epilogues", priority=-30),
    ]
