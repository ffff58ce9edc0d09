"""The call under `torch.func`: `grad`, `vjp`, `jacrev` and `vmap`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ophost import GradientError, ShapeError
from ophost.bridge import Prepared, Recipe
from ophost_torch import library, pure
from ophost_torch.refusals import FORWARD_MODE, SECOND_ORDER
from ophost_torch.tensors import layout_of, new_seed, prepare


@dataclass(frozen=True)
class _Call:
    recipe: Recipe
    prepared: Prepared
    layout: list[tuple[Any, torch.dtype]]
    training: bool
    wanted: list[bool]


def _each_sample(function: Any, info: Any, in_dims: Any, call: _Call, *tensors: Tensor) -> Any:
    """The rule for `vmap`. A loop is the only one that is right for any operator."""
    if not info.batch_size:
        raise ShapeError(f"{call.prepared.name}: cannot vmap over an axis of length zero")
    pairs = list(zip(tensors, in_dims[1:], strict=True))
    samples = [
        function.apply(call, *(x if axis is None else x.select(axis, index) for x, axis in pairs))
        for index in range(info.batch_size)
    ]
    results = tuple(torch.stack(column) for column in zip(*samples, strict=True))
    return results, (0,) * len(results)


class _Forward(torch.autograd.Function):
    """Gives the results of `pure.forward`, the seed, and an anchor.

    The anchor is empty. Through it the gradients depend on every input, so that no transform
    takes their derivative for zero.
    """

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        prepared, options = call.prepared, (call.training, call.wanted)
        if library.is_traced(tensors):
            seed = new_seed()
            results = library.forward(library.address_of(call.recipe), [*tensors], seed, *options)
        else:
            seed = torch.zeros((), dtype=torch.int64)  # drawn only if the operator needs one
            results = pure.forward(prepared, tensors, lambda: int(seed.copy_(new_seed())), *options)
        pure.store_states(tensors[prepared.arguments :], pure.split(prepared, results)[1])
        return *results, seed, torch.empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *tensors = inputs
        *results, seed, anchor = output
        prepared = ctx.call.prepared
        ctx.mark_non_differentiable(*results[prepared.visible :])
        if ctx.call.wanted:
            ctx.save_for_backward(seed, anchor, *pure.needed(prepared, tensors, results))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        call = ctx.call
        if not call.wanted:
            return (None,) * (1 + len(call.layout))
        tensors = *grads[: call.prepared.visible], *ctx.saved_tensors
        return None, *pure.spread(_Backward.apply(call, *tensors), call.wanted)  # type: ignore[no-untyped-call]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise GradientError(FORWARD_MODE.format(ctx.call.prepared.name))

    @staticmethod
    def vmap(*arguments: Any) -> Any:
        return _each_sample(_Forward, *arguments)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        visible = call.prepared.visible
        seed, _, *saved = tensors[visible:]
        arguments = saved, tensors[:visible], seed, call.training, call.wanted
        if library.is_traced(tensors):
            return tuple(library.backward(library.address_of(call.recipe), call.layout, *arguments))
        return tuple(pure.backward(call.prepared, *arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator = inputs[0].prepared.name

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise GradientError(SECOND_ORDER.format(ctx.operator))

    jvp = backward

    @staticmethod
    def vmap(*arguments: Any) -> Any:
        return _each_sample(_Backward, *arguments)


def run(
    recipe: Recipe, tensors: Sequence[Tensor], training: bool, wanted: Sequence[bool]
) -> list[Tensor]:
    layout = layout_of(tensors)
    call = _Call(recipe, prepare(recipe, layout), layout, training, list(wanted))
    return list(_Forward.apply(call, *tensors)[: call.prepared.visible])  # type: ignore[no-untyped-call]


def requires_grad(tensor: Tensor) -> bool:
    """Whether any level asks for this tensor's gradient. A `vmap` hides those outside it."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad
