"""The rows for ophost's operators called from PyTorch, with the bridge's cost included."""

import functools

from ophost_torch import ops

from rows import BRIDGE
from with_mx import comparable, load_library
from with_torch import chain_of, timed_form

OPS = ("box_nms", "ROIAlign", "DeformableConvolution")


def forms(row, library, folder):
    if row.op == "eager call":
        load_library("ophost")  # registers the classic operator that ophost's own rows call
        double = functools.partial(ops.Custom, op_type="double")
        yield BRIDGE, *timed_form(row, chain_of(double), False)
    elif row.op in OPS:
        op = getattr(ops.contrib, row.op)
        run, to_arrays = timed_form(row, lambda params, *inputs: op(*inputs, **params), not row.wrt)
        yield BRIDGE, run, lambda output: comparable(row, to_arrays(output))
