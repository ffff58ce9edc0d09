"""What all optimizers share: learning rates, weight decay and update counts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ophost import nd
from ophost.array.ndarray import NDArray
from ophost.errors import ContractError, ParameterError
from ophost.training.catalogue import Catalogue

Index = int | str


class Optimizer:
    """A rule for updating weights. A subclass defines `create_state` and `update`.

    `update` calls `_update_count(index)`, and then `_get_lr(index)` and `_get_wd(index)`. Of the
    weights in `param_idx2name`, only those named `*_weight` or `*_gamma` decay by default.
    """

    opt_registry: ClassVar[dict[str, type]]

    def __init__(
        self,
        rescale_grad: float = 1.0,
        param_idx2name: Mapping[Any, str] | None = None,
        wd: float = 0.0,
        clip_gradient: float | None = None,
        learning_rate: float | None = None,
        lr_scheduler: Any = None,
        sym: Any = None,
        begin_num_update: int = 0,
        multi_precision: bool = False,
        param_dict: Mapping[Any, Any] | None = None,
    ) -> None:
        self.rescale_grad, self.wd, self.clip_gradient = rescale_grad, wd, clip_gradient
        self.lr_scheduler, self.multi_precision = lr_scheduler, multi_precision
        self.lr: Any = 0.01 if learning_rate is None and lr_scheduler is None else learning_rate
        if lr_scheduler is not None and learning_rate is not None:
            lr_scheduler.base_lr = learning_rate
        self.begin_num_update = self.num_update = begin_num_update
        self._index_update_count: dict[Index, int] = {}
        self.idx2name, self.param_dict = dict(param_idx2name or {}), dict(param_dict or {})
        self.sym_info = () if sym is None else (sym.attr_dict(), sym.list_arguments())
        self.set_lr_mult({})
        self.set_wd_mult({})

    @staticmethod
    def register(klass: Any) -> Any:
        """A class decorator: `create` then knows the class by its name, in any case."""
        return _catalogue.register(klass)

    @staticmethod
    def create_optimizer(name: str, **kwargs: Any) -> Any:
        """The optimizer that is registered as `name`."""
        return _catalogue.create(name, **kwargs)

    @property
    def learning_rate(self) -> Any:
        return self.lr if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        if self.lr_scheduler is not None:
            raise ParameterError("the lr_scheduler sets this optimizer's learning rate")
        self.lr = lr

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Scale the rate of weights, by name or index, in place of their `lr_mult` attributes."""
        self.lr_mult = self._attributes("__lr_mult__") | dict(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Scale the decay of weights, by name or index, in place of their `wd_mult` attributes."""
        spared = {n: 0.0 for n in self.idx2name.values() if not n.endswith(("_weight", "_gamma"))}
        self.wd_mult = spared | self._attributes("__wd_mult__") | dict(args_wd_mult)

    def create_state(self, index: Index, weight: NDArray) -> Any:
        """What `update` keeps for one weight: None, an array, or a tuple, list or dict of such."""

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        """Change `weight` and `state` in place."""
        raise ContractError(f"{type(self).__name__} defines no update")

    def create_state_multi_precision(self, index: Index, weight: NDArray) -> Any:
        if self.multi_precision and weight.dtype is np.float16:
            master = weight.astype(np.float32)
            return master, self.create_state(index, master)
        return self.create_state(index, weight)

    def update_multi_precision(
        self, index: Index, weight: NDArray, grad: NDArray, state: Any
    ) -> None:
        """`update`, which with `multi_precision` works on a float32 copy of a float16 weight."""
        if self.multi_precision and weight.dtype is np.float16:
            master, inner = state
            self.update(index, master, grad.astype(np.float32), inner)
            nd.cast(master, dtype=weight.dtype, out=weight)
        else:
            self.update(index, weight, grad, state)

    def _update_count(self, index: Index) -> None:
        count = self._index_update_count.get(index, self.begin_num_update) + 1
        self._index_update_count[index] = count
        if count > self.num_update:
            self.num_update = count

    def _get_lr(self, index: Index) -> Any:
        return self.learning_rate * self._multiplier(index, "lr_mult")

    def _get_wd(self, index: Index) -> Any:
        return self.wd * self._multiplier(index, "wd_mult")

    def _multiplier(self, index: Index, kind: str) -> Any:
        if index in self.param_dict:
            return getattr(self.param_dict[index], kind)
        table = getattr(self, kind)
        return table[index] if index in table else table.get(self.idx2name.get(index), 1.0)

    def _attributes(self, key: str) -> dict[Any, float]:
        attributes, names = self.sym_info or ({}, ())
        return {n: float(attributes[n][key]) for n in names if key in attributes.get(n, ())}


_catalogue = Catalogue(Optimizer, "optimizer")
Optimizer.opt_registry = _catalogue.classes
