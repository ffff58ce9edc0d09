"""Scaling vectors to unit length."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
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

# Arrays are (outer, length, inner), and vectors run along the middle axis. If inner is 1 they are
# rows, and a task takes several. Otherwise they are columns, and a task takes a strip of them.
_BLOCK, _STRIP = 8192, 256


@kernel(fastmath={"reassoc", "contract"})
def _scale_rows(task: int, step: int, data: Array, grad: Any, out: Array, eps: float) -> None:
    number = data.dtype.type
    for row in range(task * step, min((task + 1) * step, len(data))):
        x, y, squares, along = data[row], out[row], 0.0, 0.0
        for i in range(len(x)):
            squares += np.float64(x[i]) * x[i]
            if grad is not None:
                along += np.float64(x[i]) * grad[row, i]
        scale, share = number(1 / math.sqrt(squares + eps)), number(along / (squares + eps))
        for i in range(len(x)):
            y[i] = scale * (x[i] if grad is None else grad[row, i] - share * x[i])


@kernel(fastmath={"contract"})
def _scale_columns(task: int, data: Array, grad: Any, out: Array, eps: float) -> None:
    outer, start = task % len(data), task // len(data) * _STRIP
    width = min(_STRIP, data.shape[2] - start)
    squares, along = np.zeros(width), np.zeros(width)
    for row in range(data.shape[1]):
        x = data[outer, row, start:]
        g = x if grad is None else grad[outer, row, start:]
        for i in range(width):
            squares[i] += np.float64(x[i]) * x[i]
            if grad is not None:
                along[i] += np.float64(x[i]) * g[i]
    scale, share = np.empty(width, data.dtype), np.empty(width, data.dtype)
    for i in range(width):
        scale[i], share[i] = 1 / math.sqrt(squares[i] + eps), along[i] / (squares[i] + eps)
    for row in range(data.shape[1]):
        x, y = data[outer, row, start:], out[outer, row, start:]
        g = x if grad is None else grad[outer, row, start:]
        for i in range(width):
            y[i] = scale[i] * (x[i] if grad is None else g[i] - share[i] * x[i])


@kernel
def _unit_rows(data: Array, grad: Any, out: Array, eps: float) -> None:
    step = 1 + _BLOCK // max(data.shape[1], 1)
    arguments = (step, data, grad, out, eps)
    parallel_for(_scale_rows, -(-len(data) // step), arguments, work=2 * data.size)


@kernel
def _unit_columns(data: Array, grad: Any, out: Array, eps: float) -> None:
    tasks = len(data) * -(-data.shape[2] // _STRIP)
    parallel_for(_scale_columns, tasks, (data, grad, out, eps), work=2 * data.size)


@register("L2Normalization")
class L2Normalization(ArrayOp):
    """Divide each vector by `sqrt(sum of its squares + eps)`.

    A vector is a whole sample (`instance`), the channels at one position (`channel`), or the
    positions of one channel (`spatial`). The last two need data of at least 3 axes.

    >>> nd.L2Normalization(nd.array([[0, -5], [2, 0]])).asnumpy().tolist()
    [[0.0, -1.0], [1.0, 0.0]]
    """

    eps: Annotated[float, Param("Added to the sum of squares.", min=0)] = 1e-10
    mode: Annotated[
        Literal["channel", "instance", "spatial"], Param("Which elements form a vector.")
    ] = "instance"
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if self.mode != "instance" and len(data) < 3:
            raise ShapeError(f"in {self.mode} mode data should have at least 3 axes, but is {data}")
        return [data], [data], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        shape = in_shapes[0]
        if self.mode == "channel" and math.prod(shape[2:]) != 1:
            return _unit_columns, (*shape[:2], math.prod(shape[2:]))
        first = 2 if self.mode == "spatial" else 1
        return _unit_rows, (math.prod(shape[:first]), math.prod(shape[first:]))

    def forward(self, data: Array, *, call: Call) -> Array:
        out, (unit, shape) = call.output(), call.prepared
        unit(data.reshape(shape), None, out.reshape(shape), self.eps)
        return out

    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        # The gradient gets the same scale, once it has lost its share along the vector.
        d_data, (unit, shape) = call.gradient(), call.prepared
        unit(data.reshape(shape), grad.reshape(shape), d_data.reshape(shape), self.eps)
        return d_data

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 4, 5))
        for mode in ("channel", "instance", "spatial"):
            yield Sample(mode, [data], {"mode": mode, "eps": 0.2})
        yield Sample("no positions", [data[0, 0]], {"mode": "spatial"}, raises=ShapeError)
