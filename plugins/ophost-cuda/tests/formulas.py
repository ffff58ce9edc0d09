"""`@elementwise` operators that use each kind of name which has to be translated."""

import math

import numpy as np
import scipy.special

import ophost
from ophost import vmath

_SCALE = 0.1


@ophost.kernel(inline=True)
def _compiled_helper(x):
    return vmath.tanh(x) + np.floor(x * _SCALE + 5.5)


def _plain_helper(x, power=2):
    return np.clip(np.abs(x) ** power, 0.25, 3.0)


def register():
    """Add them to the current host. Returns their names."""
    shift = 0.5

    @ophost.elementwise(derivative=lambda x, slope: 1.0 if x > 0.1 else slope)
    def leaky(x, *, slope: float = 0.25):
        return x if x > 0.1 else slope * x

    @ophost.elementwise(derivative=[lambda y, output: np.exp(y) * output, lambda x: np.sign(x)])
    def mixture(x, y, *, count: int = 2, flip: bool = False):
        value = _compiled_helper(x) * _plain_helper(y) + scipy.special.erf(x) / math.pi
        return np.where(flip, -value, value * np.float32(count)) + np.maximum(x, shift)

    return ["leaky", "mixture"]
