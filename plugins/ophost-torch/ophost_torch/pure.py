"""Forward and backward as functions of tensors alone, for when no other state can cross.

Forward gives the visible outputs, the new auxiliary states, and then what only backward reads:
the hidden outputs or, if it must run forward again, the old states and a checksum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ophost.bridge import Prepared, checksum
from ophost_torch.devices import placed
from ophost_torch.tensors import as_arrays, as_tensor


def replays(prepared: Prepared) -> bool:
    """Whether backward runs forward again, since tensors of known shape cannot carry its needs."""
    if prepared.is_stateful:
        return True
    return any(shape is None or None in shape for shape in prepared.out_shapes[prepared.visible :])


def forward(
    prepared: Prepared,
    tensors: Sequence[Tensor],
    seed: Callable[[], int],
    training: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    with placed(prepared, tensors) as prepared:
        arrays, count, visible = as_arrays(tensors), prepared.arguments, prepared.visible
        old_states = arrays[count:]
        arrays[count:] = [state.copy() for state in old_states]
        if wanted and replays(prepared):
            with prepared.seeded(seed(), training):
                outputs = prepared.forward(arrays, training, wanted)[0][:visible]
            outputs += [
                *(state.copy() for state in old_states),
                np.array(checksum(outputs), np.int64),
            ]
        else:
            outputs = prepared.forward_seeded(arrays, training, wanted, seed)[0]
        return [*map(as_tensor, (*outputs[:visible], *arrays[count:], *outputs[visible:]))]


def split(
    prepared: Prepared, results: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Forward's results as the visible outputs, the new states, and the rest."""
    visible = prepared.visible
    end = visible + len(prepared.input_names) - prepared.arguments
    return list(results[:visible]), list(results[visible:end]), list(results[end:])


def needed(prepared: Prepared, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Of forward's inputs and results, those that backward takes."""
    outputs, states, rest = split(prepared, results)
    arguments = list(inputs[: prepared.arguments])
    if replays(prepared):
        return arguments + rest
    return prepared.needed(arguments + states, outputs + rest)


def backward(
    prepared: Prepared,
    saved: Sequence[Tensor],
    out_grads: Sequence[Tensor],
    seed: Tensor,
    training: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the wanted inputs only."""
    with placed(prepared, out_grads) as prepared:
        arrays, incoming = as_arrays(saved), as_arrays(out_grads)
        if replays(prepared):
            inputs, expected = arrays[:-1], int(saved[-1])
            grads = prepared.replay(inputs, incoming, wanted, training, int(seed), expected)
        else:
            grads = prepared.backward(None, incoming, arrays, wanted, training)
        return [as_tensor(grad) for grad in grads if grad is not None]


def spread(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """Backward's results with None for each input that is not wanted."""
    remaining = iter(grads)
    return [next(remaining) if flag else None for flag in wanted]


def store_states(states: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for state, value in zip(states, values, strict=True):
        state.detach().copy_(value.detach())  # torch.export rejects a no_grad block without results
