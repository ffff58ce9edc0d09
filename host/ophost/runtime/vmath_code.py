"""The code that numba generates for `vmath`.

It is written as LLVM instructions, because numba would turn conditions into branches and widen
int32 to int64. The coefficients, lowest power first, are minimax fits of the relative error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FRACTION_BITS, _BIAS, _SIGN = 23, 127, -(2**31)
# An instruction without flags would be given the caller's, and "reassoc" undoes `_reduce`.
_FLAGS = ("contract",)

# The first part is short enough for its product with any exponent to be exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2.
_EXP = (0.49999997, 0.16666546, 0.04166743, 0.0083662635, 0.0013871066)
# (log(1 + f) - f) / f**2, for sqrt(1/2) <= 1 + f <= sqrt(2).
_LOG = (
    *(-0.4999999, 0.33333948, -0.2500179, 0.19962163),
    *(-0.16569826, 0.14916459, -0.14311534, 0.08743746),
)
# log(erfc(x)) / x + 1, for 0 <= x <= 4.
_ERF = (
    *(-0.12837921, -0.6366164, -0.10281498, 0.019323274),
    *(-0.00020782082, -0.0012502804, 0.00038049847, -4.0641367e-05),
)


class _Value:
    """A float32 or int32 in the function being built. Its operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self.llvm = builder, value

    def _emit(self, instruction: str, *operands: Any, **options: Any) -> "_Value":
        return _Value(self._builder, getattr(self._builder, instruction)(*operands, **options))

    def _operand(self, other: "_Value | float") -> Any:
        return other.llvm if isinstance(other, _Value) else self.llvm.type(other)

    def _arithmetic(self, name: str, other: "_Value | float") -> "_Value":
        if self.llvm.type == _INT:
            return self._emit(name, self.llvm, self._operand(other))
        return self._emit("f" + name, self.llvm, self._operand(other), flags=_FLAGS)

    def __add__(self, other: "_Value | float") -> "_Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: "_Value | float") -> "_Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "_Value | float") -> "_Value":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "_Value") -> "_Value":
        return self._arithmetic("div", other)

    def __and__(self, mask: int) -> "_Value":
        return self._arithmetic("and_", mask)

    def __or__(self, other: "_Value") -> "_Value":
        return self._arithmetic("or_", other)

    def __lshift__(self, count: int) -> "_Value":
        return self._arithmetic("shl", count)

    def __rshift__(self, count: int) -> "_Value":
        return self._arithmetic("ashr", count)

    def __abs__(self) -> "_Value":
        return (self.bits() & ~_SIGN).from_bits()

    def bits(self) -> "_Value":
        return self._emit("bitcast", self.llvm, _INT)

    def from_bits(self) -> "_Value":
        return self._emit("bitcast", self.llvm, _FLOAT)

    def to_float(self) -> "_Value":
        return self._emit("sitofp", self.llvm, _FLOAT)

    def choose(
        self, relation: str, limit: float, then: "_Value | float", otherwise: "_Value | float"
    ) -> "_Value":
        """`then` where this float stands in `relation` to `limit`, which NaN never does."""
        holds = self._builder.fcmp_ordered(relation, self.llvm, _FLOAT(limit), flags=_FLAGS)
        return self._emit("select", holds, self._operand(then), self._operand(otherwise))

    def at_least(self, limit: float) -> "_Value":
        return self.choose("<", limit, limit, self)

    def at_most(self, limit: float) -> "_Value":
        return self.choose(">", limit, limit, self)

    def with_sign_of(self, other: "_Value") -> "_Value":
        return (abs(self).bits() | (other.bits() & _SIGN)).from_bits()


def _polynomial(x: _Value, coefficients: Sequence[float]) -> _Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _reduce(x: _Value, offset: int) -> tuple[_Value, _Value]:
    """Write exp(x) as 2**k * (1 + q). Return q, and an int32 whose low bits are k + offset."""
    # Floats of this size are one apart, so adding it rounds to an integer.
    rounder = 1.5 * 2**_FRACTION_BITS + offset
    rounded = x * (1 / math.log(2)) + rounder
    k = rounded - rounder
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    return _polynomial(r, _EXP) * (r * r) + r, rounded.bits()


def _power_of_two(biased_exponent: _Value) -> _Value:
    return (biased_exponent << _FRACTION_BITS).from_bits()


def _expm1(x: _Value) -> _Value:
    """exp(x) - 1, for |x| < 87."""
    q, exponent = _reduce(x, _BIAS)
    scale = _power_of_two(exponent)
    return q * scale + (scale - 1)


def _exp(x: _Value) -> _Value:
    # 2**k is applied in two halves, to reach subnormals and infinity. At the lower limit both are
    # zero, which spares masked values an underflow, slow on many processors.
    q, exponents = _reduce(x.at_least(-176).at_most(89), 2 * _BIAS)
    half = exponents >> 1
    first, second = _power_of_two(half), _power_of_two(exponents - half)
    return (q * first + first) * second


def _log(x: _Value) -> _Value:
    smallest_normal = 2.0 ** (1 - _BIAS)
    bits = x.choose("<", smallest_normal, x * 2.0**_FRACTION_BITS, x).bits()
    # Write x as 2**k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> _FRACTION_BITS
    f = (bits - (exponent << _FRACTION_BITS)).from_bits() - 1
    k = exponent.to_float() - x.choose("<", smallest_normal, _FRACTION_BITS, 0)
    finite = _polynomial(f, _LOG) * (f * f) + k * _LN2_LOW + f + k * _LN2_HIGH
    positive = x.choose("<", math.inf, finite, x)
    return x.choose(">", 0, positive, x.choose("==", 0, -math.inf, math.nan))


def _expm1_anywhere(x: _Value) -> _Value:
    return x.choose(">", 20, _exp(x), _expm1(x.at_least(-20).at_most(20))).with_sign_of(x)


def _log1p(x: _Value) -> _Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    # That is NaN where the logarithm is infinite.
    return (_log(rounded) + abs(lost).choose("<", 1, lost, 0)).with_sign_of(x)


def _tanh(x: _Value) -> _Value:
    t = _expm1(abs(x).at_most(10) * 2)
    return (t / (t + 2)).with_sign_of(x)


def _erf(x: _Value) -> _Value:
    size = abs(x).at_most(4)
    return _expm1(_polynomial(size, _ERF) * size - size).with_sign_of(x)


def _function_type(expand: Callable[[_Value], _Value], libm: Callable[[float], float]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if signature.return_type == types.float32:
            return expand(_Value(builder, values[0])).llvm
        return context.get_function(libm, signature)(builder, values)

    def choose_signature(typing: Any, x: Any) -> Any:
        if not isinstance(x, types.Float | types.Integer):
            return None
        kind = types.float32 if x == types.float32 else types.float64
        return kind(kind), generate

    choose_signature.__name__ = libm.__name__
    function = intrinsic(choose_signature)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


FUNCTION_TYPES = {
    "exp": _function_type(_exp, math.exp),
    "expm1": _function_type(_expm1_anywhere, math.expm1),
    "log1p": _function_type(_log1p, math.log1p),
    "log": _function_type(_log, math.log),
    "tanh": _function_type(_tanh, math.tanh),
    "erf": _function_type(_erf, math.erf),
}
