"""Elementwise functions that choose between pieces, by a parameter or by a condition."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, Param, ParameterError, Sample, ShapeError, register
from ophost_ops.tensor.base import SameShape, TensorOp, as_float, silently, store


def _ramp() -> Array:
    """Samples that keep clear of the corners between pieces."""
    return (np.arange(12).reshape(3, 4) - 5.5) * 0.625


@register("clip")
class Clip(SameShape):
    """Limit each element to a range. NaN stays, and the gradient passes at the limits too.

    >>> nd.clip(nd.array([-2, 0.5, 2]), 0, 1).asnumpy().tolist()
    [0.0, 0.5, 1.0]
    """

    a_min: Annotated[int | float, Param("The lower limit.", min=-math.inf, runtime=True)]
    a_max: Annotated[int | float, Param("The upper limit.", min=-math.inf, runtime=True)]
    inplace = (("data", "output"),)

    @silently
    def forward(self, data: Array, *, call: Call) -> Any:
        if data.dtype.kind == "f":
            return data.clip(self.a_min, self.a_max, out=call.output())
        values = data.view(np.uint8) if data.dtype.kind == "b" else data
        held = np.iinfo(values.dtype)
        low, high = (int(min(max(each, held.min), held.max)) for each in (self.a_min, self.a_max))
        return store(values.clip(low, high), call.output())

    @silently
    def backward(self, grad: Array, data: Array, *, call: Call) -> Any:
        passes = ~((data < self.a_min) | (data > self.a_max))
        return np.multiply(grad, passes, out=call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [_ramp()], {"a_min": -1.25, "a_max": 2})
        yield Sample("integers", [np.arange(9, dtype=np.uint8)], {"a_min": -1, "a_max": 6.5})
        yield Sample("NaN", [_ramp()], {"a_min": np.nan, "a_max": 1}, raises=ParameterError)


@register("hard_sigmoid")
class HardSigmoid(SameShape):
    """`alpha * x + beta`, limited to the range from 0 to 1. The slope at the corners is 0.

    >>> nd.hard_sigmoid(nd.array([-9, 1, 9]), alpha=0.25).asnumpy().tolist()
    [0.0, 0.75, 1.0]
    """

    alpha: Annotated[float, Param("The slope.", runtime=True)] = 0.2
    beta: Annotated[float, Param("The value at 0.", runtime=True)] = 0.5
    widens_float16 = True
    inplace = (("data", "output"),)

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        line = data * self.alpha
        line += self.beta
        return store(line.clip(0, 1, out=line), call.output())

    @silently
    def backward(self, grad: Array, output: Array, *, call: Call) -> Array:
        return store(grad * self.alpha * ((output > 0) & (output < 1)), call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("defaults", [_ramp()])
        yield Sample("falling", [_ramp()], {"alpha": -0.5, "beta": 0.25})


@register("smooth_l1")
class SmoothL1(SameShape):
    """With `s = scalar**2`: `s * x**2 / 2` where `|x| < 1 / s`, and `|x| - 1 / (2 * s)` elsewhere.

    >>> nd.smooth_l1(nd.array([0.5, -3]), scalar=1).asnumpy().tolist()
    [0.125, 2.5]
    """

    scalar: Annotated[float, Param("The larger, the narrower the parabola.", runtime=True)] = 1.0
    widens_float16 = True
    inplace = (("data", "output"),)

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        size = np.abs(as_float(data))
        steepness = size.dtype.type(self.scalar) ** 2
        values = np.where(size > 1 / steepness, size - 0.5 / steepness, size * size * steepness / 2)
        return store(values, call.output())

    @silently
    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        return store(grad * (data * (self.scalar * self.scalar)).clip(-1, 1), call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("default", [_ramp()])
        yield Sample("wide", [_ramp()], {"scalar": 0.75})


@register("where")
class Where(TensorOp):
    """`x` where `condition` is not 0, and `y` elsewhere. A vector `condition` chooses whole rows.

    >>> nd.where(nd.array([1, 0]), nd.ones((2, 2)), nd.zeros((2, 2))).asnumpy().tolist()
    [[1.0, 1.0], [0.0, 0.0]]
    """

    arguments = ("condition", "x", "y")
    non_differentiable = ("condition",)
    dtype_like = "x"

    def infer_shape(self, in_shape: Any) -> Any:
        given, x, y = in_shape
        shape = x or y or given
        condition = shape[:1] if given is not None and len(given) == 1 else shape
        return [condition, shape, shape], [shape], []

    def _mask(self, condition: Array, rank: int) -> Any:
        return (condition != 0).reshape(condition.shape + (1,) * (rank - condition.ndim))

    def forward(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(self._mask(condition, x.ndim), x, y)

    def backward(self, grad: Array, condition: Array, *, call: Call) -> Any:
        mask, zero = self._mask(condition, grad.ndim), grad.dtype.type(0)
        d_x = np.where(mask, grad, zero) if call.wants(1) else None
        return None, d_x, np.where(mask, zero, grad) if call.wants(2) else None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        x, y = rng.normal(size=(2, 3, 4))
        yield Sample("elements", [rng.integers(-1, 2, (3, 4)), x, y])
        yield Sample("rows", [np.array([0, 0.5, np.nan]), x, y])
        yield Sample("columns", [np.ones(4), x, y], raises=ShapeError)
