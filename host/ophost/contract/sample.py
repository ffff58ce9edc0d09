"""A call on which an operator is checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    """Inputs (NumPy arrays; auxiliary states last) and parameters for `check_op`.

    raises: the error with which this call must be refused.
    loss: for an operator that ignores the incoming gradient, the function of the inputs whose sum
        backward differentiates. By default that is the output.
    skip_gradient: why finite differences cannot check this call, if they cannot, or why an
        `ArrayOp` has no backward.
    """

    name: str
    inputs: Sequence[Any]
    params: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    raises: type[Exception] | None = None
    loss: Callable[..., Any] | None = None
    skip_gradient: str = ""

    def __str__(self) -> str:
        return self.name
