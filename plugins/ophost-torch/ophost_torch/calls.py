"""A call as the user writes it, in Python or under `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ophost import ParameterError
from ophost.bridge import OperatorRecipe, arrange
from ophost_torch import library, routes
from ophost_torch.tensors import layout_of, new_seed, prepare

_KINDS = (Tensor,)
_CONCRETE: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def opaque(function: Callable[..., Any]) -> Any:
    """The function as one step for Dynamo, which then runs it on fake tensors.

    Dynamo must not read the host's Python, not even after a break in the graph.
    """
    hidden = torch.compiler.disable(function)  # type: ignore[no-untyped-call]

    def step(*args: Any) -> Any:
        return hidden(*args)

    step.__name__ = step.__qualname__ = function.__name__
    return torch.compiler.allow_in_graph(step)  # type: ignore[no-untyped-call]


def call(op_name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if is_dynamo_compiling():
        return _traced_call(op_name, args, keywords)
    if "training" in keywords:
        return routes.run(*_arrange_with_mode(op_name, args, keywords))
    recipe, tensors = arrange(op_name, args, keywords, _KINDS)
    return routes.run(recipe, tensors, None)


@opaque
def _traced_call(op_name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return call(op_name, _plain(args), {name: _plain(value) for name, value in keywords.items()})


def _plain(value: Any) -> Any:
    """A parameter is part of the graph, so a symbol for it is fixed at its value."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return _CONCRETE[type(value)](value) if type(value) in _CONCRETE else value


def _arrange_with_mode(
    op_name: str, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[OperatorRecipe, Sequence[Tensor], bool | None]:
    others = dict(keywords)
    training = others.pop("training", None)
    recipe, tensors = arrange(op_name, args, others, _KINDS)
    if "training" in recipe.parameter_names:  # the operator's own, which then gets it too
        recipe, tensors = arrange(op_name, args, keywords, _KINDS)
    if training not in (None, True, False):
        raise ParameterError(f"{recipe.name}: training should be a bool, but is {training!r}")
    return recipe, tensors, None if training is None else bool(training)


def opcheck(op_type: str, *args: Any, **keywords: Any) -> dict[str, str]:
    """Run `torch.library.opcheck` on the call `ops.Custom(*args, op_type=op_type, **keywords)`."""
    recipe, given, training = _arrange_with_mode("Custom", args, {**keywords, "op_type": op_type})
    tensors = routes.widened(given)
    modes = routes.modes(prepare(recipe, layout_of(tensors)), tensors, training)
    arguments = library.address_of(recipe), tensors, new_seed(), *modes
    return torch.library.opcheck(library.forward, arguments)
