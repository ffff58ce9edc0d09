"""An operator, or a whole MXNet network, as a `torch.nn.Module` that owns its weights."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import ophost
from ophost import InputError, Symbol
from ophost.bridge import SymbolRecipe, arrange
from ophost_torch import library, routes
from ophost_torch.calls import call, opaque
from ophost_torch.refusals import behind_barrier
from ophost_torch.tensors import NUMPY_DTYPES, TORCH_DTYPES, check_supported


class _WithWeights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._attributes: dict[str, str] = {}

    def _add(self, name: str, value: Any, is_state: bool) -> None:
        """Keep a copy of the value. A `Parameter` is kept as it is, so that it can be shared."""
        attribute = name.replace(".", "_") or "_"  # PyTorch allows no dot, and no name twice
        while hasattr(self, attribute):
            attribute += "_"
        self._attributes[name] = attribute
        if isinstance(value, nn.Parameter) and not is_state:
            self.register_parameter(attribute, value)
            return
        if isinstance(value, Tensor):
            tensor = value.detach().clone()
        else:
            tensor = torch.from_numpy(np.asarray(value).copy())
        if is_state:
            self.register_buffer(attribute, tensor)
        else:
            self.register_parameter(attribute, nn.Parameter(tensor, tensor.is_floating_point()))

    def _weights(self) -> dict[str, Tensor]:
        return {name: getattr(self, attribute) for name, attribute in self._attributes.items()}


class Operator(_WithWeights):
    """One operator as a layer: `Operator("FullyConnected", num_hidden=4, weight=w, bias=b)`.

    Keywords that are tensors become its parameters, or buffers if they are auxiliary states.
    The others are the operator's parameters. `forward` takes the remaining inputs.
    """

    def __init__(self, op_type: str, /, **keywords: Any) -> None:
        super().__init__()
        weights = {name: x for name, x in keywords.items() if isinstance(x, Tensor)}
        self.keywords = {"op_type": op_type} | {
            name: value for name, value in keywords.items() if name not in weights
        }
        states = arrange("Custom", (), self.keywords, (Tensor,))[0].states
        for name, value in weights.items():
            self._add(name, value, name in states)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        keywords = {"training": self.training, **self.keywords, **self._weights(), **named}
        return call("Custom", inputs, keywords)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.keywords.items())


class Network(_WithWeights):
    """A `Symbol` whose `arg_params` are parameters, and whose `aux_params` are buffers.

    `forward` takes the other arguments, by name or in the order of `input_names`. `outputs` names
    inner outputs, such as "fc1_output", at which to cut the graph.
    """

    def __init__(
        self,
        symbol: Symbol,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        *,
        outputs: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if outputs is not None:
            internals = symbol.get_internals()
            names = [outputs] if isinstance(outputs, str) else outputs
            symbol = ophost.sym.Group([internals[name] for name in names])
        self._recipe = recipe = SymbolRecipe(symbol)
        self._address = library.address_of(recipe)
        given = {**(arg_params or {}), **(aux_params or {})}
        if missing := [name for name in recipe.weights + recipe.states if name not in given]:
            raise InputError(f"no values were given for the weights {', '.join(missing)}")
        free = [name for name in recipe.arguments if name not in given]
        #: What `forward` takes. Labels come last, and inference may leave them out.
        self.input_names = sorted(free, key=lambda name: name in recipe.labels)
        for name in recipe.arguments + recipe.states:
            if name in given:
                self._add(name, given[name], name in recipe.states)

    @classmethod
    def load_checkpoint(
        cls,
        prefix: str | os.PathLike[str],
        epoch: int,
        *,
        outputs: str | Sequence[str] | None = None,
    ) -> Self:
        """The network in `PREFIX-symbol.json`, with the weights of that epoch."""
        return cls(*ophost.model.load_checkpoint(prefix, epoch), outputs=outputs)

    def save_checkpoint(self, prefix: str | os.PathLike[str], epoch: int) -> None:
        """Write the graph and the present weights in MXNet's formats."""
        arguments: dict[str, ophost.NDArray] = {}
        states: dict[str, ophost.NDArray] = {}
        for name, tensor in self._weights().items():
            array = routes.widened([tensor])[0].numpy(force=True)
            group = states if name in self._recipe.states else arguments
            group[name] = ophost.nd.array(array, dtype=array.dtype)
        ophost.model.save_checkpoint(prefix, epoch, self.symbol, arguments, states)

    @property
    def symbol(self) -> Symbol:
        return self._recipe.symbol

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        names = self.input_names
        given = dict(zip(names, inputs, strict=False))
        if len(inputs) > len(names) or any(n in given or n not in names for n in named):
            raise InputError(f"the network takes {', '.join(names)}, each of them once")
        tensors = {**self._weights(), **given, **named}
        if torch.compiler.is_dynamo_compiling():
            return _traced_network(self._address, tensors, self.training)
        return _run_network(self._recipe, tensors, self.training)

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.symbol.list_outputs())}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._address = library.address_of(self._recipe)  # it may be on another host now


def _run_network(recipe: Any, tensors: dict[str, Tensor], training: bool) -> Any:
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} should be a Tensor, but is a {type(tensor).__name__}")
    names = recipe.arguments + recipe.states
    missing = [name for name in names if name not in tensors]
    if required := [name for name in missing if name not in recipe.labels]:
        raise InputError(f"the network needs {', '.join(required)}")
    if not missing:
        return routes.run(recipe, [tensors[name] for name in names], training)

    tensors |= _blank_labels(recipe, tensors, missing)
    result = routes.run(recipe, [tensors[name] for name in names], training)
    message = (
        f"the network's loss layer makes its own gradient from {', '.join(missing)}. Pass that "
        'too, or cut the layer off with outputs="NAME_output" and use a loss of your own.'
    )
    if isinstance(result, Tensor):
        return behind_barrier(message, result)
    return [behind_barrier(message, output) for output in result]


def _blank_labels(
    recipe: SymbolRecipe, tensors: dict[str, Tensor], labels: list[str]
) -> dict[str, Tensor]:
    known = {}
    for name, tensor in tensors.items():
        check_supported(recipe.name, tensor)
        known[name] = tensor.shape, NUMPY_DTYPES[routes.widened([tensor])[0].dtype]
    layout, device = recipe.complete(known), next(iter(tensors.values())).device
    return {
        name: torch.zeros(layout[name][0], dtype=TORCH_DTYPES[layout[name][1]], device=device)
        for name in labels
    }


@opaque
def _traced_network(address: str, tensors: dict[str, Tensor], training: bool) -> Any:
    return _run_network(library.recipe_at(address), tensors, training)
