"""Optimizer steps with a row-sparse gradient."""

from typing import Any

import numpy as np

from ophost import Array, Call, RowSparse
from ophost_ops.sparse.base import dense, sparse_kernel
from ophost_ops.sparse.rows import gathered, scatter, widened


@sparse_kernel("sgd_update sgd_mom_update adam_update _sparse_adagrad_update", ["row_sparse"])
class LazyUpdate:
    """With `lazy_update`, the dense rule runs on a packed copy of the gradient's rows."""

    def infer_storage_type(self, in_stype: Any) -> Any:
        weight, grad = (stype if stype == "row_sparse" else "default" for stype in in_stype)
        return ["default", grad], [weight], dense(self.auxiliary_states)  # type: ignore[attr-defined]

    def forward_sparse(self: Any, weight: Array, grad: Any, *states: Array, call: Call) -> Array:
        out = call.output()
        if not np.may_share_memory(out, weight):
            out[...] = weight
        if isinstance(grad, RowSparse) and self.lazy_update:
            rows, slopes = grad.indices, grad.data
        else:
            rows, slopes = (
                np.arange(len(out)),
                grad.todense() if isinstance(grad, RowSparse) else grad,
            )
        tables = (out, *states)
        new, *new_states = parts = [widened(gathered(call, table, rows)) for table in tables]
        self.apply(_read_only(new), _read_only(widened(slopes)), new, *new_states)
        with np.errstate(over="ignore"):
            for table, part in zip(tables, parts, strict=True):
                scatter(table, rows, part)
        return out


def _read_only(array: Array) -> Array:
    """As the rule's inputs always are, so that it is compiled only once."""
    view = array.view()
    view.setflags(write=False)
    return view
