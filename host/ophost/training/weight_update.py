"""The step that combines the contexts' gradients and updates the weights."""

import warnings
from typing import Any

from ophost import nd
from ophost.errors import UnsupportedError
from ophost.graph.symbol import Symbol
from ophost.training import optimizer as optimizers
from ophost.training.replicas import Replicas


class WeightUpdate:
    """Sums the gradients on the first context, updates there, and copies the weights to the rest.

    An optimizer that is given by name divides the gradients by the batch size.
    """

    def __init__(
        self, symbol: Symbol, replicas: Replicas, kvstore: Any, optimizer: Any, params: Any
    ) -> None:
        if kvstore not in (None, "local", "device"):
            raise UnsupportedError(f"kvstore should be 'local', 'device' or None, not {kvstore!r}")
        names = dict(enumerate(replicas.param_names))
        self._indices = {name: index for index, name in names.items()}
        rescale = 1 / replicas.batch_size
        if not isinstance(optimizer, optimizers.Optimizer):
            settings = {"rescale_grad": rescale, "sym": symbol, "param_idx2name": names}
            optimizer = optimizers.create(optimizer, **settings | dict(params or {}))
        elif optimizer.rescale_grad != rescale:
            message = f"rescale_grad is {optimizer.rescale_grad}, not 1 / batch size = {rescale}"
            warnings.warn(f"the optimizer's {message}", stacklevel=3)
        optimizer.idx2name = optimizer.idx2name or names
        self.optimizer, self.updater = optimizer, optimizers.get_updater(optimizer)

    def step(self, replicas: Replicas) -> None:
        first, *others = replicas.execs
        for name in replicas.param_names:
            weight, grad = first.arg_dict[name], first.grad_dict[name]
            if grad is None:
                continue
            if others:
                parts = (each.grad_dict[name] for each in replicas.active)
                grad = nd.add_n(*(part.as_in_context(weight.context) for part in parts))
            self.updater(self._indices[name], grad, weight)
            for each in others:
                weight.copyto(each.arg_dict[name])
