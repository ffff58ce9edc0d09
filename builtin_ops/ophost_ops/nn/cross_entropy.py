"""The softmax together with its loss."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    DataError,
    Param,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.common.whole_numbers import whole_numbers
from ophost_ops.nn.softmax_kernels import softmax


class _Classifier(ArrayOp):
    arguments = ("data", "label")
    non_differentiable = ("label",)
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True


@register("SoftmaxOutput", aliases=("Softmax",))
class SoftmaxOutput(_Classifier):
    """A softmax that trains on cross-entropy: its gradient is `(output - target) * grad_scale`.

    The classes are all axes but the first, or axis 1 (`multi_output`), or the last axis
    (`preserve_shape`). `label` has a class for each softmax, and only backward reads it. As in
    MXNet, a label that is no class has a target of zeros. A `label` of the data's shape is the
    target itself, and then only `grad_scale` and `out_grad` apply.

    `batch` divides the gradient by the number of labels, and `valid` by the number that differ
    from `ignore_label`, even without `use_ignore`. With `multi_output`, `null` divides it by the
    positions in a sample, and `smooth_alpha` applies, although MXNet disregards it there.
    `out_grad` does as documented, where MXNet 1.9.1 multiplies by the output instead.

    >>> x = nd.zeros((1, 2))
    >>> x.attach_grad()
    >>> with autograd.record():
    ...     out = nd.SoftmaxOutput(x, nd.array([1]))
    >>> out.backward()
    >>> out.asnumpy().tolist(), x.grad.asnumpy().tolist()
    ([[0.5, 0.5]], [[0.5, -0.5]])
    """

    grad_scale: Annotated[float, Param("The factor of the gradient.")] = 1.0
    ignore_label: Annotated[float, Param("The label that marks padding.")] = -1.0
    multi_output: Annotated[bool, Param("A softmax over axis 1 at each position.")] = False
    use_ignore: Annotated[bool, Param("No gradient where the label is `ignore_label`.")] = False
    preserve_shape: Annotated[bool, Param("A softmax over the last axis.")] = False
    normalization: Annotated[
        Literal["batch", "null", "valid"], Param("What the gradient is divided by.")
    ] = "null"
    out_grad: Annotated[bool, Param("Multiply the gradient by the incoming one.")] = False
    smooth_alpha: Annotated[
        float, Param("The share of the target that is spread over the other classes.", min=0, max=1)
    ] = 0.0

    @property
    def need_top_grad(self) -> bool:  # type: ignore[override]
        return self.out_grad

    @property
    def backward_needs(self) -> Sequence[str]:
        return ("output", "label")

    def _layout(self, data: Shape) -> tuple[int, int, int]:
        """The data as (samples, classes, positions)."""
        if self.multi_output:
            return data[0], data[1], math.prod(data[2:])
        first = len(data) - 1 if self.preserve_shape else 1
        return math.prod(data[:first]), math.prod(data[first:]), 1

    def infer_shape(self, in_shape: Any) -> Any:
        data, label = in_shape
        if len(data) < 2:
            raise ShapeError(f"data should have a batch axis and a class axis, but is {data}")
        samples, _, positions = self._layout(data)
        if self.multi_output:
            forms = [(samples, positions), (samples, *data[2:]), (samples, 1, *data[2:])]
        else:
            forms = [data[:-1], (samples,)]
        return [data, label if label in (*forms, data) else forms[0]], [data], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        return self._layout(in_shapes[0])

    def forward(self, data: Array, label: Array, *, call: Call) -> Array:
        out = call.output()
        softmax(data.reshape(call.prepared), out.reshape(call.prepared), axis=1)
        return out

    def backward(self, *arrays: Array, call: Call) -> Any:
        *incoming, output, label = arrays
        d_data = call.gradient()
        with np.errstate(all="ignore"):
            if label.shape == output.shape:
                np.subtract(output, label, out=d_data)
                d_data *= self.grad_scale
            else:
                self._fill_from_classes(d_data.reshape(call.prepared), output, label)
            if incoming:
                d_data *= incoming[0]
        return d_data, None

    def _fill_from_classes(self, d_data: Array, output: Array, label: Array) -> None:
        samples, classes, positions = d_data.shape
        if label.size != samples * positions:
            raise ShapeError(
                f"label {label.shape} should have one class for each of the {samples} samples of "
                f"data {output.shape}. For a softmax over the last axis, set preserve_shape."
            )
        ids = np.trunc(label, dtype=np.float64).reshape(samples, positions)
        is_ignored = ids == np.trunc(self.ignore_label)
        count = label.size if self.normalization == "batch" else positions
        if self.normalization == "valid":
            count = label.size - int(np.count_nonzero(is_ignored))
        # The factor is a float32 in every dtype, as in MXNet.
        scale = float(np.float32(self.grad_scale / max(count, 1)))
        spread = self.smooth_alpha / max(classes - 1, 1)

        np.multiply(output.reshape(d_data.shape), scale, out=d_data)
        if spread:
            d_data -= spread * scale
        rows, columns = np.nonzero((ids >= 0) & (ids < classes))
        hits = rows, ids[rows, columns].astype(np.intp), columns
        d_data[hits] -= (1 - self.smooth_alpha - spread) * scale
        if self.use_ignore:
            d_data.swapaxes(1, 2)[is_ignored] = 0

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        def sample(name: str, data: Array, label: Array, target: Array, **params: Any) -> Sample:
            axis = -1 if params.get("preserve_shape") else 1
            return Sample(
                name, [data, label], params, loss=lambda x, _: target * _surprise(x, axis)
            )

        cube, labels = rng.normal(size=(2, 3, 4)), np.array([[0, 2, 1, 1], [2, 1, 0, 2]])
        hot = np.eye(3)[labels]
        flat, soft = cube[0].T, rng.dirichlet(np.ones(3), 4)
        yield sample("classes", flat, labels[0], hot[0] / 2, grad_scale=2, normalization="batch")
        yield sample("smoothed", flat, labels[0], 0.7 * hot[0] + 0.1, smooth_alpha=0.2)
        yield sample("probabilities", flat, soft, soft)
        yield sample("last axis", cube.swapaxes(1, 2), labels, hot, preserve_shape=True)
        yield sample("positions", cube, labels, hot.swapaxes(1, 2) / 4, multi_output=True)
        padded = {"use_ignore": True, "ignore_label": 2, "normalization": "valid"}
        target = (hot * [1, 1, 0]).swapaxes(1, 2) / 5
        yield sample("padding", cube, labels, target, multi_output=True, **padded)
        reason = "the product with the incoming gradient is no function's gradient"
        yield Sample("weighted", [flat, labels[0]], {"out_grad": True}, skip_gradient=reason)
        yield Sample("too few labels", [flat, labels[0, :3]], raises=ShapeError)


def _surprise(data: Array, axis: int) -> Any:
    return np.logaddexp.reduce(data, axis, keepdims=True) - data


@register("softmax_cross_entropy")
class SoftmaxCrossEntropy(_Classifier):
    """The sum over a batch of `-log(softmax(data)[label])`, for (batch, classes) data.

    MXNet caps each term at 18.4; this does not. A label that is no class is an error.

    >>> nd.softmax_cross_entropy(nd.array([[0, -100]]), nd.array([1])).asnumpy().tolist()
    [100.0]
    """

    hidden_outputs = ("logs",)

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if len(data) != 2:
            raise ShapeError(f"data should be (batch, classes), but is {data}")
        return [data, data[:1]], [(1,), data], []

    def forward(self, data: Array, label: Array, *, call: Call) -> Any:
        hits = _places(label, data.shape[1])
        logs = softmax(data, call.output(1), log=True)
        with np.errstate(all="ignore"):
            return 0 - logs[hits].sum(keepdims=True), logs

    def backward(self, grad: Array, label: Array, logs: Array, *, call: Call) -> Any:
        with np.errstate(all="ignore"):
            d_data = np.exp(logs, out=call.gradient())
            d_data[_places(label, logs.shape[1])] -= 1
            d_data *= grad[0]
        return d_data, None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, label = rng.normal(size=(3, 5)), np.array([4, 0, 4])
        yield Sample("batch", [data, label])
        yield Sample("no such class", [data, label + 1], raises=DataError)


def _places(label: Array, classes: int) -> tuple[Array, Array]:
    return np.arange(len(label)), whole_numbers("label", label, 0, classes - 1)
