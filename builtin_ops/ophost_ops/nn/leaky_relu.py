"""The rectifiers that let something through below zero."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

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

_BLOCK = 8192
_SHORT_RUN = 64  # fewer elements in a row with one slope do not pay for a vector loop
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ROOT_HALF, _NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


@kernel
def _leak_block(
    block: int, data: Array, values: Array, slopes: Array, run: int, out: Array
) -> None:
    start, end = block * _BLOCK, min((block + 1) * _BLOCK, data.size)
    while start < end:
        index = start // run % len(slopes)
        stop = min(end, start + (len(slopes) - index if run == 1 else run - start % run))
        x, v, y, own = data[start:stop], values[start:], out[start:], slopes[index:]
        if run == 1:
            for i in range(len(x)):
                value, slope = v[i], own[i]
                y[i] = value if x[i] > 0 else value * slope
        else:
            slope = own[0]
            for i in range(len(x)):
                value = v[i]
                y[i] = value if x[i] > 0 else value * slope
        start = stop


@kernel
def _leak(data: Array, values: Array, slopes: Array, run: int, out: Array) -> None:
    """Scale `values` where `data` is not positive. Slopes take turns, `run` elements each."""
    arguments = (data, values, slopes, run, out)
    parallel_for(_leak_block, -(-data.size // _BLOCK), arguments, work=data.size)


@kernel(fastmath={"reassoc", "contract"})
def _slope_gradients_block(block: int, step: int, grad: Array, data: Array, out: Array) -> None:
    zero = data.dtype.type(0)
    for plane in range(block * step, min((block + 1) * step, len(data))):
        g, x, total = grad[plane], data[plane], 0.0
        for i in range(len(x)):
            term = g[i] * x[i]
            total += zero if x[i] > 0 else term
        out[plane] = total


@kernel
def _slope_gradients(grad: Array, data: Array, out: Array) -> None:
    step = 1 + _BLOCK // max(data.shape[1], 1)
    arguments = (step, grad, data, out)
    parallel_for(_slope_gradients_block, -(-len(data) // step), arguments, work=data.size)


@kernel(fastmath={"contract"})
def _curve_block(block: int, data: Array, out: Array, is_gelu: bool, up: Any, down: Any) -> None:
    x, y = data[block * _BLOCK : (block + 1) * _BLOCK], out[block * _BLOCK :]
    number = data.dtype.type
    half, one = number(0.5), number(1)
    if is_gelu:
        for i in range(len(x)):
            y[i] = half * x[i] * (one + vmath.erf(x[i] * number(_ROOT_HALF)))
    else:
        for i in range(len(x)):
            t = vmath.tanh(half * x[i])  # gives exp(x) - 1 without cancellation near zero
            below = down * (t + t) / (one - t)
            y[i] = up * x[i] if x[i] > 0 else below


@kernel
def _curve(data: Array, out: Array, is_gelu: bool, up: Any, down: Any) -> None:
    arguments = (data, out, is_gelu, up, down)
    parallel_for(_curve_block, -(-data.size // _BLOCK), arguments, work=8 * data.size)


@kernel(fastmath={"contract"})
def _curve_gradient_block(
    block: int, grad: Array, data: Array, out: Array, is_gelu: bool, up: Any, down: Any
) -> None:
    start = block * _BLOCK
    g, x, y = grad[start : start + _BLOCK], data[start:], out[start:]
    number = data.dtype.type
    half = number(0.5)
    if is_gelu:
        for i in range(len(g)):
            mass = half + half * vmath.erf(x[i] * number(_ROOT_HALF))
            density = number(_NORMAL_PEAK) * vmath.exp(-half * x[i] * x[i])
            y[i] = g[i] * (mass + x[i] * density)
    else:
        for i in range(len(g)):
            below = down * vmath.exp(x[i])
            y[i] = g[i] * (up if x[i] > 0 else below)


@kernel
def _curve_gradient(
    grad: Array, data: Array, out: Array, is_gelu: bool, up: Any, down: Any
) -> None:
    arguments = (grad, data, out, is_gelu, up, down)
    parallel_for(_curve_gradient_block, -(-data.size // _BLOCK), arguments, work=8 * data.size)


def _planes(shape: Sequence[int]) -> tuple[int, int, int]:
    """Samples, channels and the elements of one channel. A vector is one sample."""
    samples, channels, *rest = shape if len(shape) > 1 else (1, *shape)
    return samples, channels, math.prod(rest)


@register("LeakyReLU")
class LeakyReLU(ArrayOp):
    """An activation that is not flat below zero.

    - leaky: `x` above zero, and otherwise `slope * x`.
    - prelu: the same with learnt slopes `gamma`: one in all, one for each channel (axis 1), or a
      matrix that broadcasts to (samples, channels).
    - rrelu: the same with a random slope for each element in training, and their mean otherwise.
      As in MXNet there is a second output, `mask`: the factor that each element was given.
    - elu: `x` above zero, and otherwise `slope * (exp(x) - 1)`.
    - selu: 1.0507 times an elu of slope 1.6733. MXNet's gradient below zero is wrong; this is not.
    - gelu: `x * (1 + erf(x / sqrt(2))) / 2`.

    >>> nd.LeakyReLU(nd.array([-4, 3])).asnumpy().tolist()
    [-1.0, 3.0]
    >>> nd.LeakyReLU(nd.array([[-1, -1]]), nd.array([2, 3]), act_type="prelu").asnumpy().tolist()
    [[-2.0, -3.0]]
    """

    act_type: Annotated[
        Literal["elu", "gelu", "leaky", "prelu", "rrelu", "selu"], Param("The function.")
    ] = "leaky"
    slope: Annotated[float, Param("The factor below zero, for leaky and elu.")] = 0.25
    lower_bound: Annotated[float, Param("The least random slope, for rrelu.")] = 0.125
    upper_bound: Annotated[float, Param("The greatest random slope, for rrelu.")] = 0.334
    arguments = ("data", "gamma")
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    @property
    def outputs(self) -> Sequence[str]:
        return ("output", "mask") if self.act_type == "rrelu" else ("output",)

    @property
    def backward_needs(self) -> Sequence[str]:
        return ("data", "mask" if self.act_type == "rrelu" else "gamma")

    def list_arguments(self) -> list[str]:
        return ["data", "gamma"] if self.act_type == "prelu" else ["data"]

    def validate(self) -> None:
        if self.act_type == "rrelu" and not self.lower_bound <= self.upper_bound:
            raise ParameterError(
                f"lower_bound should be at most upper_bound, {self.upper_bound}, "
                f"but is {self.lower_bound}"
            )

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if self.act_type != "prelu":
            return [data], [data] * len(self.outputs), []
        samples, channels, _ = _planes(data)
        forms = [(1,), (1, 1), (1, channels), (samples, 1), (samples, channels)]
        return [data, in_shape[1] if in_shape[1] in forms else (channels,)], [data], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        """The factors above and below zero."""
        is_selu = self.act_type == "selu"
        factors = (_SELU_SCALE, _SELU_SCALE * _SELU_ALPHA) if is_selu else (1, self.slope)
        with np.errstate(over="ignore"):
            return np.array(factors, in_dtypes[0])

    def forward(self, data: Array, gamma: Array | None, *, call: Call) -> Any:
        out = call.output()
        if self.act_type == "rrelu":
            mask = self._draw_mask(data, call)
            return self._scale(data, data, mask, out, call), mask
        if self.act_type in ("leaky", "prelu"):
            return self._scale(data, data, gamma, out, call)
        _curve(data.ravel(), out.ravel(), self.act_type == "gelu", *call.prepared)
        return out

    def backward(self, grad: Array, *arrays: Array, call: Call) -> Any:
        data, slopes = arrays[-2:]  # before them comes the gradient of rrelu's mask
        d_data = call.gradient()
        if self.act_type in ("elu", "selu", "gelu"):
            is_gelu = self.act_type == "gelu"
            _curve_gradient(grad.ravel(), data.ravel(), d_data.ravel(), is_gelu, *call.prepared)
        else:
            self._scale(data, grad, slopes, d_data, call)
        wants_gamma = self.act_type == "prelu" and call.wants(1)
        return d_data, _gamma_gradient(grad, data, slopes, call) if wants_gamma else None

    def _scale(self, data: Array, values: Array, slopes: Any, out: Array, call: Call) -> Array:
        if slopes is None:
            slopes = call.prepared[1:]
        if slopes.size == 1:
            run = data.size
        elif self.act_type == "rrelu":
            run = 1
        else:
            samples, channels, run = _planes(data.shape)
            if slopes.ndim == 2:
                slopes = np.broadcast_to(slopes, (samples, channels))
            if 1 < run < _SHORT_RUN:
                slopes, run = slopes.repeat(run), 1
        slopes = slopes.ravel()
        slopes.setflags(write=False)  # or the kernel would be compiled for both kinds
        _leak(data.ravel(), values.ravel(), slopes, run, out.ravel())
        return out

    def _draw_mask(self, data: Array, call: Call) -> Array:
        mask, spread = call.output(1), self.upper_bound - self.lower_bound
        draws = call.rng.random(data.shape, np.float32) if call.is_train else 0.5
        with np.errstate(all="ignore"):
            np.multiply(draws, spread, out=mask)
            mask += self.lower_bound
        np.putmask(mask, data > 0, 1)
        return mask

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, prelu = rng.normal(size=(2, 3, 5)), {"act_type": "prelu"}
        for act_type in ("leaky", "elu", "selu", "gelu", "rrelu"):
            yield Sample(act_type, [data], {"act_type": act_type, "slope": -0.3})
        for shape in ((3,), (1,), (2, 3), (2, 1)):
            yield Sample(f"gamma of {shape}", [data, rng.normal(size=shape)], prelu)
        yield Sample("long planes", [rng.normal(size=(2, 3, 67)), rng.normal(size=3)], prelu)
        yield Sample("vector", list(rng.normal(size=(2, 4))), prelu)
        yield Sample("wrong gamma", [data, np.ones(5)], prelu, raises=ShapeError)
        crossed = {"act_type": "rrelu", "lower_bound": 0.5}
        yield Sample("bounds crossed", [data], crossed, raises=ParameterError)


def _gamma_gradient(grad: Array, data: Array, gamma: Array, call: Call) -> Array:
    samples, channels, run = _planes(data.shape)
    sums, rows = call.scratch((samples, channels), np.float64), (samples * channels, run)
    _slope_gradients(grad.reshape(rows), data.reshape(rows), sums.ravel())
    shared = tuple(axis for axis, n in enumerate((1, *gamma.shape)[-2:]) if n == 1)
    with np.errstate(all="ignore"):
        return np.reshape(sums.sum(axis=shared), gamma.shape).astype(gamma.dtype)
