"""Run a recipe on tensors by the cheapest route that PyTorch's present mode allows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from ophost import Array, GradientError
from ophost.bridge import Prepared, Recipe
from ophost_torch import devices, eager, library, pure, transforms
from ophost_torch.library import PLAIN_TYPES
from ophost_torch.refusals import FORWARD_MODE
from ophost_torch.tensors import NUMPY_DTYPES, as_arrays, check_supported, layout_of, prepare

_FLOAT16 = NUMPY_DTYPES[torch.float16]


def run(recipe: Recipe, tensors: Sequence[Tensor], training: bool | None) -> Any:
    """The output, or a list of them. This function is the whole cost of deciding, so is flat."""
    if (
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return _run_any(recipe, tensors, training)
    arrays, layout, flags = [], [], []
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES:
            return _run_any(recipe, tensors, training)
        flag = tensor.requires_grad
        try:  # quicker than asking for each of its device, layout and dtype
            array = (tensor.detach() if flag else tensor).numpy()
        except (RuntimeError, TypeError):
            return _run_any(recipe, tensors, training)
        dtype = array.dtype
        if dtype is _FLOAT16:  # autocast decides what becomes of it
            return _run_any(recipe, tensors, training)
        arrays.append(array)
        layout.append((array.shape, dtype))
        flags.append(flag)
    return _run_eagerly(recipe.prepare(tuple(layout)), tensors, arrays, training, flags)


def _run_eagerly(
    prepared: Prepared,
    tensors: Sequence[Tensor],
    arrays: list[Array],
    training: bool | None,
    flags: list[bool],
    recorded: Any = eager.Recorded,
) -> Any:
    if True in flags and is_grad_enabled():
        training = training is None or training
        wanted = [*map(bool.__and__, flags, prepared.differentiable)]
        if True in wanted:
            result = recorded.apply((prepared, training, wanted, arrays), *tensors)
            return result if prepared.visible == 1 else list(result)
    outputs = eager.forward(prepared, tensors, arrays, bool(training))[0]
    return outputs[0] if prepared.visible == 1 else outputs


def _run_any(recipe: Recipe, given: Sequence[Tensor], training: bool | None) -> Any:
    for tensor in given:
        check_supported(recipe.name, tensor)
    tensors = widened(given)
    prepared = prepare(recipe, layout_of(tensors))
    is_transformed = _are_functorch_transforms_active()
    if not is_transformed and any(map(_has_tangent, tensors)):
        raise GradientError(FORWARD_MODE.format(recipe.name))

    if is_transformed or library.is_traced(tensors):
        route = transforms.run if is_transformed else library.run
        outputs = route(recipe, tensors, *modes(prepared, tensors, training))
        result = outputs[0] if prepared.visible == 1 else outputs
    else:
        flags = [tensor.requires_grad for tensor in tensors]
        with devices.placed(prepared, tensors) as there:
            recorded = eager.Recorded if there is prepared else eager.RecordedOnDevice
            result = _run_eagerly(there, tensors, as_arrays(tensors), training, flags, recorded)
    for index in range(prepared.arguments, len(tensors)):
        if tensors[index] is not given[index]:
            pure.store_states([given[index]], [tensors[index]])
    return result


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, with float32 for bfloat16, and under autocast for float16."""
    is_autocast = torch.is_autocast_enabled("cuda" if tensors and tensors[0].is_cuda else "cpu")
    narrow = (torch.bfloat16, torch.float16 if is_autocast else None)
    return [tensor.float() if tensor.dtype in narrow else tensor for tensor in tensors]


def modes(
    prepared: Prepared, tensors: Sequence[Tensor], training: bool | None
) -> tuple[bool, list[bool]]:
    """The training mode, and which gradients are wanted: an empty list if none is."""
    flags = [is_grad_enabled() and transforms.requires_grad(tensor) for tensor in tensors]
    wanted = [*map(bool.__and__, flags, prepared.differentiable)]
    return any(flags) if training is None else training, wanted if any(wanted) else []
