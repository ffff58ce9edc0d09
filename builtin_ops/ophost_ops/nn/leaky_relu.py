"""The rectifiers that let something through below zero."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    CLibrary,
    Param,
    ParameterError,
    Sample,
    ShapeError,
    register,
)

_LIBRARIES = {
    size: CLibrary(Path(__file__).with_name(f"leaky_relu_float{8 * size}.c")) for size in (4, 8)
}
_SHORT_RUN = 64  # fewer elements in a row with one slope do not pay for a vector loop
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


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
        return self._curve(data, None, out, call)

    def backward(self, grad: Array, *arrays: Array, call: Call) -> Any:
        data, slopes = arrays[-2:]  # before them comes the gradient of rrelu's mask
        d_data = call.gradient()
        if self.act_type in ("elu", "selu", "gelu"):
            self._curve(data, grad, d_data, call)
        else:
            self._scale(data, grad, slopes, d_data, call)
        wants_gamma = self.act_type == "prelu" and call.wants(1)
        return d_data, _gamma_gradient(grad, data, slopes, call) if wants_gamma else None

    def _curve(self, data: Array, grad: Array | None, out: Array, call: Call) -> Array:
        is_gelu, factors = self.act_type == "gelu", call.prepared.tolist()
        _LIBRARIES[data.itemsize].curve(data, grad, out, data.size, is_gelu, *factors)
        return out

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
        sizes = data.size, slopes.size, run
        _LIBRARIES[data.itemsize].leak(data, values, slopes.ravel(), out, *sizes)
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
    sums = call.scratch((samples, channels), np.float64)
    _LIBRARIES[data.itemsize].slope_sums(grad, data, sums, sums.size, run)
    shared = tuple(axis for axis, n in enumerate((1, *gamma.shape)[-2:]) if n == 1)
    with np.errstate(all="ignore"):
        return np.reshape(sums.sum(axis=shared), gamma.shape).astype(gamma.dtype)
