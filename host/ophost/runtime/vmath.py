"""`exp`, `log`, `tanh` and their kin for kernels, in a form that lets a float32 loop vectorise.

A call to libm keeps a loop scalar. Given a float32, these functions expand in place into
arithmetic without branches. Any other real number is widened to float64 and goes to libm. Beware
that a float32 times a Python float is a float64.

    function   largest float32 error measured, with or without fused multiply-add
    exp        1.1 ulp
    expm1      1.7 ulp
    log        1.3 ulp
    log1p      1.7 ulp
    tanh       2.7 ulp
    erf        2.7 ulp

NaN, infinities, signed zeros, subnormals, overflow and underflow are as in C, and the caller's
`fastmath` does not reorder the arithmetic.

>>> from ophost import kernel, vmath
>>> @kernel
... def softplus(data, out):
...     for i in range(data.size):
...         out[i] = vmath.log(np.float32(1) + vmath.exp(data[i]))
>>> out = np.empty(2, np.float32)
>>> softplus(np.float32([-np.inf, 0]), out)
>>> out
array([0.       , 0.6931472], dtype=float32)
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

__all__ = ["erf", "exp", "expm1", "log", "log1p", "tanh"]


class _Function:
    """A function of one number, which numba knows by its name in `vmath_code`."""

    def __init__(self, name: str, interpreted: Callable[[float], float]) -> None:
        self._name, self._interpreted = name, interpreted

    @property
    def _numba_type_(self) -> Any:
        from ophost.runtime.vmath_code import FUNCTION_TYPES

        return FUNCTION_TYPES[self._name]

    def __call__(self, x: Any) -> Any:
        # Reached only from plain Python, as when NUMBA_DISABLE_JIT is set for debugging.
        kind = np.float32 if isinstance(x, np.float32) else np.float64
        with np.errstate(all="ignore"):
            return kind(self._interpreted(float(x)))

    def __repr__(self) -> str:
        return f"vmath.{self._name}"  # part of the cache's stamp, so without an address


exp = _Function("exp", np.exp)
expm1 = _Function("expm1", np.expm1)
log = _Function("log", np.log)
log1p = _Function("log1p", np.log1p)
tanh = _Function("tanh", np.tanh)
erf = _Function("erf", math.erf)
