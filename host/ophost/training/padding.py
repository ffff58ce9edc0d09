"""Keep the rows that only fill the last batch out of predictions and scores."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ophost.errors import ShapeError
from ophost.training.batches import DataDesc


class Padding:
    """The last `pad` of a batch's `size` rows."""

    def __init__(self, pad: int = 0, size: int = 1) -> None:
        self.pad, self.size = pad, size

    def cut(self, array: Any, axis: int = 0) -> Any:
        """The array without the padding, if it has one or more rows for each example."""
        if not self.pad or axis < 0 or array.shape[axis] % self.size:
            return array
        real = array.shape[axis] // self.size * (self.size - self.pad)
        return array[:real] if axis == 0 else array[(slice(None),) * axis + (slice(real),)]

    def cut_all(self, arrays: Sequence[Any] | None, axis: int = 0) -> list[Any]:
        return [self.cut(array, axis) for array in arrays or ()]


def _has_fixed_lengths(module: Any, batch: Any) -> bool:
    """False if an output's length depends on the values, and so matches the batch's by chance."""
    if module.symbol is None:
        return True
    shapes = {name: x.shape for name, x in zip(module.data_names, batch.data, strict=False)}
    return all(shape and shape[0] for shape in module.symbol.infer_shape_partial(**shapes)[1])


def infer(module: Any, batch: Any, layout: str | None = None) -> tuple[Any, Padding]:
    """Run the batch forward. Gives the batch as it ran, and the padding that is left to cut.

    Outputs without a row for each example, such as a summed loss, cannot be cut afterwards. The
    real rows then run alone, unless the graph is written for one batch size.
    """
    module.forward(batch, is_train=False)
    if not getattr(batch, "pad", None):
        return batch, Padding()
    axis = DataDesc.get_batch_axis(layout)
    padding = Padding(batch.pad, batch.data[0].shape[axis])
    is_by_rows = axis == 0 and all(len(output) == padding.size for output in module.get_outputs())
    if is_by_rows and _has_fixed_lengths(module, batch):
        return batch, padding
    real = copy.copy(batch)
    real.data, real.label = padding.cut_all(batch.data, axis), padding.cut_all(batch.label, axis)
    real.pad, real.provide_data, real.provide_label = 0, None, None
    try:
        module.forward(real, is_train=False)
    except ShapeError:
        module.forward(batch, is_train=False)
        return batch, padding if axis == 0 else Padding()
    return real, Padding()


class UnpaddedMetric:
    """Stands for a metric in a module's `update_metric`, and keeps the padding from it."""

    def __init__(self, metric: Any, padding: Padding) -> None:
        self._metric, self._padding = metric, padding

    def update(self, labels: Sequence[Any], preds: Sequence[Any]) -> None:
        self._metric.update(self._padding.cut_all(labels), self._padding.cut_all(preds))

    def update_dict(self, labels: Mapping[str, Any], preds: Mapping[str, Any]) -> None:
        cut = self._padding.cut
        self._metric.update_dict(*({n: cut(x) for n, x in d.items()} for d in (labels, preds)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._metric, name)
