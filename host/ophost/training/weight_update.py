"""The step that combines the gradients of contexts and ranks, and updates the weights."""

import contextlib
import warnings
from typing import Any

from ophost import collective, nd
from ophost.errors import InputError
from ophost.graph.symbol import Symbol
from ophost.training import kvstore as kvstores
from ophost.training import optimizer as optimizers
from ophost.training.rank_sync import RankSync
from ophost.training.replicas import Replicas


class WeightUpdate:
    """Sums the gradients on the first context, updates there, and copies the weights to the rest.

    An optimizer that is given by name divides the gradients by the batch size of all ranks.
    """

    def __init__(
        self, symbol: Symbol, replicas: Replicas, kvstore: Any, optimizer: Any, params: Any
    ) -> None:
        if kvstore is None or isinstance(kvstore, str):
            kvstore = kvstores.create(kvstore or "local")
        if not isinstance(kvstore, kvstores.KVStore):
            raise InputError(f"kvstore should be a name, a KVStore or None, not {kvstore!r}")
        self.kvstore = kvstore
        self._sync = RankSync(kvstore.job) if kvstore.num_workers > 1 else None
        names = dict(enumerate(replicas.param_names))
        self._indices = {name: index for index, name in names.items()}
        rescale = 1 / (self.sync.start(replicas) if self.sync else replicas.batch_size)
        if not isinstance(optimizer, optimizers.Optimizer):
            settings = {"rescale_grad": rescale, "sym": symbol, "param_idx2name": names}
            optimizer = optimizers.create(optimizer, **settings | dict(params or {}))
        elif optimizer.rescale_grad != rescale:
            message = f"rescale_grad is {optimizer.rescale_grad}, not 1 / batch size = {rescale}"
            warnings.warn(f"the optimizer's {message}", stacklevel=3)
        optimizer.idx2name = optimizer.idx2name or names
        self.optimizer, self.updater = optimizer, optimizers.get_updater(optimizer)

    @property
    def sync(self) -> RankSync | None:
        """None in a single process, and within `collective.alone`."""
        return None if collective.is_alone() else self._sync

    def during_backward(self, replicas: Replicas) -> contextlib.AbstractContextManager[None]:
        return self.sync.during_backward(replicas) if self.sync else contextlib.nullcontext()

    def step(self, replicas: Replicas) -> None:
        first, *others = replicas.execs
        grads = {}
        for name in replicas.param_names:
            weight, grad = first.arg_dict[name], first.grad_dict[name]
            if grad is None:
                continue
            if others:
                parts = (each.grad_dict[name] for each in replicas.active)
                grad = nd.add_n(*(part.as_in_context(weight.context) for part in parts))
            grads[name] = grad
        if self.sync:
            grads = self.sync.summed(replicas, grads)
        for name, grad in grads.items():
            weight = first.arg_dict[name]
            self.updater(self._indices[name], grad, weight)
            for each in others:
                weight.copyto(each.arg_dict[name])
