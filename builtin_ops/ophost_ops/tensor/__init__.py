"""Elementwise arithmetic, reductions, shapes, indexing and products."""

from ophost import Kernel, Operator, Pass, import_submodules
from ophost_ops import bulk

import_submodules(__name__)


def ophost_operators() -> list[Operator]:
    return [Operator("_fused_elementwise", "ophost_ops.bulk.fused:FusedElementwise")]


def ophost_kernels() -> list[Kernel]:
    return list(bulk.tensor_kernels())


def ophost_passes() -> list[Pass]:
    return [
        # After the layers have taken what they can into their epilogues.
        Pass("elementwise fusion", "ophost_ops.bulk.fusion:fuse_elementwise", priority=-40),
        Pass("constant folding", "ophost_ops.tensor.folding:fold_constants", priority=-50),
    ]
