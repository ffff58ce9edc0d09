"""8-bit arithmetic."""

from ophost import Pass, Quantizer, import_submodules
from ophost_ops.quantization.forms import QUANTIZERS

import_submodules(__name__)


def ophost_quantizers() -> list[Quantizer]:
    return QUANTIZERS


def ophost_passes() -> list[Pass]:
    return [Pass("int8 fusion", "ophost_ops.quantization.fusion:fuse_int8", priority=-10)]
