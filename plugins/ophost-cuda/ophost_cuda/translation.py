"""Make a device function of a scalar function that was written for the CPU.

numba's CUDA target lacks most of NumPy's functions of scalars, and cannot call the host's kernels
or `vmath`. The function is copied, with others in the place of the names that it reads.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import cuda

from ophost import vmath


def _rounding(rule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: type(x)(rule(x)) if math.isfinite(x) else x


_SAME_NAME = "copysign cos cosh erf erfc exp expm1 fabs fmod hypot isfinite isinf isnan log log10"
_SAME_NAME += " log1p log2 sin sinh sqrt tan tanh"
#: By the name that a ufunc of NumPy's or SciPy's has.
_UFUNCS: dict[str, Any] = {
    **{name: getattr(math, name) for name in _SAME_NAME.split()},
    **{f"arc{name}": getattr(math, f"a{name}") for name in ("cos", "sin", "tan", "tan2")},
    **{f"arc{name}": getattr(math, f"a{name}") for name in ("cosh", "sinh", "tanh")},
    **{name: _rounding(getattr(math, name)) for name in ("ceil", "floor")},
    "trunc": lambda x: np.floor(x) if x >= 0 else np.ceil(x),
    "absolute": abs,
    "negative": lambda x: -x,
    "power": lambda x, y: x**y,
    "sign": lambda x: type(x)(1) if x > 0 else type(x)(-1) if x < 0 else x,
    "square": lambda x: x * x,
}
_OTHERS: dict[Any, Any] = {
    **{getattr(vmath, name): getattr(math, name) for name in vmath.__all__},
    np.where: lambda condition, x, y: x if condition else y,
    np.clip: lambda x, low, high: low if x < low else high if x > high else x,
}


class Translator:
    """Translates each function once, with those that it calls.

    real: the type that float constants take, if not float64.
    replaced: device functions for the global names of any of the functions.
    """

    def __init__(self, real: Any = None, replaced: Mapping[str, Any] | None = None) -> None:
        self._real, self._replaced = real, replaced or {}
        self._done: dict[FunctionType, Any] = {}

    def __call__(self, function: Any) -> Any:
        """A device function, which takes all its parameters by position."""
        function = getattr(function, "py_func", function)
        if function not in self._done:
            code, namespace = function.__code__, dict(function.__globals__)
            cells = [CellType() for _ in code.co_freevars]
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            defaults = [self._constant(p.default) for p in parameters if p.default is not p.empty]
            copy = FunctionType(self._code(code), namespace, None, tuple(defaults), tuple(cells))
            self._done[function] = cuda.jit(device=True)(copy)  # first, as it may call itself
            for name in namespace.keys() & code.co_names:
                namespace[name] = self._replaced.get(name) or self._value(namespace[name], code)
            for cell, original in zip(cells, function.__closure__ or (), strict=True):
                cell.cell_contents = self._value(original.cell_contents, code)
        return self._done[function]

    def _code(self, code: CodeType) -> CodeType:
        return code.replace(
            co_argcount=code.co_argcount + code.co_kwonlyargcount,
            co_kwonlyargcount=0,
            co_consts=tuple(map(self._constant, code.co_consts)),
        )

    def _constant(self, value: Any) -> Any:
        if self._real is None or not isinstance(value, float):
            return value
        with np.errstate(over="ignore"):
            return self._real(value)

    def _value(self, value: Any, code: CodeType, inside: tuple[ModuleType, ...] = ()) -> Any:
        if isinstance(value, ModuleType) and value not in inside:
            # Only the attributes that the code could be reading.
            module = ModuleType(value.__name__)
            for name in vars(value).keys() & code.co_names:
                setattr(module, name, self._value(vars(value)[name], code, (*inside, value)))
            return module
        if isinstance(value, np.ufunc):
            value = _UFUNCS.get(value.__name__, value)
        elif callable(value):
            value = _OTHERS.get(value, value)
        if isinstance(getattr(value, "py_func", value), FunctionType):
            return self(value)
        return self._constant(value)


on_gpu = Translator()
