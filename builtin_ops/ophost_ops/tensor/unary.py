"""Functions of one array, applied to each element."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ophost import Array, Call, Sample
from ophost_ops.tensor.base import SameShape, as_float, register_row, silently, store

Function = Callable[..., Any]
ZERO = None


@dataclass(frozen=True)
class Unary:
    """One operator.

    function: takes floats and `out=`, which may be the same memory.
    grad: of the incoming gradient `g` and whichever it names of the input `x` and the output `y`.
    domain: where samples are drawn.
    exact: the function for integers. Without one they are computed in float64 and truncated.
    """

    name: str
    function: Function
    grad: Function | None
    doc: str
    _: KW_ONLY
    domain: tuple[float, float] = (-2.0, 2.0)
    exact: Function | None = None


def _special(name: str) -> Function:
    def function(x: Array, out: Array | None = None) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x, out=out)

    return function


def _inverse_of(root: Function) -> Function:
    return lambda x, out: np.reciprocal(root(x, out=out), out=out)


def _relu(x: Array, out: Array) -> Any:
    return np.maximum(x, 0, out=out)


def _sigmoid(x: Array, out: Array) -> Any:
    np.exp(np.negative(x, out=out), out=out)
    out += 1
    return np.reciprocal(out, out=out)


def _softsign(x: Array, out: Array) -> Any:
    return np.divide(x, 1 + np.abs(x), out=out)


def sign(x: Array, out: Array | None = None) -> Any:
    """As `np.sign`, but 0 for NaN."""
    return np.subtract(x > 0, x < 0, out=out, dtype=x.dtype)


# NumPy's own two give the same, but an element at a time.
def _degrees(x: Array, out: Array) -> Any:
    return np.multiply(x, 180 / x.dtype.type(math.pi), out=out)


def _radians(x: Array, out: Array) -> Any:
    return np.multiply(x, x.dtype.type(math.pi) / 180, out=out)


def _round(x: Array, out: Array) -> Any:
    # Adding a whole 0.5 would carry the float just below 0.5 up to 1.
    nearly_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return np.trunc(x + np.copysign(nearly_half, x), out=out)


def _rint(x: Array, out: Array) -> Any:
    nearest = np.rint(x)
    return np.subtract(nearest, nearest - x == 0.5, out=out)


_digamma = _special("digamma")
_POSITIVE, _UNIT = (0.3, 3.0), (-0.9, 0.9)
_LN2, _LN10, _DEGREE, _ERF_SLOPE = math.log(2), math.log(10), math.pi / 180, 2 / math.sqrt(math.pi)

# fmt: off
UNARY = [
    Unary("negative", np.negative, lambda g: -g, "`-x`.", exact=np.negative),
    Unary("abs", np.abs, lambda g, x: g * sign(x), "`|x|`, whose slope at 0 is 0.", exact=np.abs),
    Unary("relu", _relu, lambda g, y: g * np.sign(y), "`max(x, 0)`, whose slope at 0 is 0.",
          exact=_relu),
    Unary("sigmoid", _sigmoid, lambda g, y: g * y * (1 - y), "`1 / (1 + exp(-x))`."),
    Unary("softsign", _softsign, lambda g, x: g / (1 + np.abs(x)) ** 2, "`x / (1 + |x|)`."),

    Unary("square", np.square, lambda g, x: g * x * 2, "`x * x`.", exact=np.square),
    Unary("reciprocal", np.reciprocal, lambda g, y: -g * y * y, "`1 / x`.", domain=_POSITIVE),
    Unary("sqrt", np.sqrt, lambda g, y: g / y * 0.5, "Square root.", domain=_POSITIVE),
    Unary("cbrt", np.cbrt, lambda g, y: g / (3 * y * y), "Cube root.", domain=_POSITIVE),
    Unary("rsqrt", _inverse_of(np.sqrt), lambda g, y: g * y * y * y * -0.5, "`1 / sqrt(x)`.",
          domain=_POSITIVE),
    Unary("rcbrt", _inverse_of(np.cbrt), lambda g, y: g * (y * y) ** 2 / -3, "`1 / cbrt(x)`.",
          domain=_POSITIVE),

    Unary("exp", np.exp, lambda g, y: g * y, "The exponential function."),
    Unary("expm1", np.expm1, lambda g, x: g * np.exp(x), "`exp(x) - 1`, accurate near 0."),
    Unary("log", np.log, lambda g, x: g / x, "Natural logarithm.", domain=_POSITIVE),
    Unary("log2", np.log2, lambda g, x: g / (x * _LN2), "Logarithm to base 2.", domain=_POSITIVE),
    Unary("log10", np.log10, lambda g, x: g / (x * _LN10), "Logarithm to base 10.",
          domain=_POSITIVE),
    Unary("log1p", np.log1p, lambda g, x: g / (1 + x), "`log(1 + x)`, accurate near 0.",
          domain=_POSITIVE),

    Unary("sin", np.sin, lambda g, x: g * np.cos(x), "Sine of radians."),
    Unary("cos", np.cos, lambda g, x: -g * np.sin(x), "Cosine of radians."),
    Unary("tan", np.tan, lambda g, y: g * (1 + y * y), "Tangent of radians.", domain=_UNIT),
    Unary("arcsin", np.arcsin, lambda g, x: g / np.sqrt(1 - x * x), "Inverse sine.", domain=_UNIT),
    Unary("arccos", np.arccos, lambda g, x: -g / np.sqrt(1 - x * x), "Inverse cosine.",
          domain=_UNIT),
    Unary("arctan", np.arctan, lambda g, x: g / (1 + x * x), "Inverse tangent."),
    Unary("degrees", _degrees, lambda g: g / _DEGREE, "Radians to degrees."),
    Unary("radians", _radians, lambda g: g * _DEGREE, "Degrees to radians."),

    Unary("sinh", np.sinh, lambda g, x: g * np.cosh(x), "Hyperbolic sine."),
    Unary("cosh", np.cosh, lambda g, x: g * np.sinh(x), "Hyperbolic cosine."),
    Unary("tanh", np.tanh, lambda g, y: g * (1 - y * y), "Hyperbolic tangent."),
    Unary("arcsinh", np.arcsinh, lambda g, x: g / np.hypot(x, 1), "Inverse hyperbolic sine."),
    Unary("arccosh", np.arccosh, lambda g, x: g / np.sqrt(x * x - 1), "Inverse hyperbolic cosine.",
          domain=(1.2, 4.0)),
    Unary("arctanh", np.arctanh, lambda g, x: g / (1 - x * x), "Inverse hyperbolic tangent.",
          domain=_UNIT),

    Unary("erf", _special("erf"), lambda g, x: g * np.exp(-x * x) * _ERF_SLOPE,
          "The error function."),
    Unary("erfinv", _special("erfinv"), lambda g, y: g * np.exp(y * y) / _ERF_SLOPE,
          "Inverse of the error function.", domain=_UNIT),
    Unary("gamma", _special("gamma"), lambda g, x, y: g * y * _digamma(x), "The gamma function.",
          domain=_POSITIVE),
    Unary("gammaln", _special("gammaln"), lambda g, x: g * _digamma(x), "`log(|gamma(x)|)`.",
          domain=_POSITIVE),

    Unary("sign", sign, ZERO, "-1, 0 or 1. NaN gives 0.", exact=np.sign),
    Unary("logical_not", np.logical_not, ZERO, "1 where `x` is 0, and 0 elsewhere."),
    Unary("floor", np.floor, ZERO, "Round down.", exact=np.positive),
    Unary("ceil", np.ceil, ZERO, "Round up.", exact=np.positive),
    Unary("trunc", np.trunc, ZERO, "Round towards zero.", exact=np.positive),
    Unary("fix", np.trunc, ZERO, "Round towards zero.", exact=np.positive),
    Unary("round", _round, ZERO, "Round to nearest, halves away from zero.", exact=np.positive),
    Unary("rint", _rint, ZERO, "Round to nearest, halves down, unlike NumPy.", exact=np.positive),
]
# fmt: on


class UnaryOp(SameShape):
    """Runs a row of the table. The result has the input's dtype, even an integer one.

    >>> nd.sqrt(nd.array([4, 8], dtype="int32")).asnumpy().tolist()
    [2, 2]
    >>> nd.rint(nd.array([-1.5, 1.5])).asnumpy().tolist()
    [-2.0, 1.0]
    """

    row: ClassVar[Unary]
    widens_float16 = True
    inplace = (("data", "output"),)

    @silently
    def forward(self, data: Array, *, call: Call) -> Any:
        row, kind = self.row, data.dtype.kind
        if kind == "f":
            return row.function(data, out=call.output())
        if row.exact and kind != "b":
            return row.exact(data, out=call.output())
        wide = as_float(data)
        return store(row.function(wide, out=wide), call.output())

    @silently
    def backward(self, grad: Array, *needs: Array, call: Call) -> Any:
        slope: Any = self.row.grad
        if grad.dtype.kind == "f":
            return slope(grad, *needs)
        return store(slope(*map(as_float, (grad, *needs))), call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [rng.uniform(*cls.row.domain, size=(2, 3))])
        yield Sample("integers", [np.arange(-1, 3, dtype=np.int32)])


def _register(row: Unary) -> None:
    reads = list(inspect.signature(row.grad).parameters)[1:] if row.grad else []
    register_row(
        row.name,
        (),
        UnaryOp,
        f"{row.doc} Elementwise{'' if row.grad else '; the gradient is zero'}.",
        row=row,
        backward_needs=tuple({"x": "data", "y": "output"}[name] for name in reads),
        non_differentiable=() if row.grad else ("data",),
    )


for _row in UNARY:
    _register(_row)
