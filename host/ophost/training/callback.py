"""Functions for `Module.fit` to call after each batch or epoch. They report through `logging`."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

from ophost.model import BatchEndParam, PathLike, save_checkpoint

__all__ = [
    "LogValidationMetricsCallback",
    "ProgressBar",
    "Speedometer",
    "do_checkpoint",
    "log_train_metric",
    "module_checkpoint",
]


def _is_due(epoch: int, period: int) -> bool:
    return (epoch + 1) % max(1, int(period)) == 0


def _saving_to(prefix: PathLike, callback: Callable[..., None]) -> Callable[..., None]:
    """Of the ranks whose callbacks have the same prefix, `fit` lets only the first one write."""
    vars(callback)["checkpoint_prefix"] = os.path.abspath(prefix)
    return callback


def do_checkpoint(prefix: PathLike, period: int = 1) -> Callable[..., None]:
    """Save the symbol and the weights after every `period` epochs, numbered from 1."""

    def callback(epoch: int, symbol: Any, arg_params: Any, aux_params: Any) -> None:
        if _is_due(epoch, period):
            save_checkpoint(prefix, epoch + 1, symbol, arg_params, aux_params)

    return _saving_to(prefix, callback)


def module_checkpoint(
    mod: Any, prefix: PathLike, period: int = 1, save_optimizer_states: bool = False
) -> Callable[..., None]:
    """As `do_checkpoint`, by the module's own `save_checkpoint`."""

    def callback(epoch: int, symbol: Any = None, arg: Any = None, aux: Any = None) -> None:
        if _is_due(epoch, period):
            mod.save_checkpoint(prefix, epoch + 1, save_optimizer_states)

    return _saving_to(prefix, callback)


def _read(metric: Any, then_reset: bool) -> list[tuple[str, float]]:
    if metric is None:
        return []
    pairs: list[tuple[str, float]] = metric.get_name_value()
    if then_reset:
        metric.reset_local()
    return pairs


def log_train_metric(period: int, auto_reset: bool = False) -> Callable[[BatchEndParam], None]:
    """Log the training metric every `period` batches."""

    def callback(param: BatchEndParam) -> None:
        if param.nbatch % period == 0:
            for pair in _read(param.eval_metric, auto_reset):
                logging.info("Iter[%d] Batch[%d] Train-%s=%f", param.epoch, param.nbatch, *pair)

    return callback


class Speedometer:
    """Logs the speed and the metric every `frequent` batches, in MXNet's format."""

    def __init__(self, batch_size: int, frequent: int = 50, auto_reset: bool = True) -> None:
        self.batch_size, self.frequent, self.auto_reset = batch_size, frequent, auto_reset
        self._since: tuple[int, int, float] | None = None  # an epoch, a batch and the time then

    def __call__(self, param: BatchEndParam) -> None:
        epoch, count = param.epoch, param.nbatch
        if self._since is not None and self._since[0] == epoch and self._since[1] < count:
            if count % self.frequent:
                return
            _, first, start = self._since
            speed = (count - first) * self.batch_size / (time.perf_counter() - start)
            values = "".join(f"\t{n}={x:f}" for n, x in _read(param.eval_metric, self.auto_reset))
            batches = f"{first if self.auto_reset else 0}-{count}"
            logging.info(
                "Epoch[%d] Batch [%s]\tSpeed: %.2f samples/sec%s", epoch, batches, speed, values
            )
        self._since = epoch, count, time.perf_counter()


class ProgressBar:
    """Logs a bar of `length` characters that is full at batch `total`."""

    def __init__(self, total: int, length: int = 80) -> None:
        self.total, self.bar_len = total, length

    def __call__(self, param: BatchEndParam) -> None:
        share = min(param.nbatch / self.total, 1)
        bar = ("=" * round(self.bar_len * share)).ljust(self.bar_len, "-")
        logging.info("[%s] %d%%\r", bar, round(100 * share))


class LogValidationMetricsCallback:
    """Logs the metric at the end of an evaluation."""

    def __call__(self, param: BatchEndParam) -> None:
        for pair in _read(param.eval_metric, False):
            logging.info("Epoch[%d] Validation-%s=%f", param.epoch, *pair)
