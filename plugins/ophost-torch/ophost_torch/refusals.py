"""Gradients that cannot be computed raise when they are asked for. None is taken for zero."""

from typing import Any

import torch
from torch import Tensor

from ophost import GradientError

FORWARD_MODE = "{}: an operator has no forward-mode derivative. Use grad, vjp or jacrev."
SECOND_ORDER = "{}: an operator has no second derivative, as its backward runs outside PyTorch"


# An operator, so that a compiled graph raises when its backward is run, not when it is traced.
@torch.library.custom_op("ophost::refuse", mutates_args=())
def _refuse(grad: Tensor, message: str) -> Tensor:
    raise GradientError(message)


_refuse.register_fake(lambda grad, message: torch.empty_like(grad))


class _Barrier(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, tensor: Tensor, *sources: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.count = inputs[0], len(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, _refuse(grad, ctx.message), *[None] * (ctx.count - 2)


def behind_barrier(message: str, tensor: Tensor, *sources: Tensor) -> Tensor:
    """The tensor's values. Differentiating them, by itself or by any of `sources`, raises."""
    result: Tensor = _Barrier.apply(message, tensor, *sources)  # type: ignore[no-untyped-call]
    return result
