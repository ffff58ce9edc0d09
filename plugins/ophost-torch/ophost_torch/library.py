"""Two `torch.library` operators that stand for all of ophost's in compiled and exported graphs."""

import contextvars
import os
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

import ophost
from ophost import GradientError
from ophost.bridge import Recipe
from ophost_torch import pure
from ophost_torch.refusals import SECOND_ORDER
from ophost_torch.shapes import out_shapes
from ophost_torch.tensors import TORCH_DTYPES, layout_of, new_seed, prepare

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DEFAULT_HOST = contextvars.Context().run(ophost.current_host)
_hosts: weakref.WeakValueDictionary[str, ophost.Host] = weakref.WeakValueDictionary()


def address_of(recipe: Recipe) -> str:
    """A graph can hold only text, so this names the recipe's host too."""
    host = recipe.host
    label = "default" if host is _DEFAULT_HOST else f"{os.getpid()}.{id(host)}"
    _hosts[label] = host
    return f"{label} {recipe.text}"


def recipe_at(address: str) -> Recipe:
    """The recipe on its own host, or on the current one if that host is not in this process."""
    label, _, text = address.partition(" ")
    with _hosts.get(label) or ophost.current_host():
        return Recipe.from_text(text)


@torch.library.custom_op("ophost::forward", mutates_args=(), device_types=("cpu", "cuda"))
def forward(
    address: str, inputs: list[Tensor], seed: Tensor, training: bool, wanted: list[bool]
) -> list[Tensor]:
    prepared = prepare(recipe_at(address), layout_of(inputs))
    return pure.forward(prepared, inputs, seed.__int__, training, wanted)


@forward.register_fake
def _forward_shapes(
    address: str, inputs: list[Tensor], seed: Tensor, training: bool, wanted: list[bool]
) -> list[Tensor]:
    prepared = prepare(recipe_at(address), layout_of(inputs))
    visible, replays = prepared.visible, bool(wanted) and pure.replays(prepared)
    count = len(prepared.output_names) if wanted and not replays else visible
    shapes = out_shapes(prepared, [tensor.shape for tensor in inputs], count)
    like, states = inputs[0] if inputs else seed, inputs[prepared.arguments :]
    results = [
        like.new_empty(shape, dtype=TORCH_DTYPES[dtype])
        for shape, dtype in zip(shapes, prepared.out_dtypes, strict=False)
    ]
    results[visible:visible] = [state.new_empty(state.shape) for state in states]
    if replays:
        results += [*(state.new_empty(state.shape) for state in states), seed.new_empty(())]
    return results


@torch.library.custom_op("ophost::backward", mutates_args=(), device_types=("cpu", "cuda"))
def _backward(
    address: str,
    blanks: list[Tensor],
    saved: list[Tensor],
    out_grads: list[Tensor],
    seed: Tensor,
    training: bool,
    wanted: list[bool],
) -> list[Tensor]:
    prepared = prepare(recipe_at(address), [(blank.shape[1:], blank.dtype) for blank in blanks])
    return pure.backward(prepared, saved, out_grads, seed, training, wanted)


@_backward.register_fake
def _backward_shapes(
    address: str,
    blanks: list[Tensor],
    saved: list[Tensor],
    out_grads: list[Tensor],
    seed: Tensor,
    training: bool,
    wanted: list[bool],
) -> list[Tensor]:
    return [blank.new_empty(blank.shape[1:]) for blank in compress(blanks, wanted)]


def backward(
    address: str,
    layout: Sequence[tuple[Any, torch.dtype]],
    saved: Sequence[Tensor],
    out_grads: Sequence[Tensor],
    seed: Tensor,
    training: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """`pure.backward` as one node of a graph."""
    # With a first axis of length zero, a tensor tells an input's shape and dtype in no memory.
    blanks = [out_grads[0].new_empty((0, *shape), dtype=dtype) for shape, dtype in layout]
    grads: list[Tensor] = _backward(
        address, blanks, list(saved), list(out_grads), seed, training, list(wanted)
    )
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.address, tensors, seed, ctx.training, ctx.wanted = inputs
    ctx.layout = layout_of(tensors)
    ctx.prepared = prepare(recipe_at(ctx.address), ctx.layout)
    ctx.mark_non_differentiable(*output[ctx.prepared.visible :])
    ctx.save_for_backward(seed, *(pure.needed(ctx.prepared, tensors, output) if ctx.wanted else ()))


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    prepared, wanted = ctx.prepared, ctx.wanted or [False] * len(ctx.layout)
    if torch.is_grad_enabled():
        raise GradientError(SECOND_ORDER.format(prepared.name))
    for index, is_asked in enumerate(ctx.needs_input_grad[1]):
        if is_asked and prepared.differentiable[index] and not wanted[index]:
            raise GradientError(
                f"{prepared.name}: {prepared.input_names[index]} needed no gradient when this "
                "graph was traced. Trace it with inputs that require one."
            )
    seed, *saved = ctx.saved_tensors
    results = []
    if any(wanted):
        incoming = grads[: prepared.visible]
        results = backward(ctx.address, ctx.layout, saved, incoming, seed, ctx.training, wanted)
    # PyTorch takes an empty list for a list of tensors, and wants the same back.
    return None, pure.spread(results, wanted), None, None, None if ctx.wanted else []


forward.register_autograd(_gradients, setup_context=_setup_context)


def run(
    recipe: Recipe, tensors: Sequence[Tensor], training: bool, wanted: Sequence[bool]
) -> list[Tensor]:
    prepared = prepare(recipe, layout_of(tensors))
    results = forward(address_of(recipe), list(tensors), new_seed(), training, list(wanted))
    outputs, states, _ = pure.split(prepared, results)
    pure.store_states(tensors[prepared.arguments :], states)
    return outputs


def is_traced(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors have no values to share, or something must see the call as one step."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return any(x.is_meta or type(x) not in PLAIN_TYPES for x in tensors)
