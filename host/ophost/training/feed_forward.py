"""MXNet's oldest model class, which many deployed detectors still load and call."""

import logging
import operator
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ophost import model, nd
from ophost.array.ndarray import NDArray
from ophost.errors import ParameterError
from ophost.graph.executor import Executor
from ophost.graph.symbol import Symbol
from ophost.model import PathLike
from ophost.runtime.context import CPU, as_context
from ophost.training import padding
from ophost.training.array_iter import NDArrayIter
from ophost.training.base_module import DEFAULT_INITIALIZER, NotReadyError, batches_of
from ophost.training.batches import DataBatch, ResizeIter, as_descs
from ophost.training.module import Module

_FIT_ONLY = [
    "eval_data",
    "eval_metric",
    "epoch_end_callback",
    "batch_end_callback",
    "kvstore",
    "logger",
    "work_load_list",
    "eval_end_callback",
    "eval_batch_end_callback",
]


def _names(source: Any, kind: str, default: str) -> list[str]:
    descs = getattr(source, f"provide_{kind}", None)
    return [default] if descs is None else [desc.name for desc in as_descs(descs)]


class _Prediction:
    """The batches of one call of `predict`, so that threads can share the executor."""

    def __init__(self, owner: "FeedForward", names: list[str]) -> None:
        self._owner, self.symbol, self.data_names = owner, owner.symbol, names

    def forward(self, batch: Any, is_train: bool) -> None:
        inputs = dict(zip(self.data_names, batch.data, strict=True))
        self._outputs = self._owner._executor(inputs).forward(is_train, **inputs)

    def get_outputs(self) -> list[NDArray]:
        return self._outputs


class FeedForward:
    """A symbol and its weights. It can be pickled. `kwargs` are the optimizer's settings."""

    def __init__(
        self,
        symbol: Symbol,
        ctx: Any = None,
        num_epoch: int | None = None,
        epoch_size: int | None = None,
        optimizer: Any = "sgd",
        initializer: Any = DEFAULT_INITIALIZER,
        numpy_batch_size: int = 128,
        arg_params: Mapping[str, NDArray] | None = None,
        aux_params: Mapping[str, NDArray] | None = None,
        allow_extra_params: bool = False,
        begin_epoch: int = 0,
        **kwargs: Any,
    ) -> None:
        contexts = ctx if isinstance(ctx, list | tuple) else [ctx or CPU]
        self.symbol, self.ctx = symbol, [as_context(each) for each in contexts]
        self.num_epoch, self.begin_epoch, self.epoch_size = num_epoch, begin_epoch, epoch_size
        self.optimizer, self.initializer, self.kwargs = optimizer, initializer, kwargs
        self.arg_params, self.aux_params = arg_params, aux_params
        self.numpy_batch_size, self.allow_extra_params = numpy_batch_size, allow_extra_params
        self._bound: tuple[list[Any], Executor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bound": None}

    @classmethod
    def load(cls, prefix: PathLike, epoch: int, ctx: Any = None, **kwargs: Any) -> Self:
        symbol, weights, states = model.load_checkpoint(prefix, epoch)
        return cls(symbol, ctx, arg_params=weights, aux_params=states, begin_epoch=epoch, **kwargs)

    def save(
        self, prefix: PathLike, epoch: int | None = None, remove_amp_cast: bool = True
    ) -> None:
        """Write a checkpoint, by default for `num_epoch`."""
        epoch = self.num_epoch if epoch is None else epoch
        if epoch is None:
            raise ParameterError("save needs an epoch")
        model.save_checkpoint(prefix, epoch, self.symbol, *self._weights())

    @classmethod
    def create(cls, symbol: Symbol, X: Any, y: Any = None, ctx: Any = None, **kwargs: Any) -> Self:
        """Make a model and fit it. `kwargs` are those of the constructor and of `fit`."""
        for_fit = {name: kwargs.pop(name) for name in _FIT_ONLY if name in kwargs}
        made = cls(symbol, ctx, **kwargs)
        made.fit(X, y, **for_fit)
        return made

    def _weights(self) -> tuple[Mapping[str, NDArray], Mapping[str, NDArray]]:
        if self.arg_params is None:
            raise NotReadyError("the model has no weights. Call fit or load, or give arg_params.")
        return self.arg_params, self.aux_params or {}

    def _executor(self, inputs: Mapping[str, Any]) -> Executor:
        """One executor serves every shape, for as long as the weights are the same arrays."""
        weights, states = self._weights()
        ctx, bound = self.ctx[0], self._bound
        parts = [self.symbol, ctx, *weights.values(), *states.values()]
        if bound and len(bound[0]) == len(parts) and all(map(operator.is_, bound[0], parts)):
            return bound[1]
        arrays = {
            name: x.as_in_context(ctx) if isinstance(x, NDArray) else nd.array(x, ctx, x.dtype)
            for name, x in {**weights, **states}.items()
        }
        arrays |= {name: nd.array(x, ctx) for name, x in inputs.items()}
        executor = self.symbol.bind(ctx, arrays, aux_states=arrays)
        self._bound = parts, executor
        return executor

    def _iterator(self, X: Any, y: Any = None, is_train: bool = False) -> Any:
        if not hasattr(X, "shape"):
            return X
        size = max(1, min(X.shape[0], self.numpy_batch_size))
        label = y if y is None or y.shape[1:] != (1,) else y.reshape(-1)
        return NDArrayIter(X, label, size, is_train, "roll_over" if is_train else "pad")

    def predict(
        self, X: Any, num_batch: int | None = None, return_data: bool = False, reset: bool = True
    ) -> Any:
        """The output, or list of outputs, as NumPy arrays, for an array of any size or batches.

        With `return_data`, a tuple of that, the inputs and the labels.
        """
        is_one_batch = hasattr(X, "shape") and X.shape[0] <= self.numpy_batch_size
        source = [DataBatch([X])] if is_one_batch else self._iterator(X)
        prediction, results = _Prediction(self, _names(source, "data", "data")), []
        for given in batches_of(source, num_batch, reset):
            batch, left = padding.infer(prediction, given)
            groups = [prediction.get_outputs(), *((batch.data, batch.label) if return_data else ())]
            results.append([left.cut_all(group) for group in groups])
        merged = [_merged(group) for group in zip(*results, strict=True)]
        return merged[0] if len(merged) == 1 else tuple(merged)

    def _module(self, source: Any, **options: Any) -> Module:
        names = _names(source, "data", "data"), _names(source, "label", "softmax_label")
        return Module(self.symbol, *names, context=self.ctx, **options)

    def score(
        self,
        X: Any,
        eval_metric: Any = "acc",
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        reset: bool = True,
    ) -> Any:
        """The metric's value, or list of values, over a `DataIter`."""
        module = self._module(X)
        module.bind(X.provide_data, X.provide_label, for_training=False)
        module.set_params(*self._weights())
        scores = module.score(X, eval_metric, num_batch, batch_end_callback, reset=reset)
        return scores[0][1] if len(scores) == 1 else [value for _, value in scores]

    def fit(
        self,
        X: Any,
        y: Any = None,
        eval_data: Any = None,
        eval_metric: Any = "acc",
        epoch_end_callback: Any = None,
        batch_end_callback: Any = None,
        kvstore: Any = "local",
        logger: Any = None,
        work_load_list: Any = None,
        monitor: Any = None,
        eval_end_callback: Any = None,
        eval_batch_end_callback: Any = None,
    ) -> None:
        """Train on a `DataIter` or on arrays. `eval_data` may be a pair of arrays."""
        source = self._iterator(X, y, is_train=True)
        if self.epoch_size:
            source = ResizeIter(source, self.epoch_size, reset_internal=False)
        if isinstance(eval_data, list | tuple) and hasattr(eval_data[0], "shape"):
            eval_data = self._iterator(*eval_data)
        module = self._module(source, logger=logger or logging, work_load_list=work_load_list)
        module.fit(
            source,
            eval_data,
            eval_metric,
            epoch_end_callback,
            batch_end_callback,
            kvstore,
            self.optimizer,
            self.kwargs,
            eval_end_callback,
            eval_batch_end_callback,
            self.initializer,
            self.arg_params,
            self.aux_params,
            allow_missing=True,
            begin_epoch=self.begin_epoch,
            num_epoch=self.num_epoch,
            monitor=monitor,
        )
        self.arg_params, self.aux_params = module.get_params()


def _merged(batches: Any) -> Any:
    """Each batch's list of arrays, joined into one list, or into one array if that is all."""
    columns = [
        np.concatenate([x.as_in_context(CPU) if isinstance(x, NDArray) else x for x in parts])
        for parts in zip(*batches, strict=True)
    ]
    return columns[0] if len(columns) == 1 else columns
