"""8-bit arithmetic."""

from ophost import Manifest, Pass, Quantizer
from ophost_ops.quantization.forms import QUANTIZERS

ophost_operators = Manifest(__name__).operators


def ophost_quantizers() -> list[Quantizer]:
    return QUANTIZERS


def ophost_passes() -> list[Pass]:
    return [Pass("int8 fusion", "ophost_ops.quantization.fusion:fuse_int8", priority=-10)]
