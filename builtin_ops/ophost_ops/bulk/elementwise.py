"""The kernel that runs one elementwise operator's own formula on the pool."""

import inspect
from collections.abc import Sequence
from typing import Any

from ophost import Array, ArrayOp, Call, DType, Shape
from ophost_ops.bulk.formula import Formula, Tree


class InBlocks(ArrayOp):
    """A direction whose formula no program can take stays with the operator's own code."""

    @property
    def backward_needs(self) -> Sequence[str]:
        declared = super().backward_needs
        if declared is not None:
            return declared
        return list(inspect.signature(super().backward).parameters)[1:-1]  # between grad and call

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        fields = [name for name, field in self.fields().items() if field.param.runtime]
        names = [*self.list_arguments(), "output"]
        formula = Formula(Tree(self, tuple(range(len(in_shapes)))), in_shapes, in_dtypes[0], fields)
        return formula, [names.index(name) for name in self.backward_needs]

    def _values(self, formula: Formula) -> Sequence[float]:
        return [*(getattr(self, name) for name in formula.fields), 0, 0][:2]

    # While the formula is traced, `call.prepared` is None.

    def forward(self, *inputs: Array, call: Call) -> Any:
        formula = call.prepared and call.prepared[0]
        if not formula or not formula.program:
            return super().forward(*inputs, call=call)
        return formula.program(inputs, call.output(), self._values(formula))

    def backward(self, grad: Array, *needs: Array, call: Call) -> Any:
        formula = call.prepared and call.prepared[0]
        if not formula or not formula.slopes:
            return super().backward(grad, *needs, call=call)
        kept = dict(zip(call.prepared[1], needs, strict=True))
        *inputs, output = map(kept.get, range(len(call.in_shapes) + 1))
        return formula.backward(grad, inputs, output, call, self._values(formula))
