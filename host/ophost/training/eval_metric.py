"""The base class of evaluation metrics, and ways to make one from names, functions and lists."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ophost.array.ndarray import NDArray
from ophost.errors import ContractError, InputError, ShapeError
from ophost.runtime.dtypes import Array
from ophost.training.catalogue import Catalogue

Names = Sequence[str] | None


def check_label_shapes(
    labels: Any, preds: Any, wrap: bool = False, shape: bool = False
) -> tuple[Any, Any]:
    """Insist on equal lengths, or equal shapes. With `wrap`, lone arrays are put in lists."""
    if wrap:
        labels, preds = _listed(labels), _listed(preds)
    sizes = (labels.shape, preds.shape) if shape else (len(labels), len(preds))
    if sizes[0] != sizes[1]:
        raise ShapeError(f"the labels and the predictions do not match: {sizes[0]} and {sizes[1]}")
    return labels, preds


def _listed(arrays: Any) -> Any:
    return [arrays] if hasattr(arrays, "shape") else arrays


def as_numpy(arrays: Any) -> list[Array]:
    """One array or a list of them, as a list of NumPy arrays."""
    return [x.asnumpy() if isinstance(x, NDArray) else x for x in _listed(arrays)]


def _picked(arrays: Mapping[str, Any], names: Names) -> list[Any]:
    if names is None:
        return list(arrays.values())
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"the metric reads {', '.join(missing)}, but gets {', '.join(arrays)}")
    return [arrays[name] for name in names]


def _pairs(name: Any, value: Any) -> list[tuple[Any, Any]]:
    names, values = (x if isinstance(x, list | tuple) else [x] for x in (name, value))
    return list(zip(names, values, strict=False))


class EvalMetric:
    """A running mean. A subclass's `update` adds to `sum_metric` and `num_inst`.

    `output_names` and `label_names` choose what a Module passes to it. With
    `has_global_stats=True` it also adds to `global_sum_metric` and `global_num_inst`, which
    `reset_local` keeps.
    """

    # Defaults, as subclasses do not always call __init__ or the base's reset.
    output_names: Names = None
    label_names: Names = None
    _has_global_stats = False
    global_sum_metric: Any = 0.0
    global_num_inst: Any = 0

    def __init__(
        self, name: Any, output_names: Names = None, label_names: Names = None, **kwargs: Any
    ) -> None:
        self.name: Any = str(name)
        self.output_names, self.label_names = output_names, label_names
        self._has_global_stats = kwargs.pop("has_global_stats", False)
        self._kwargs = kwargs
        self.reset()

    def __str__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"

    def get_config(self) -> dict[str, Any]:
        """The settings from which `create` makes an equal metric."""
        names = {"output_names": self.output_names, "label_names": self.label_names}
        return {**self._kwargs, "metric": type(self).__name__, "name": self.name, **names}

    def update(self, labels: Any, preds: Any) -> None:
        raise ContractError(f"{type(self).__name__} defines no update")

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        """`update` with those of the named arrays that this metric reads."""
        self.update(_picked(label, self.label_names), _picked(pred, self.output_names))

    def _add(self, total: float, count: int) -> None:
        self.sum_metric += total
        self.num_inst += count
        self.global_sum_metric += total
        self.global_num_inst += count

    def reset(self) -> None:
        self.sum_metric: Any = 0.0
        self.num_inst: Any = 0
        self.global_sum_metric, self.global_num_inst = 0.0, 0

    def reset_local(self) -> None:
        """Start the mean again, but keep the global one."""
        kept = self.global_sum_metric, self.global_num_inst
        self.reset()
        self.global_sum_metric, self.global_num_inst = kept

    def _value(self, total: Any, count: Any) -> Any:
        return total / count if count else math.nan

    def get(self) -> tuple[Any, Any]:
        """The name and the mean so far, which is NaN before any update."""
        return self.name, self._value(self.sum_metric, self.num_inst)

    def get_global(self) -> tuple[Any, Any]:
        """As `get`, since the last `reset`, if the metric keeps global sums."""
        if self._has_global_stats and self.global_num_inst:
            return self.name, self._value(self.global_sum_metric, self.global_num_inst)
        return self.get()

    def get_name_value(self) -> list[tuple[Any, Any]]:
        return _pairs(*self.get())

    def get_global_name_value(self) -> list[tuple[Any, Any]]:
        return _pairs(*self.get_global())


_catalogue = Catalogue(EvalMetric, "metric")
register, alias = _catalogue.register, _catalogue.alias


def create(metric: Any, *args: Any, **kwargs: Any) -> Any:
    """A metric from a name, a function of a label and a prediction, a config, or a list of such."""
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric([create(each, *args, **kwargs) for each in metric])
    if callable(metric) and not isinstance(metric, EvalMetric | type):
        return CustomMetric(metric, *args, **kwargs)
    return _catalogue.create(metric, *args, **kwargs)


@register
@alias("composite")
class CompositeEvalMetric(EvalMetric):
    """Several metrics at once. `get` gives a list of names and a list of values."""

    def __init__(
        self,
        metrics: Iterable[Any] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.metrics: list[Any] = []  # for the reset in __init__, which must spare the members
        super().__init__(name, output_names, label_names)
        self.metrics = [create(each) for each in metrics or ()]

    def add(self, metric: Any) -> None:
        self.metrics.append(create(metric))

    def get_metric(self, index: int) -> Any:
        return self.metrics[index]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"metrics": [each.get_config() for each in self.metrics]}

    def update(self, labels: Any, preds: Any) -> None:
        for each in self.metrics:
            each.update(labels, preds)

    def update_dict(self, labels: Mapping[str, Any], preds: Mapping[str, Any]) -> None:
        labels, preds = (
            dict(zip(arrays if names is None else names, _picked(arrays, names), strict=True))
            for arrays, names in ((labels, self.label_names), (preds, self.output_names))
        )
        for each in self.metrics:
            each.update_dict(labels, preds)

    def reset(self) -> None:
        for each in self.metrics:
            each.reset()

    def reset_local(self) -> None:
        for each in self.metrics:
            each.reset_local()

    def get(self) -> tuple[Any, Any]:
        return _columns(each.get_name_value() for each in self.metrics)

    def get_global(self) -> tuple[Any, Any]:
        return _columns(each.get_global_name_value() for each in self.metrics)


def _columns(groups: Iterable[list[tuple[Any, Any]]]) -> tuple[list[Any], list[Any]]:
    pairs = [pair for group in groups for pair in group]
    return [name for name, _ in pairs], [value for _, value in pairs]


@register
class CustomMetric(EvalMetric):
    """The mean of `feval(label, pred)` on NumPy arrays: a number a batch, or a sum and a count."""

    def __init__(
        self,
        feval: Callable[[Array, Array], Any],
        name: str | None = None,
        allow_extra_outputs: bool = False,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        if name is None:
            name = getattr(feval, "__name__", type(feval).__name__)
            name = f"custom({name})" if "<" in name else name
        super().__init__(name, output_names, label_names, has_global_stats=True)
        self._feval, self._allow_extra_outputs = feval, allow_extra_outputs

    def update(self, labels: Any, preds: Any) -> None:
        if not self._allow_extra_outputs:
            check_label_shapes(labels, preds, wrap=True)
        for label, pred in zip(as_numpy(labels), as_numpy(preds), strict=False):
            result = self._feval(label, pred)
            self._add(*(result if isinstance(result, tuple) else (result, 1)))
