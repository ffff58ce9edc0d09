"""Optimizer steps with a row-sparse gradient."""

from typing import Any

import numpy as np

from ophost import Array, Call, RowSparse
from ophost_ops.sparse.base import dense, sparse_kernel
from ophost_ops.sparse.rows import gathered, scatter, widened


@sparse_kernel("sgd_update sgd_mom_update adam_update _sparse_adagrad_update", ["row_sparse"])
class LazyUpdate:
    """With `lazy_update`, the dense rule runs on the gradient's rows alone."""

    def infer_storage_type(self, in_stype: Any) -> Any:
        weight, grad = (stype if stype == "row_sparse" else "default" for stype in in_stype)
        return ["default", grad], [weight], dense(self.auxiliary_states)  # type: ignore[attr-defined]

    def forward_sparse(self: Any, weight: Array, grad: Any, *states: Array, call: Call) -> Array:
        out, rows = call.output(), None
        if isinstance(grad, RowSparse):
            grad, rows = (grad.data, grad.indices) if self.lazy_update else (grad.todense(), None)
        if not np.may_share_memory(out, weight):
            out[...] = weight
        if weight.dtype != np.float16:
            self.apply(out, np.ascontiguousarray(grad), out, *states, rows=rows)
            return out
        # The rules know no float16, so they get a widened copy of the rows.
        tables, rows = (out, *states), np.arange(len(out)) if rows is None else rows
        new, *new_states = parts = [widened(gathered(call, table, rows)) for table in tables]
        self.apply(new, np.ascontiguousarray(grad, np.float32), new, *new_states)
        with np.errstate(over="ignore"):
            for table, part in zip(tables, parts, strict=True):
                scatter(table, rows, part)
        return out
