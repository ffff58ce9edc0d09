"""The layers of neural networks."""

from ophost import Kernel, Manifest, Pass
from ophost_ops import bulk
from ophost_ops.nn import softmax_on_devices

ophost_operators = Manifest(__name__).operators


def ophost_kernels() -> list[Kernel]:
    return [
        *bulk.elementwise_kernels("Activation"),
        *bulk.regression_kernels(),
        *softmax_on_devices.KERNELS,
    ]


def ophost_passes() -> list[Pass]:
    return [
        Pass("channels last", "ophost_ops.nn.inference.layout:keep_channels_last", priority=-20),
        Pass("epilogues", "ophost_ops.nn.inference.epilogues:fuse_epilogues", priority=-30),
        Pass("layer groups", "ophost_ops.nn.inference.grouping:group_layers", priority=-35),
    ]
