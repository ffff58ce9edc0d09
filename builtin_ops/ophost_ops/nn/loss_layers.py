"""Heads that start a gradient by themselves, whatever gradient they are given."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import FLOATS, Array, ArrayOp, Call, Param, Sample, ShapeError, register


class _LossLayer(ArrayOp):
    need_top_grad = False
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True


@register("MakeLoss")
class MakeLoss(_LossLayer):
    """Pass the data through and treat its sum as a loss: the gradient is `grad_scale` throughout.

    `batch` divides that by the length of the first axis, at any rank, and `valid` by the number
    of elements above `valid_thresh`.

    >>> x = nd.array([3, 0])
    >>> x.attach_grad()
    >>> with autograd.record():
    ...     loss = nd.MakeLoss(x, normalization="batch")
    >>> loss.backward()
    >>> x.grad.asnumpy().tolist()
    [0.5, 0.5]
    """

    grad_scale: Annotated[float, Param("The factor of the gradient.")] = 1.0
    valid_thresh: Annotated[float, Param("Elements above this count as valid.")] = 0.0
    normalization: Annotated[
        Literal["batch", "null", "valid"], Param("What the gradient is divided by.")
    ] = "null"

    @property
    def backward_needs(self) -> tuple[str, ...]:
        return ("data",) if self.normalization == "valid" else ()

    def forward(self, data: Array) -> Array:
        return data

    def backward(self, data: Array | None = None, *, call: Call) -> Array:
        d_data = call.gradient()
        count = len(d_data) if self.normalization == "batch" else 1
        with np.errstate(over="ignore"):
            if data is not None:
                count = int(np.count_nonzero(data > self.valid_thresh))
            d_data.fill(self.grad_scale / max(count, 1))
        return d_data

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(3, 4, 5))
        yield Sample("scaled", [data], {"grad_scale": 2}, loss=lambda x: 2 * x)
        yield Sample("batch", [data], {"normalization": "batch"}, loss=lambda x: x / 3)
        valid = {"normalization": "valid", "valid_thresh": 0.5}
        yield Sample("valid", [data], valid, loss=lambda x: x / (data > 0.5).sum())


@register("make_loss")
class PlainLoss(_LossLayer):
    """Pass the data through and treat its sum as a loss. `MakeLoss` has options.

    >>> nd.make_loss(nd.array([3, 0])).asnumpy().tolist()
    [3.0, 0.0]
    """

    outputs = ("loss",)
    same_shape = True

    def forward(self, data: Array) -> Array:
        return data

    def backward(self, *, call: Call) -> Array:
        d_data = call.gradient()
        d_data.fill(1)
        return d_data

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [rng.normal(size=(3, 4))], loss=lambda x: x)


class _Regression(_LossLayer):
    grad_scale: Annotated[float, Param("The factor of the gradient.")] = 1.0
    arguments = ("data", "label")
    non_differentiable = ("label",)

    def infer_shape(self, in_shape: Any) -> Any:
        data, label = in_shape
        if label is None:
            label = data[:1] if data[1:] == (1,) else data
        elif label[0] != data[0] or math.prod(label) != math.prod(data):
            raise ShapeError(
                f"label should have the batch size and the size of data {data}, but is {label}"
            )
        return [data, label], [data], []

    def forward(self, data: Array, label: Array, *, call: Call) -> Array:
        return data

    def backward(self, output: Array, label: Array, *, call: Call) -> Any:
        label, sample_size = label.reshape(output.shape), math.prod(output.shape[1:])
        return self._slope(output, label, sample_size, call.gradient()), None

    def _slope(self, output: Array, label: Array, sample_size: int, out: Array) -> Array:
        with np.errstate(all="ignore"):
            np.subtract(output, label, out=out)
            self._to_slope(out)
            # The factor is a float32 in every dtype, as in MXNet.
            out *= np.float32(self.grad_scale / max(sample_size, 1))
        return out

    def _to_slope(self, error: Array) -> None:
        """Turn `output - label` into the slope of the loss, in place."""

    @staticmethod
    def _loss(data: Array, label: Array) -> Any:
        raise NotImplementedError

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, label = rng.normal(size=(3, 4, 5)), rng.random((3, 4, 5))
        scaled = {"grad_scale": 2}
        yield Sample("arrays", [data, label], scaled, loss=lambda x, y: cls._loss(x, y) / 10)
        column = [data[:, 0, :1], np.array([0, 1, 1])]
        yield Sample("a number each", column, loss=lambda x, y: cls._loss(x[:, 0], y))
        yield Sample("wrong label", [data, label.T], raises=ShapeError)


@register("LinearRegressionOutput")
class LinearRegressionOutput(_Regression):
    """Pass the data through, and train it on half the squared error.

    The gradient is `(data - label) * grad_scale`, divided by the size of one sample.

    >>> nd.LinearRegressionOutput(nd.array([[3]]), nd.array([1])).asnumpy().tolist()
    [[3.0]]
    """

    @staticmethod
    def _loss(data: Array, label: Array) -> Any:
        return (data - label) ** 2 / 2


@register("MAERegressionOutput")
class MAERegressionOutput(_Regression):
    """Pass the data through, and train it on the absolute error.

    The gradient is `sign(data - label) * grad_scale`, divided by the size of one sample.

    >>> nd.MAERegressionOutput(nd.array([[3]]), nd.array([1])).asnumpy().tolist()
    [[3.0]]
    """

    def _to_slope(self, error: Array) -> None:
        np.sign(error, out=error)

    @staticmethod
    def _loss(data: Array, label: Array) -> Any:
        return np.abs(data - label)


@register("LogisticRegressionOutput")
class LogisticRegressionOutput(_Regression):
    """The sigmoid of the data, trained on binary cross-entropy.

    The gradient is `(output - label) * grad_scale`, divided by the size of one sample.

    >>> nd.LogisticRegressionOutput(nd.array([[0]]), nd.array([1])).asnumpy().tolist()
    [[0.5]]
    """

    def forward(self, data: Array, label: Array, *, call: Call) -> Array:
        out = call.output()
        with np.errstate(all="ignore"):
            np.exp(np.negative(data, out=out), out=out)
            out += 1
            np.reciprocal(out, out=out)
        return out

    @staticmethod
    def _loss(data: Array, label: Array) -> Any:
        return np.logaddexp(0, data) - data * label
