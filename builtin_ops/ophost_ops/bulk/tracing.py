"""Record the steps of an operator's own NumPy code, by running it on stand-ins for arrays.

So each formula is written once, and what it does with NaN, ties and zeros carries over.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ophost import ContractError, DType

# In the order of the enum in blocks.h. But for the first three, they are NumPy's names.
PRIMITIVES = (
    *("constant", "field", "call", "copy", "negative", "absolute", "sign", "sqrt", "add"),
    *("subtract", "multiply", "divide", "maximum", "minimum", "greater", "greater_equal", "equal"),
    *("not_equal", "where", "rint", "floor", "exp", "expm1", "log", "log1p", "tanh", "erf", "log2"),
    *("log10", "cbrt", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh"),
    *("arcsinh", "arccosh", "arctanh", "erfinv", "gammaln", "hypot", "remainder", "power"),
)
COSTLY = frozenset(PRIMITIVES[PRIMITIVES.index("exp") :])
_FLOAT64_ONLY = ("sin", "cos")  # in float32, NumPy's vector code is quicker


class Step(NamedTuple):
    primitive: str  # or "array", or the name of a function that cannot be run
    operands: tuple[int, ...] = ()  # earlier steps
    detail: Any = None  # which array, field, constant or compiled loop


class Trace:
    """A list of steps, in which none is repeated."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.steps: list[Step] = []
        self._places: dict[Step, int] = {}

    def add(self, primitive: str, operands: Sequence[Any] = (), detail: Any = None) -> "Traced":
        step = Step(primitive, tuple(map(self.place_of, operands)), detail)
        if step not in self._places:
            self._places[step] = len(self.steps)
            self.steps.append(step)
        return Traced(self, self._places[step])

    def place_of(self, value: Any) -> int:
        if not isinstance(value, Traced):
            value = self.add("constant", detail=float(value).hex())  # as text, -0 is not 0
        return int(value.place)

    def needed_for(self, value: Any) -> list[int]:
        """The places of the steps that lead to a value, in order."""
        needed = {self.place_of(value)}
        for place in reversed(range(len(self.steps))):
            if place in needed:
                needed.update(self.steps[place].operands)
        return sorted(needed)

    def is_runnable(self, value: Any) -> bool:
        used = {self.steps[place].primitive for place in self.needed_for(value)}
        return used <= {"array", *PRIMITIVES} and (
            self.dtype == np.float64 or used.isdisjoint(_FLOAT64_ONLY)
        )

    # The operators ask an array's dtype for these two, so the trace stands in for it.
    kind = "f"

    def type(self, value: Any) -> Any:
        return value if isinstance(value, Traced) else self.dtype.type(value)


class Traced(NDArrayOperatorsMixin):
    """Stands for an array of floats. A condition is 1 or 0."""

    shape = ()

    def __init__(self, trace: Trace, place: int | None = None) -> None:
        self.dtype, self.place = trace, place

    def __bool__(self) -> bool:
        raise ContractError("a traced formula cannot branch on its values")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Traced":
        name = ufunc.__name__
        result = _DERIVED[name](*operands) if name in _DERIVED else None
        result = self.dtype.add(name, operands) if result is None else result
        return _assign(options["out"][0], result) if "out" in options else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.copyto:
            target, value = args
            is_masked = "where" in options
            return _assign(
                target, np.where(options["where"], value, target) if is_masked else value
            )
        return self.dtype.add("where", args) if function is np.where else NotImplemented

    def clip(self, low: Any, high: Any, out: Any = None) -> "Traced":
        # At a tie these give their second operand, and NumPy's clip keeps the sign of a zero.
        result = self.dtype.add("minimum", (high, self.dtype.add("maximum", (low, self))))
        return result if out is None else _assign(out, result)


def _assign(target: Traced, value: Any) -> Traced:
    target.place = target.dtype.place_of(value)
    return target


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Traced) or exponent not in (1, 2, 3, 4):
        return None
    square = base * base
    return (base * 1, square, square * base, square * square)[int(exponent) - 1]


_DERIVED: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "power": _power,
    "less": lambda a, b: np.greater(b, a),
    "less_equal": lambda a, b: np.greater_equal(b, a),
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) * (b != 0),
    "logical_or": lambda a, b: np.maximum(a != 0, b != 0),
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "invert": lambda holds: holds == 0,
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: np.maximum(a, b),
}


class TracedCall:
    """Stands for the `Call` of a traced `forward` or `backward`."""

    xp, prepared = np, None

    def __init__(self, trace: Trace, inputs: int) -> None:
        self._trace, self.in_shapes = trace, [Traced.shape] * inputs

    def output(self, index: int = 0) -> Traced:
        return Traced(self._trace)

    gradient = output

    def wants(self, index: int) -> bool:
        return True
