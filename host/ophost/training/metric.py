"""The base class of evaluation metrics."""

import math
from typing import Any, NoReturn

from ophost.errors import ContractError, UnsupportedError

__all__ = ["EvalMetric"]


class EvalMetric:
    """A running mean. A subclass's `update` adds to `sum_metric` and `num_inst`."""

    def __init__(
        self, name: Any, output_names: Any = None, label_names: Any = None, **options: Any
    ):
        self.name, self.output_names, self.label_names = str(name), output_names, label_names
        self.reset()

    def reset(self) -> None:
        self.sum_metric, self.num_inst = 0.0, 0

    def update(self, labels: Any, preds: Any) -> None:
        raise ContractError(f"{type(self).__name__} defines no update")

    def get(self) -> tuple[Any, Any]:
        """The name and the mean so far, which is NaN before any update."""
        return self.name, self.sum_metric / self.num_inst if self.num_inst else math.nan

    def get_name_value(self) -> list[tuple[Any, Any]]:
        name, value = self.get()
        return list(zip(name, value, strict=True)) if isinstance(name, list) else [(name, value)]


def __getattr__(name: str) -> NoReturn:
    raise UnsupportedError(f"ophost does not offer metric.{name}. Subclass metric.EvalMetric.")
