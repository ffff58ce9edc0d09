"""The rows for ophost's operators called from PyTorch, with the bridge's cost included."""

import functools

from ophost_torch import ops

from rows import BRIDGE
from with_mx import _comparable, _load
from with_torch import _chain, _form

OPS = ("box_nms", "ROIAlign", "DeformableConvolution")


def forms(row, library, folder):
    if row.op == "eager call":
        _load("ophost")  # registers the classic operator that ophost's own rows call
        yield BRIDGE, *_form(row, _chain(functools.partial(ops.Custom, op_type="double")), False)
    elif row.op in OPS:
        op = getattr(ops.contrib, row.op)
        run, to_arrays = _form(row, lambda params, *inputs: op(*inputs, **params), not row.wrt)
        yield BRIDGE, run, lambda output: _comparable(row, to_arrays(output))
