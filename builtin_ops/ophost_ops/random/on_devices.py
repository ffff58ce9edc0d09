"""The two commonest samplers on any device, from that device's own generator."""

from typing import Any

import numpy as np

from ophost import Array, Call, Kernel, ParameterError
from ophost_ops.random.distributions import fault_in


def _output(op: Any, values: list[float], call: Call) -> Array:
    if fault := fault_in(op.distribution, values):
        raise ParameterError(fault)
    return call.output()


def uniform(op: Any, *like: Array, call: Call) -> Array:
    out = _output(op, [op.low, op.high], call)
    half = call.rng.random(out.shape) * (op.high / 2 - op.low / 2)  # the whole may overflow
    real = out.dtype.type
    below = np.nextafter(real(op.high), real(op.low))  # or rounding would reach `high`
    out[...] = np.minimum(op.low + half + half, below)
    return out


def normal(op: Any, *like: Array, call: Call) -> Array:
    out = _output(op, [op.loc, op.scale], call)
    out[...] = call.rng.standard_normal(out.shape) * op.scale + op.loc
    return out


KERNELS = [Kernel(f"_random_{draw.__name__}", draw, device="*") for draw in (uniform, normal)]
