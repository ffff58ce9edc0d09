"""softmax, log_softmax, softmin and SoftmaxActivation."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.nn.softmax_kernels import softmax, softmax_gradient
from ophost_ops.tensor.base import axis_of


class _SoftmaxFamily(ArrayOp):
    axis: Annotated[int, Param("The axis of the classes.")] = -1
    temperature: Annotated[float | None, Param("The data are divided by this first.")] = None
    dtype: Annotated[DType | None, Param("The output's dtype; the data's by default.")] = None
    use_length: Annotated[bool | None, Param("Take the input `length`.")] = False

    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True
    _sign = 1.0
    _log = False

    def refine_shapes(self, in_shape: list[Any], out_shape: list[Any]) -> Any:
        return [out_shape[0], *in_shape[1:]], in_shape[:1]

    def validate(self) -> None:
        if self.temperature is not None and not 0 < abs(self.temperature) < math.inf:
            raise ParameterError(
                f"temperature should be finite and not 0, but is {self.temperature}"
            )
        if self.dtype is not None and self.dtype.kind != "f":
            raise ParameterError(f"dtype should be a floating-point type, but is {self.dtype}")
        if self.use_length and "length" not in self.arguments:
            raise ParameterError("use_length should be false: only softmax takes a length")

    def list_arguments(self) -> list[str]:
        return ["data", "length"] if self.use_length else ["data"]

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        axis = axis_of(self.axis, len(data))
        length = data[:axis] + data[axis + 1 :] or (1,)
        return [data, length][: len(in_shape)], [data], []

    def infer_type(self, in_type: Any) -> Any:
        inputs, outputs, _ = super().infer_type(in_type)
        inputs = [np.int32 if each is None else each for each in inputs]
        return inputs, outputs if self.dtype is None else [self.dtype], []

    def _apply(
        self, function: Callable[..., Array], sources: list[Array], out: Array, length: Array | None
    ) -> Array:
        """Call `softmax` or `softmax_gradient`, in the wider of the two dtypes."""
        if length is not None:
            length = np.fmin(np.fmax(length, 0, dtype=float), out.shape[self.axis])
            length = length.astype(np.intp).ravel()
        options = self.axis, self._sign / (self.temperature or 1.0), self._log, length
        if sources[0].dtype == out.dtype:
            return function(*sources, out, *options)
        wide = np.result_type(sources[0], out)
        sources = [each.astype(wide, copy=False) for each in sources]
        with np.errstate(over="ignore"):
            out[...] = function(*sources, np.empty(out.shape, wide), *options)
        return out

    def forward(self, data: Array, *, call: Call) -> Array:
        return self._apply(softmax, [data], call.output(), None)

    def backward(self, grad: Array, output: Array, *, call: Call) -> Any:
        return self._apply(softmax_gradient, [grad, output], call.gradient(), None)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 5))
        yield Sample("last axis", [data])
        yield Sample("middle axis, temperature", [data], {"axis": 1, "temperature": 2.5})
        yield Sample("wider output", [data.astype(np.float32)], {"dtype": "float64"})
        yield Sample("no such axis", [data], {"axis": 3}, raises=ParameterError)
        yield Sample("no temperature", [data], {"temperature": 0}, raises=ParameterError)


@register("softmax")
class Softmax(_SoftmaxFamily):
    """`exp(data / temperature)`, scaled to sum to 1 along `axis`.

    With `use_length`, `length` has the data's shape without `axis`. Only that many classes take
    part, and the others give 0. A row with NaN or +inf, or of nothing but -inf, gives NaN.

    >>> nd.softmax(nd.array([[1, 1, 9]]), nd.array([2]), use_length=True).asnumpy().tolist()
    [[0.5, 0.5, 0.0]]
    """

    arguments = ("data", "length")
    non_differentiable = ("length",)

    def forward(self, data: Array, length: Array | None = None, *, call: Call) -> Array:
        return self._apply(softmax, [data], call.output(), length)

    def backward(
        self, grad: Array, output: Array, length: Array | None = None, *, call: Call
    ) -> Any:
        return self._apply(softmax_gradient, [grad, output], call.gradient(), length), None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield from super().samples(rng)
        data, masked = rng.normal(size=(2, 3, 5)), {"use_length": True}
        length = np.array([[0, 2, 5], [9, 1, -1]])
        yield Sample("lengths", [data, length], masked)
        yield Sample("lengths, middle axis", [data.swapaxes(1, 2), length], masked | {"axis": 1})
        yield Sample("wrong lengths", [data, length.T], masked, raises=ShapeError)


@register("log_softmax")
class LogSoftmax(_SoftmaxFamily):
    """The logarithm of `softmax`, which stays finite where the softmax itself underflows.

    >>> nd.log_softmax(nd.array([0, -500])).asnumpy().tolist()
    [0.0, -500.0]
    """

    _log = True


@register("softmin")
class Softmin(_SoftmaxFamily):
    """The `softmax` of `-data`.

    >>> nd.softmin(nd.array([0, 500])).asnumpy().tolist()
    [1.0, 0.0]
    """

    _sign = -1.0


@register("SoftmaxActivation")
class SoftmaxActivation(ArrayOp):
    """The softmax of each sample as a whole, or over the channels at each of its positions.

    Above two axes, MXNet's `instance` mode normalises the last axis alone, against both its
    documentation and its own gradient. This one follows the documentation.

    >>> nd.SoftmaxActivation(nd.ones((1, 2, 2))).asnumpy().tolist()
    [[[0.25, 0.25], [0.25, 0.25]]]
    """

    mode: Annotated[
        Literal["instance", "channel"], Param("Normalise all axes but the first, or axis 1 alone.")
    ] = "instance"
    same_shape = True
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def infer_shape(self, in_shape: Any) -> Any:
        if self.mode == "channel" and len(in_shape[0]) < 3:
            raise ShapeError(f"in channel mode data should have 3 axes or more, not {in_shape[0]}")
        return in_shape, in_shape, []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Shape:
        """A shape for the data in which axis 1 is the one to normalise."""
        shape = in_shapes[0]
        if self.mode == "channel":
            return shape
        return (1, *shape) if len(shape) == 1 else (shape[0], math.prod(shape[1:]))

    def forward(self, data: Array, *, call: Call) -> Array:
        out = call.output()
        softmax(data.reshape(call.prepared), out.reshape(call.prepared), axis=1)
        return out

    def backward(self, grad: Array, output: Array, *, call: Call) -> Array:
        out, shape = call.gradient(), call.prepared
        softmax_gradient(grad.reshape(shape), output.reshape(shape), out.reshape(shape), axis=1)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 5))
        yield Sample("instance", [data])
        yield Sample("channel", [data], {"mode": "channel"})
        yield Sample("no positions", [data[0]], {"mode": "channel"}, raises=ShapeError)
