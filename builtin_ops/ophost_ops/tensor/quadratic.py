"""A polynomial of degree two, and its derivative as an operator."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    ArrayOp,
    Call,
    Param,
    Sample,
    ShapeError,
    kernel,
    parallel_for,
    register,
)
from ophost_ops.tensor.base import store

_BLOCK = 8192


@kernel(inline=True, fastmath={"contract"})
def _polynomial(x: float, a: float, b: float, c: float) -> float:
    return (a * x + b) * x + c


@kernel(fastmath={"contract"})
def _value_block(block: int, data: Array, out: Array, a: float, b: float, c: float) -> None:
    x, y = data[block * _BLOCK : (block + 1) * _BLOCK], out[block * _BLOCK :]
    if data.ctypes.data == out.ctypes.data:  # as two arrays, the compiler would use no vectors
        for i in range(len(x)):
            y[i] = _polynomial(y[i], a, b, c)
    else:
        for i in range(len(x)):
            y[i] = _polynomial(x[i], a, b, c)


@kernel
def _value(data: Array, out: Array, a: float, b: float, c: float) -> None:
    parallel_for(_value_block, -(-data.size // _BLOCK), (data, out, a, b, c), work=data.size)


@kernel(fastmath={"contract"})
def _slope_block(block: int, grad: Array, data: Array, out: Array, a: float, b: float) -> None:
    start = block * _BLOCK
    g, x, y = grad[start : start + _BLOCK], data[start:], out[start:]
    for i in range(len(g)):
        y[i] = g[i] * ((a + a) * x[i] + b)


@kernel
def _slope(grad: Array, data: Array, out: Array, a: float, b: float) -> None:
    parallel_for(_slope_block, -(-data.size // _BLOCK), (grad, data, out, a, b), work=data.size)


class _Polynomial(ArrayOp):
    a: Annotated[float, Param("The coefficient of x².", runtime=True)] = 0.0
    b: Annotated[float, Param("The coefficient of x.", runtime=True)] = 0.0
    c: Annotated[float, Param("The constant term.", runtime=True)] = 0.0
    widens_float16 = True
    writes_everything = True
    same_shape = True
    any_device = True

    def _number_type(self, data: Array) -> Any:
        # Integers are computed in float64 and truncated, so a coefficient of 0.5 counts.
        return np.float32 if data.dtype == np.float32 else np.float64

    def _times_slope(self, grad: Array, data: Array, out: Array, b: float) -> Array:
        number = self._number_type(data)
        if not isinstance(out, np.ndarray):
            return store(grad * (number(2 * self.a) * data + number(b)), out)
        _slope(grad.ravel(), data.ravel(), out.ravel(), number(self.a), number(b))
        return out


@register("_contrib_quadratic")
class Quadratic(_Polynomial):
    """`a * x**2 + b * x + c`, elementwise.

    >>> nd.contrib.quadratic(nd.array([1, 2]), a=1, b=2, c=3).asnumpy().tolist()
    [6.0, 11.0]
    """

    same_shape = True
    inplace = (("data", "output"),)

    def forward(self, data: Array, *, call: Call) -> Array:
        out, number = call.output(), self._number_type(data)
        if call.xp is not np:
            return store((number(self.a) * data + number(self.b)) * data + number(self.c), out)
        _value(data.ravel(), out.ravel(), number(self.a), number(self.b), number(self.c))
        return out

    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        return self._times_slope(grad, data, call.gradient(), self.b)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [rng.normal(size=(3, 5))], {"a": 0.5, "b": -2, "c": 3})
        yield Sample("several blocks", [rng.normal(size=2 * _BLOCK + 3)], {"a": 2})
        yield Sample("integers", [np.arange(4)], {"a": 1, "b": 0.5})


@register("_contrib_backward_quadratic")
class BackwardQuadratic(_Polynomial):
    """The gradient of `quadratic`: `ograd * (2 * a * data + b)`.

    >>> nd.contrib.backward_quadratic(nd.array([10]), nd.array([2]), a=1, b=3).asnumpy().tolist()
    [70.0]
    """

    arguments = ("ograd", "data")

    def infer_shape(self, in_shape: Any) -> Any:
        return [in_shape[0]] * 2, [in_shape[0]], []

    def forward(self, ograd: Array, data: Array, *, call: Call) -> Array:
        return self._times_slope(ograd, data, call.output(), self.b)

    def backward(self, grad: Array, ograd: Array, data: Array, *, call: Call) -> Any:
        return (
            self._times_slope(grad, data, call.gradient(0), self.b),
            self._times_slope(grad, ograd, call.gradient(1), 0),
        )

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        grad, data = rng.normal(size=(2, 3, 5))
        yield Sample("matrix", [grad, data], {"a": 0.5, "b": -2})
        yield Sample("shapes differ", [grad, data.T], raises=ShapeError)
