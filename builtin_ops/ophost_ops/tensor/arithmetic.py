"""The table of functions of two numbers. `binary` makes operators of each row."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ophost import Array

Function = Callable[..., Any]


@dataclass(frozen=True)
class Binary:
    """One function, and MXNet's names for its forms: in each, the operator's own comes first.

    function: takes `a`, `b` and `out=`, which may be the memory of either.
    grads: for `a` and for `b`. Each takes the incoming gradient `g` and whichever it names of `a`,
        `b` and the result `y`. With none, the gradient is zero.
    exact: takes the place of `function` when both operands are integers.
    """

    doc: str
    function: Function
    grads: tuple[Function, ...] = ()
    _: KW_ONLY
    broadcast: str
    same_shape: str
    scalar: str
    reflected: str = ""
    exact: Function | None = None

    @functools.cached_property
    def reads(self) -> list[list[str]]:
        """What each of `grads` takes after `g`."""
        return [list(inspect.signature(grad).parameters)[1:] for grad in self.grads]


def divide_integers(a: Any, b: Any) -> Any:
    """The quotient rounded towards zero, as in C. Division by zero gives 0."""
    return (a - np.fmod(a, b)) // b


def _power_of_integers(a: Any, b: Any) -> Any:
    # NumPy refuses negative exponents. They leave a fraction, so 0, unless the base is 1 or -1.
    return np.power(a, b - (b < 0) * (b - (b & 1))) * ((b >= 0) | (np.abs(a) == 1))


def _mod(a: Any, b: Any, out: Array | None = None) -> Any:
    by_zero = np.equal(b, 0)
    result = np.mod(a, b, out=out)
    np.copyto(result, 0, where=by_zero)
    return result


def _test(name: str, doc: str, function: Function) -> Binary:
    """A row whose result is 1 or 0."""
    words = name.title()
    return Binary(
        f"1 where {doc}, and 0 elsewhere, in the operands' dtype. The gradient is zero.",
        function,
        broadcast=f"broadcast_{name}",
        same_shape=f"_{name} _{words}",
        scalar=f"_{name}_scalar _{words.replace('_', '')}Scalar",
    )


BINARY = [
    Binary(
        "`a + b`.",
        np.add,
        (lambda g: g, lambda g: g),
        broadcast="broadcast_add broadcast_plus",
        same_shape="elemwise_add _add _plus _Plus _grad_add",
        scalar="_plus_scalar _PlusScalar",
    ),
    Binary(
        "`a - b`.",
        np.subtract,
        (lambda g: g, lambda g: -g),
        broadcast="broadcast_sub broadcast_minus",
        same_shape="elemwise_sub _sub _minus _Minus",
        scalar="_minus_scalar _MinusScalar",
        reflected="_rminus_scalar _RMinusScalar",
    ),
    Binary(
        "`a * b`.",
        np.multiply,
        (lambda g, b: g * b, lambda g, a: g * a),
        broadcast="broadcast_mul",
        same_shape="elemwise_mul _mul _Mul",
        scalar="_mul_scalar _MulScalar",
    ),
    Binary(
        "`a / b`. An integer quotient is rounded towards zero, and is 0 where `b` is 0.",
        np.divide,
        (lambda g, b: g / b, lambda g, a, b: -g * (a / b) / b),
        broadcast="broadcast_div",
        same_shape="elemwise_div _div _Div",
        scalar="_div_scalar _DivScalar",
        reflected="_rdiv_scalar _RDivScalar",
        exact=divide_integers,
    ),
    Binary(
        "`a % b`, with the sign of `b` as in Python, and 0 where `b` is 0.",
        _mod,
        (lambda g: g, lambda g, a, b: -g * np.floor(a / b)),
        broadcast="broadcast_mod",
        same_shape="_mod _Mod",
        scalar="_mod_scalar _ModScalar",
        reflected="_rmod_scalar _RModScalar",
    ),
    Binary(
        "`a ** b`.",
        np.power,
        (lambda g, a, b: g * b * a ** (b - 1), lambda g, a, y: g * y * np.log(a)),
        broadcast="broadcast_power",
        same_shape="_power _Power",
        scalar="_power_scalar _PowerScalar",
        reflected="_rpower_scalar _RPowerScalar",
        exact=_power_of_integers,
    ),
    Binary(
        "The larger of `a` and `b`, or NaN if either is. At a tie `a` takes the gradient.",
        np.maximum,
        (lambda g, a, b: g * (a >= b), lambda g, a, b: g * (a < b)),
        broadcast="broadcast_maximum",
        same_shape="_maximum _Maximum",
        scalar="_maximum_scalar _MaximumScalar",
    ),
    Binary(
        "The smaller of `a` and `b`, or NaN if either is. At a tie `a` takes the gradient.",
        np.minimum,
        (lambda g, a, b: g * (a <= b), lambda g, a, b: g * (a > b)),
        broadcast="broadcast_minimum",
        same_shape="_minimum _Minimum",
        scalar="_minimum_scalar _MinimumScalar",
    ),
    Binary(
        "`sqrt(a**2 + b**2)`.",
        np.hypot,
        (lambda g, a, y: g * (a / y), lambda g, b, y: g * (b / y)),
        broadcast="broadcast_hypot",
        same_shape="_hypot _Hypot",
        scalar="_hypot_scalar _HypotScalar",
        exact=functools.partial(np.hypot, dtype=np.float64),
    ),
    _test("equal", "`a == b`", np.equal),
    _test("not_equal", "`a != b`", np.not_equal),
    _test("greater", "`a > b`", np.greater),
    _test("greater_equal", "`a >= b`", np.greater_equal),
    _test("lesser", "`a < b`", np.less),
    _test("lesser_equal", "`a <= b`", np.less_equal),
    _test("logical_and", "neither `a` nor `b` is 0", np.logical_and),
    _test("logical_or", "`a` or `b` is not 0", np.logical_or),
    _test("logical_xor", "just one of `a` and `b` is 0", np.logical_xor),
]
