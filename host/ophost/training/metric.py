"""Evaluation metrics. Each is a mean over examples, however they are split into batches."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy  # `np` is one of this module's functions

from ophost.errors import BoundsError, ParameterError, ShapeError, UnsupportedError
from ophost.runtime.dtypes import Array
from ophost.training.eval_metric import (
    CompositeEvalMetric,
    CustomMetric,
    EvalMetric,
    Names,
    alias,
    as_numpy,
    check_label_shapes,
    create,
    register,
)

__all__ = [
    "F1",
    "MAE",
    "MSE",
    "RMSE",
    "Accuracy",
    "CompositeEvalMetric",
    "CrossEntropy",
    "CustomMetric",
    "EvalMetric",
    "Loss",
    "NegativeLogLikelihood",
    "Perplexity",
    "TopKAccuracy",
    "alias",
    "check_label_shapes",
    "create",
    "np",
    "register",
]


def np(
    numpy_feval: Callable[[Array, Array], Any],
    name: str | None = None,
    allow_extra_outputs: bool = False,
) -> CustomMetric:
    """A metric from a function of a label and a prediction, as NumPy arrays."""
    return CustomMetric(numpy_feval, name, allow_extra_outputs)


class _Paired(EvalMetric):
    """Compares each output with one label. A subclass's `_measure` gives a sum and a count."""

    def __init__(self, name: str, output_names: Names, label_names: Names, **config: Any) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True, **config)

    def _measure(self, label: Array, pred: Array) -> tuple[float, int]:
        raise NotImplementedError

    def update(self, labels: Any, preds: Any) -> None:
        labels, preds = as_numpy(labels), as_numpy(preds)
        if len(labels) != len(preds):
            raise ShapeError(
                f"{self.name} needs one label for each output, but gets {len(labels)} for "
                f"{len(preds)}. Choose them with output_names and label_names."
            )
        for label, pred in zip(labels, preds, strict=True):
            self._add(*self._measure(numpy.asarray(label), numpy.asarray(pred)))


def _mismatch(label: Array, pred: Array) -> ShapeError:
    return ShapeError(f"labels of shape {label.shape} do not fit predictions of shape {pred.shape}")


def _rows(label: Array, pred: Array, axis: int) -> tuple[Array, Array]:
    """Each example's class, and its row of scores."""
    if label.size * pred.shape[axis] != pred.size:
        raise _mismatch(label, pred)
    scores = pred if axis == -1 else numpy.moveaxis(pred, axis, -1)
    return label.ravel(), scores.reshape(label.size, pred.shape[axis])


def _chances(classes: Array, scores: Array) -> Array:
    """The score of each example's own class."""
    if classes.size and not 0 <= classes.min() <= classes.max() < scores.shape[1]:
        raise BoundsError(
            f"labels should be from 0 to {scores.shape[1] - 1}, but go from {classes.min()} to "
            f"{classes.max()}"
        )
    return scores[numpy.arange(len(classes)), classes.astype(numpy.intp)].astype(float)


@register
@alias("acc")
class Accuracy(_Paired):
    """The share of right classes. A prediction is scores along `axis`, or else classes."""

    def __init__(
        self,
        axis: int = 1,
        name: str = "accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, axis=axis)
        self.axis = axis

    def _measure(self, label: Array, pred: Array) -> tuple[float, int]:
        are_classes = pred.shape == label.shape or pred.ndim == 1
        classes = pred.astype(numpy.intp) if are_classes else pred.argmax(self.axis)
        if classes.size != label.size:
            raise _mismatch(label, pred)
        hits = classes.ravel() == label.astype(numpy.intp).ravel()
        return int(numpy.count_nonzero(hits)), label.size


@register
@alias("top_k_accuracy", "top_k_acc")
class TopKAccuracy(_Paired):
    """The share of examples whose class has one of the `top_k` highest scores."""

    def __init__(
        self,
        top_k: int = 1,
        name: str = "top_k_accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        if top_k < 1:
            raise ParameterError(f"top_k should be at least 1, but is {top_k}")
        name = f"{name.removesuffix(f'_{top_k}')}_{top_k}"
        super().__init__(name, output_names, label_names, top_k=top_k)
        self.top_k = top_k

    def _measure(self, label: Array, pred: Array) -> tuple[float, int]:
        classes, scores = _rows(label, pred, -1)
        kept = min(self.top_k, scores.shape[1])
        best = numpy.argpartition(scores, -kept)[:, -kept:]
        return int(numpy.count_nonzero(best == classes[:, None])), label.size


@register
class F1(_Paired):
    """The harmonic mean of precision and recall, for the classes 0 and 1.

    average: "macro" gives the mean of the batches' scores, and "micro" the score of all examples.
    """

    def __init__(
        self,
        name: str = "f1",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        if average not in ("macro", "micro"):
            raise ParameterError(f"average should be 'macro' or 'micro', but is {average!r}")
        super().__init__(name, output_names, label_names, average=average)
        self.average = average

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        """The sum is the score's numerator and its denominator."""
        classes, scores = _rows(label, pred, -1)
        if not numpy.isin(classes, (0, 1)).all():
            raise BoundsError(f"{self.name} needs labels of 0 or 1, but gets {numpy.unique(label)}")
        actual, predicted = classes == 1, scores.argmax(1) == 1
        hits, positives = 2 * (actual & predicted).sum(), actual.sum() + predicted.sum()
        fraction = (hits / max(positives, 1), 1) if self.average == "macro" else (hits, positives)
        return numpy.array(fraction, float), label.size

    def _value(self, total: Any, count: Any) -> Any:
        return float(total[0] / max(total[1], 1)) if count else math.nan


@register
@alias("ce")
class CrossEntropy(_Paired):
    """The mean of `-log(p + eps)`, where `p` is the predicted probability of the right class."""

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "cross-entropy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, eps=eps)
        self.eps = eps

    def _measure(self, label: Array, pred: Array) -> tuple[float, int]:
        return -float(numpy.log(_chances(*_rows(label, pred, 1)) + self.eps).sum()), label.size


@register
@alias("nll_loss")
class NegativeLogLikelihood(CrossEntropy):
    """`CrossEntropy` under another name."""

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "nll-loss",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(eps, name, output_names, label_names)


@register
class Perplexity(_Paired):
    """The exponential of the cross-entropy, over the labels other than `ignore_label`."""

    def __init__(
        self,
        ignore_label: int | None,
        axis: int = -1,
        name: str = "perplexity",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, ignore_label=ignore_label, axis=axis)
        self.ignore_label, self.axis = ignore_label, axis

    def _measure(self, label: Array, pred: Array) -> tuple[float, int]:
        classes, scores = _rows(label, pred, self.axis)
        counted = classes != self.ignore_label
        chances = _chances(numpy.where(counted, classes, 0), scores)[counted]
        return -float(numpy.log(numpy.maximum(chances, 1e-10)).sum()), chances.size

    def _value(self, total: Any, count: Any) -> Any:
        return math.exp(super()._value(total, count))


def _errors(label: Array, pred: Array) -> Array:
    if label.size != pred.size or label.squeeze().shape != pred.squeeze().shape:
        raise _mismatch(label, pred)
    errors: Array = numpy.subtract(label.ravel(), pred.ravel(), dtype=float)
    return errors


@register
class MAE(_Paired):
    """The mean absolute error."""

    def __init__(self, name: str = "mae", output_names: Names = None, label_names: Names = None):
        super().__init__(name, output_names, label_names)

    def _measure(self, label: Array, pred: Array) -> tuple[float, int]:
        return float(abs(_errors(label, pred)).sum()), label.size


@register
class MSE(_Paired):
    """The mean squared error."""

    def __init__(self, name: str = "mse", output_names: Names = None, label_names: Names = None):
        super().__init__(name, output_names, label_names)

    def _measure(self, label: Array, pred: Array) -> tuple[float, int]:
        return float(numpy.square(_errors(label, pred)).sum()), label.size


@register
class RMSE(MSE):
    """The root of the mean squared error."""

    def __init__(self, name: str = "rmse", output_names: Names = None, label_names: Names = None):
        super().__init__(name, output_names, label_names)

    def _value(self, total: Any, count: Any) -> Any:
        return math.sqrt(super()._value(total, count))


@register
class Loss(EvalMetric):
    """The mean of all outputs' elements, for a network whose outputs are losses."""

    def __init__(self, name: str = "loss", output_names: Names = None, label_names: Names = None):
        super().__init__(name, output_names, label_names, has_global_stats=True)

    def update(self, labels: Any, preds: Any) -> None:
        for pred in as_numpy(preds):
            self._add(float(pred.sum(dtype=float)), pred.size)


def __getattr__(name: str) -> NoReturn:
    raise UnsupportedError(f"ophost does not offer metric.{name}. Subclass metric.EvalMetric.")
