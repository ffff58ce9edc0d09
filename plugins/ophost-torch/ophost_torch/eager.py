"""The ordinary call, on real tensors: the operator's state stays on PyTorch's tape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ophost import Array, GradientError
from ophost.bridge import Prepared
from ophost_torch.devices import placed
from ophost_torch.refusals import SECOND_ORDER, behind_barrier
from ophost_torch.tensors import as_arrays, as_tensor, new_seed


def _seed() -> int:
    return int(new_seed())


def forward(
    prepared: Prepared,
    tensors: Sequence[Tensor],
    inputs: list[Array],
    training: bool,
    wanted: Sequence[bool] = (),
) -> tuple[list[Tensor], Any]:
    """The outputs and the state, past autograd. `inputs` are the tensors as arrays."""
    arrays, state = prepared.forward_seeded(inputs, training, wanted, _seed)
    if len(tensors) > prepared.arguments:  # PyTorch cannot see a write through NumPy
        torch.autograd.graph.increment_version(tensors[prepared.arguments :])
    outputs = []
    for array in arrays:
        outputs.append(as_tensor(array))
    return outputs, state


class Recorded(torch.autograd.Function):
    """Without `setup_context`, which would make each call bind its signature."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Prepared, bool, list[bool], list[Array]], *tensors: Tensor
    ) -> Any:
        prepared, training, wanted, inputs = call
        outputs, state = forward(prepared, tensors, inputs, training, wanted)
        saved: list[Tensor] = []
        states: list[Tensor] = []
        for index in prepared.needed_inputs:
            # Auxiliary states are meant to change, so PyTorch must not guard them.
            (saved if index < prepared.arguments else states).append(tensors[index])
        ctx.call = call[:3], state, states, len(saved)
        for index in prepared.needed_outputs:
            saved.append(outputs[index])
        ctx.save_for_backward(*saved)
        return outputs[0] if prepared.visible == 1 else tuple(outputs[: prepared.visible])

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor) -> Any:
        needed = ctx.saved_tensors  # raises if an earlier backward has released them
        (prepared, training, wanted), state, states, place = ctx.call
        if states:
            needed = (*needed[:place], *states, *needed[place:])
        arrays = prepared.backward(state, as_arrays(out_grads), as_arrays(needed), wanted, training)
        if prepared.is_stateful and not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call = None  # it may hold a whole network's activations
        grads: list[Any] = [None]
        for array in arrays:
            grads.append(None if array is None else as_tensor(array))
        if torch.is_grad_enabled():
            return _without_derivative(prepared, wanted, grads, [*out_grads, *needed])
        return tuple(grads)


class RecordedOnDevice(Recorded):
    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor) -> Any:
        if ctx.call is None:
            return Recorded.backward(ctx, *out_grads)  # which says that it has been released
        with placed(ctx.call[0][0], out_grads):
            return Recorded.backward(ctx, *out_grads)


def _without_derivative(
    prepared: Prepared, wanted: list[bool], grads: list[Any], sources: list[Tensor]
) -> tuple[Any, ...]:
    """For `create_graph=True`: gradients that raise if they are differentiated in turn."""
    message = SECOND_ORDER.format(prepared.name)
    # Autograd skips what has no path to the inputs, and only a saved tensor can give one.
    saves_inputs = all(i in prepared.needed_inputs for i, flag in enumerate(wanted) if flag)
    saves_output = any(
        i < prepared.visible and prepared.out_dtypes[i].kind == "f" for i in prepared.needed_outputs
    )
    if not (saves_inputs or saves_output):
        raise GradientError(f"{message}. Leave create_graph=False.")
    return tuple(g if g is None else behind_barrier(message, g, *sources) for g in grads)
