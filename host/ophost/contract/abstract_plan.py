"""Runs only an operator's inference, on arrays that have a shape and a dtype but no values."""

from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray
from ophost.array.spec import spec_of
from ophost.array.storage import Storage
from ophost.contract.plan import Plan
from ophost.errors import ShapeError
from ophost.runtime.context import ABSTRACT
from ophost.runtime.dtypes import DType, Shape


class DependsOnValues(ShapeError):
    """Inference has met an operator whose output has a shape only once it has run."""


def abstract_array(shape: Shape, dtype: DType) -> NDArray:
    data = np.broadcast_to(np.zeros((), dtype), shape)
    return NDArray(data, spec_of(shape, dtype, ABSTRACT), Storage())


class AbstractPlan(Plan):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.name, plan.prop, plan.in_specs, ABSTRACT)
        self.differentiable, self.all_differentiable = [False] * self.arguments, False
        inferred = plan.inferred_outputs()
        if any(shape is None or None in shape for shape, _ in inferred):
            raise DependsOnValues(
                "the shape of its output depends on the values, so cannot be inferred"
            )
        self.out_specs = [spec_of(shape, dtype, ABSTRACT) for shape, dtype in inferred]

    def start(self, values: dict[str, Any] | None) -> None:
        return None

    def forward(self, *call: Any, **options: Any) -> list[NDArray]:
        return [abstract_array(spec.shape, spec.dtype) for spec in self.out_specs]
