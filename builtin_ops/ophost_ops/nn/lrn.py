"""Local response normalisation."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    Param,
    ParameterError,
    Sample,
    ShapeError,
    kernel,
    parallel_for,
    register,
    vmath,
)

# Arrays are (samples, channels, positions). A task takes all channels of a strip of positions.
_STRIP = 512


@kernel(fastmath={"contract"})
def _window_products(a: Array, b: Array, channel: int, reach: int, start: int, sums: Array) -> None:
    """The sums of `a * b` over the channels within reach, for the positions from `start` on."""
    for i in range(len(sums)):
        sums[i] = 0
    # Summed afresh for each channel: a running sum would carry a NaN beyond its window.
    for near in range(max(channel - reach, 0), min(channel + reach + 1, len(a))):
        left, right = a[near, start:], b[near, start:]
        for i in range(len(sums)):
            sums[i] += left[i] * right[i]


@kernel(fastmath={"contract"})
def _normalise_strip(task: int, data: Array, out: Array, reach: int, constants: Array) -> None:
    sample, start = task % len(data), task // len(data) * _STRIP
    weight, beta, knorm = constants[0], constants[1], constants[2]
    image = data[sample]
    for channel in range(len(image)):
        x, y = image[channel, start:], out[sample, channel, start : start + _STRIP]
        _window_products(image, image, channel, reach, start, y)
        for i in range(len(y)):
            y[i] = x[i] * vmath.exp(-beta * vmath.log(knorm + weight * y[i]))


@kernel
def _normalise(data: Array, out: Array, reach: int, constants: Array) -> None:
    tasks = len(data) * -(-data.shape[2] // _STRIP)
    parallel_for(_normalise_strip, tasks, (data, out, reach, constants), work=16 * data.size)


@kernel(fastmath={"contract"})
def _gradient_strip(
    task: int, grad: Array, data: Array, pulls: Array, out: Array, reach: int, constants: Array
) -> None:
    sample, start = task % len(data), task // len(data) * _STRIP
    weight, beta, knorm = constants[0], constants[1], constants[2]
    image, stop = data[sample], min(start + _STRIP, data.shape[2])
    sums = np.empty(stop - start, data.dtype)
    for channel in range(len(image)):
        _window_products(image, image, channel, reach, start, sums)
        g, d_x = grad[sample, channel, start:], out[sample, channel, start:]
        pull = pulls[sample, channel, start:]
        for i in range(len(sums)):
            norm = knorm + weight * sums[i]
            direct = g[i] * vmath.exp(-beta * vmath.log(norm))
            d_x[i], pull[i] = direct, direct / norm
    for channel in range(len(image)):
        _window_products(pulls[sample], image, channel, reach, start, sums)
        x, d_x = image[channel, start:], out[sample, channel, start:]
        for i in range(len(sums)):
            d_x[i] -= (beta + beta) * weight * x[i] * sums[i]


@kernel
def _gradient(
    grad: Array, data: Array, pulls: Array, out: Array, reach: int, constants: Array
) -> None:
    tasks, arguments = len(data) * -(-data.shape[2] // _STRIP), (grad, data, pulls, out)
    parallel_for(_gradient_strip, tasks, (*arguments, reach, constants), work=24 * data.size)


@register("LRN")
class LRN(ArrayOp):
    """`x * (knorm + alpha / nsize * s) ** -beta`, for (batch, channels, height, width) data.

    `s` sums the squares in the `nsize` channels centred on x's own. Those beyond the ends count 0.

    >>> data = nd.array([1, 1, 0]).reshape((1, 3, 1, 1))
    >>> nd.LRN(data, alpha=3, beta=1, nsize=3).asnumpy().ravel().round(3).tolist()
    [0.25, 0.25, 0.0]
    """

    alpha: Annotated[float, Param("The weight of the mean square.")] = 1e-4
    beta: Annotated[float, Param("The power.")] = 0.75
    knorm: Annotated[float, Param("The constant term.")] = 2.0
    nsize: Annotated[int, Param("The channels in a window: an odd number.", min=1)]
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def validate(self) -> None:
        if self.nsize % 2 == 0:
            raise ParameterError(f"nsize should be odd, but is {self.nsize}")

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if len(data) != 4:
            raise ShapeError(f"data should be (batch, channels, height, width), but is {data}")
        return [data], [data], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        samples, channels, height, width = in_shapes[0]
        with np.errstate(over="ignore"):
            constants = np.array([self.alpha / self.nsize, self.beta, self.knorm], in_dtypes[0])
        return (samples, channels, height * width), min(self.nsize // 2, channels), constants

    def forward(self, data: Array, *, call: Call) -> Array:
        out, (shape, reach, constants) = call.output(), call.prepared
        _normalise(data.reshape(shape), out.reshape(shape), reach, constants)
        return out

    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        d_data, (shape, reach, constants) = call.gradient(), call.prepared
        arrays = grad, data, call.scratch(shape, data.dtype), d_data
        _gradient(*(array.reshape(shape) for array in arrays), reach, constants)
        return d_data

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 7, 3, 4))
        yield Sample("five channels", [data], {"nsize": 5, "alpha": 0.8, "beta": 0.6})
        yield Sample("window over both ends", [data], {"nsize": 17, "alpha": 3})
        yield Sample("even window", [data], {"nsize": 4}, raises=ParameterError)
        yield Sample("no images", [data[0]], {"nsize": 3}, raises=ShapeError)
