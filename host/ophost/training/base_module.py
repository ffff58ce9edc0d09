"""The loops of training, scoring and prediction, for any module that can run one batch."""

import contextlib
import itertools
import logging
import operator
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ophost import model, nd
from ophost.array.ndarray import NDArray
from ophost.errors import DataError, OphostError, ParameterError
from ophost.model import BatchEndParam, PathLike
from ophost.training import metric as metrics
from ophost.training import padding
from ophost.training.batches import as_batch, described, start_again
from ophost.training.initializer import Uniform
from ophost.training.rank_sync import RankSync

DEFAULT_INITIALIZER = Uniform(0.01)
DEFAULT_OPTIMIZER_PARAMS = (("learning_rate", 0.01),)


class NotReadyError(OphostError, RuntimeError):
    """A module lacks something that an earlier step should have given it."""


def _listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def _call(callbacks: Any, *arguments: Any) -> None:
    for callback in _listed(callbacks):
        callback(*arguments)


def batches_of(source: Any, count: int | None, reset: bool) -> Iterator[Any]:
    if reset:
        start_again(source)
    return map(as_batch, itertools.islice(source, count))


@contextlib.contextmanager
def _progress_bar(batches: Iterable[Any], title: str, total: int) -> Iterator[Iterable[Any]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        yield bar.track(batches, total or None, description=title)


class BaseModule:
    """A subclass defines `bind`, `forward` and the other steps, as `Module` does."""

    def __init__(self, logger: Any = logging) -> None:
        self.logger = logger
        self.binded = self.params_initialized = self.optimizer_initialized = False
        self.for_training = self.inputs_need_grad = False
        self._symbol: Any = None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def symbol(self) -> Any:
        return self._symbol

    def _require_weights(self) -> None:
        if not self.binded:
            raise NotReadyError("the module is not bound. Call bind or fit first.")
        if not self.params_initialized:
            raise NotReadyError("the module has no weights. Call init_params or set_params first.")

    def prepare(self, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
        """Called before each batch, for a subclass that has something to fetch."""

    def forward_backward(self, data_batch: Any) -> None:
        self.forward(data_batch, is_train=True)
        self.backward()

    def set_params(
        self,
        arg_params: Mapping[str, Any] | None,
        aux_params: Mapping[str, Any] | None,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Copy weights and auxiliary states into the module."""
        self.init_params(
            initializer=None,
            arg_params=arg_params,
            aux_params=aux_params,
            allow_missing=allow_missing,
            force_init=force_init,
            allow_extra=allow_extra,
        )

    def save_params(self, fname: PathLike) -> None:
        model.write_weights(fname, *self.get_params())

    def load_params(self, fname: PathLike) -> None:
        self.set_params(*model.read_weights(fname))

    def _infer(self, batch: Any, sparse_row_id_fn: Any) -> tuple[Any, padding.Padding]:
        self.prepare(batch, sparse_row_id_fn=sparse_row_id_fn)
        is_padded = getattr(batch, "pad", None)
        layout = getattr(self.data_shapes[0], "layout", None) if is_padded else None
        return padding.infer(self, batch, layout)

    def score(
        self,
        eval_data: Any,
        eval_metric: Any,
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        score_end_callback: Any = None,
        reset: bool = True,
        epoch: int = 0,
        sparse_row_id_fn: Any = None,
    ) -> Any:
        """The metric's (name, value) pairs over the data, in which padding does not count."""
        self._require_weights()
        eval_metric, count = metrics.create(eval_metric), 0
        eval_metric.reset()
        for eval_batch in batches_of(eval_data, num_batch, reset):
            batch, left = self._infer(eval_batch, sparse_row_id_fn)
            shown = padding.UnpaddedMetric(eval_metric, left) if left.pad else eval_metric
            self.update_metric(shown, batch.label)
            if batch_end_callback:
                _call(batch_end_callback, BatchEndParam(epoch, count, eval_metric, locals()))
            count += 1
        if score_end_callback:
            _call(score_end_callback, BatchEndParam(epoch, count, eval_metric, locals()))
        return eval_metric.get_name_value()

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: Any = None,
    ) -> Iterator[tuple[list[NDArray], int, Any]]:
        """For each batch: its outputs without padding, its number, and the batch."""
        self._require_weights()
        for number, batch in enumerate(batches_of(eval_data, num_batch, reset)):
            _, left = self._infer(batch, sparse_row_id_fn)
            yield left.cut_all(self.get_outputs()), number, batch

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
        sparse_row_id_fn: Any = None,
    ) -> Any:
        """The output, or list of outputs, for batches or one array, without padding.

        Without `merge_batches`, a list of outputs for each batch.
        """
        source = [eval_data] if hasattr(eval_data, "shape") else eval_data
        results = [
            each[0] for each in self.iter_predict(source, num_batch, reset, sparse_row_id_fn)
        ]
        if not merge_batches or not results:
            return results
        merged = [
            nd.concatenate(list(parts)) if len(parts) > 1 else parts[0]
            for parts in zip(*results, strict=True)
        ]
        return merged if always_output_list or len(merged) > 1 else merged[0]

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = "acc",
        epoch_end_callback: Any = None,
        batch_end_callback: Any = None,
        kvstore: Any = "local",
        optimizer: Any = "sgd",
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        eval_end_callback: Any = None,
        eval_batch_end_callback: Any = None,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_rebind: bool = False,
        force_init: bool = False,
        begin_epoch: int = 0,
        num_epoch: int | None = None,
        validation_metric: Any = None,
        monitor: Any = None,
        sparse_row_id_fn: Any = None,
        progress: bool | None = None,
    ) -> None:
        """Bind and initialize as far as is needed, and train from `begin_epoch` to `num_epoch`.

        The data is a `DataIter`, or any iterable of batches or of (data, label) pairs. `progress`
        shows a bar; by default on a terminal, unless a `batch_end_callback` reports.
        """
        if num_epoch is None:
            raise ParameterError("fit needs num_epoch")
        eval_metric = metrics.create(eval_metric)
        validation_metric = validation_metric or eval_metric
        if progress is None:
            progress = not batch_end_callback and sys.stderr is not None and sys.stderr.isatty()

        first_epoch = self._bind_to(train_data, force_rebind)
        if monitor is not None:
            self.install_monitor(monitor)
        if force_init or arg_params or aux_params or not self.params_initialized:
            self.init_params(
                initializer=initializer,
                arg_params=arg_params,
                aux_params=aux_params,
                allow_missing=allow_missing,
                force_init=force_init,
            )
        self.init_optimizer(kvstore=kvstore, optimizer=optimizer, optimizer_params=optimizer_params)
        if sync := self._rank_sync():
            epoch_end_callback = sync.without_repeated_saves(_listed(epoch_end_callback or []))

        for epoch in range(begin_epoch, num_epoch):
            start, nbatch = time.perf_counter(), -1
            eval_metric.reset()
            source = first_epoch if epoch == begin_epoch else train_data
            with self._epoch(source, epoch, progress) as batches:
                own: Iterable[Any] = map(as_batch, batches)
                for nbatch, data_batch in enumerate(sync.in_step(own, self._step) if sync else own):
                    self.prepare(data_batch, sparse_row_id_fn=sparse_row_id_fn)
                    self._train_on(data_batch, eval_metric, monitor)
                    if batch_end_callback:
                        _call(
                            batch_end_callback, BatchEndParam(epoch, nbatch, eval_metric, locals())
                        )
            if nbatch < 0:
                raise DataError(
                    f"epoch {epoch} has no batches. Reset a used iterator, and give a list or a "
                    "DataIter in place of a generator, which runs only once."
                )
            self._log(epoch, "Train", eval_metric.get_global_name_value())
            self.logger.info("Epoch[%d] Time cost=%.3f", epoch, time.perf_counter() - start)
            if epoch_end_callback:
                _call(epoch_end_callback, epoch, self.symbol, *self.get_params())
            if eval_data is not None:
                callbacks = eval_batch_end_callback, eval_end_callback
                scores = self.score(eval_data, validation_metric, None, *callbacks, epoch=epoch)
                self._log(epoch, "Validation", scores)
            start_again(train_data)
        if sync:
            sync.finish()

    def _rank_sync(self) -> RankSync | None:
        """What keeps this module in step with other ranks, if there are any."""
        return None

    def _step(self, batch: Any) -> None:
        self.forward_backward(batch)
        self.update()

    def _bind_to(self, train_data: Any, force_rebind: bool) -> Iterable[Any]:
        """Bind for training, and give the batches of the first epoch."""
        batches: Iterable[Any] = train_data
        if self.binded and self.for_training and not force_rebind:
            return batches
        data, labels = (getattr(train_data, f"provide_{x}", None) for x in ("data", "label"))
        if not data:  # the first batch tells the shapes
            rest = iter(train_data)
            if (first := next(rest, None)) is None:
                raise DataError("the training data has no batches")
            batches = itertools.chain([first := as_batch(first)], rest)
            data = getattr(first, "provide_data", None) or described(self.data_names, first.data)
            labels = getattr(first, "provide_label", None) or described(
                self.label_names, first.label
            )
        self.bind(
            data_shapes=data, label_shapes=labels, for_training=True, force_rebind=self.binded
        )
        return batches

    def _epoch(
        self, batches: Iterable[Any], epoch: int, progress: bool
    ) -> contextlib.AbstractContextManager[Iterable[Any]]:
        if progress:
            return _progress_bar(batches, f"Epoch {epoch}", operator.length_hint(batches))
        return contextlib.nullcontext(batches)

    def _train_on(self, batch: Any, metric: Any, monitor: Any) -> None:
        if monitor is not None:
            monitor.tic()
        self._step(batch)
        self.update_metric(metric, batch.label)
        if monitor is not None:
            monitor.toc_print()

    def _log(self, epoch: int, stage: str, scores: Iterable[tuple[str, float]]) -> None:
        for name, value in scores:
            self.logger.info("Epoch[%d] %s-%s=%f", epoch, stage, name, value)
