"""The activation functions without parameters, chosen by name."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np

from ophost import Array, Param, ParameterError, Sample, register
from ophost_ops.tensor.unary import UNARY, Unary, UnaryOp


def _softrelu(x: Array, out: Array) -> Any:
    return np.add(np.log1p(np.exp(-np.abs(x))), np.maximum(x, 0), out=out)  # cannot overflow


_SOFTRELU = Unary("softrelu", _softrelu, lambda g, y: -g * np.expm1(-y), "`log(1 + exp(x))`.")
_ROWS: dict[str, Any] = {row.name: row for row in (*UNARY, _SOFTRELU)}


@register("Activation")
class Activation(UnaryOp):
    """The elementwise operator that `act_type` names. `softrelu` is `log(1 + exp(x))`.

    >>> nd.Activation(nd.array([-2, 3]), act_type="relu").asnumpy().tolist()
    [0.0, 3.0]
    """

    act_type: Annotated[
        Literal["relu", "sigmoid", "softrelu", "softsign", "tanh"], Param("The function.")
    ]

    @property
    def row(self) -> Any:  # type: ignore[override]
        return _ROWS[self.act_type]

    @property
    def backward_needs(self) -> Sequence[str]:
        return ("data",) if "x" in inspect.signature(self.row.grad).parameters else ("output",)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3))
        for name in ("relu", "sigmoid", "softrelu", "softsign", "tanh"):
            yield Sample(name, [data], {"act_type": name})
        yield Sample("unknown function", [data], {"act_type": "cos"}, raises=ParameterError)
