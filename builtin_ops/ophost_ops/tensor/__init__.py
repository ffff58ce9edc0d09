"""Elementwise arithmetic, reductions, shapes, indexing and products."""

from ophost import Kernel, Manifest, Operator, Pass
from ophost_ops import bulk

_MANIFEST = Manifest(__name__)


def ophost_operators() -> list[Operator]:
    fused = Operator("_fused_elementwise", "ophost_ops.bulk.fused:FusedElementwise")
    return [*_MANIFEST.operators(), fused]


def ophost_kernels() -> list[Kernel]:
    return list(bulk.tensor_kernels())


def ophost_passes() -> list[Pass]:
    return [
        # After the layers have taken what they can into their epilogues.
        Pass("elementwise fusion", "ophost_ops.bulk.fusion:fuse_elementwise", priority=-40),
        Pass("constant folding", "ophost_ops.tensor.folding:fold_constants", priority=-50),
    ]
