"""Elementwise arithmetic, reductions, shapes, indexing and products."""

from ophost import Pass, import_submodules

import_submodules(__name__)


def ophost_passes() -> list[Pass]:
    return [Pass("constant folding", "ophost_ops.tensor.folding:fold_constants", priority=-50)]
