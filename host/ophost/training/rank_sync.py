"""Keeps a module's weights the same on all ranks of a job."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ophost import collective, nd
from ophost.array.ndarray import NDArray
from ophost.graph.executor import Executor
from ophost.training import exchanges
from ophost.training.replicas import Replicas

# Small gradients wait for each other, as every message has a fixed cost.
BUCKET_BYTES = 4 << 20


class RankSync:
    def __init__(self, job: collective.Job) -> None:
        self.job, self._is_standing_in = job, False
        self._summed: weakref.WeakSet[Executor] = weakref.WeakSet()

    def start(self, replicas: Replicas) -> int:
        """Give all ranks the weights of rank 0. Returns the size of their batches together."""
        names = replicas.param_names + replicas.aux_names
        for name, copies in zip(names, replicas.param_arrays + replicas.aux_arrays, strict=True):
            first = exchanges.broadcast(self.job, name, copies[0])
            for copy in copies:
                first.copyto(copy)
        return self._total(replicas.batch_size, "the batch sizes")

    @contextlib.contextmanager
    def during_backward(self, replicas: Replicas) -> Iterator[None]:
        """Sum the gradients in place as backward completes them, while it goes on."""
        executor, *others = replicas.execs
        if others or "add" in executor._requests.values():  # then only `update` has them whole
            yield
            return
        weights, bucket, filled = set(replicas.param_names), dict[str, NDArray](), 0

        def send() -> None:
            nonlocal bucket, filled
            exchanges.start_sums(self.job, bucket, in_place=True)
            bucket, filled = {}, 0

        def take(name: str) -> None:
            nonlocal filled
            if name in weights:
                grad = bucket[name] = executor.grad_dict[name]
                if self._is_standing_in:
                    _zeros_like(grad).copyto(grad)
                filled += grad.size * grad._spec.dtype.itemsize
                if filled >= BUCKET_BYTES:
                    send()

        executor.set_gradient_callback(take)
        try:
            yield
        finally:
            executor.set_gradient_callback(None)
        send()
        self._summed.add(executor)

    def summed(self, replicas: Replicas, grads: dict[str, NDArray]) -> dict[str, NDArray]:
        """This rank's gradients as sums over the ranks, unless backward has seen to that."""
        if replicas.execs[0] in self._summed:
            return grads
        if self._is_standing_in:
            grads = {name: _zeros_like(grad) for name, grad in grads.items()}
        totals = exchanges.start_sums(self.job, grads, in_place=False)
        return {name: totals[name].as_in_context(grad.context) for name, grad in grads.items()}

    def in_step(self, batches: Iterable[Any], train: Callable[[Any], None]) -> Iterator[Any]:
        """This rank's batches. Then, while others have more, it trains as if on an empty one."""
        last, purpose = None, "the next batch of the epoch"
        for last in batches:
            self._total(1, purpose)
            yield last
        while last is not None and self._total(0, purpose):
            self._is_standing_in = True
            try:
                with collective.standing_in():
                    train(last)
            finally:
                self._is_standing_in = False

    def without_repeated_saves(self, callbacks: list[Any]) -> list[Any]:
        """Leave each checkpoint to the first rank that has a callback for it."""
        prefixes = [getattr(each, "checkpoint_prefix", None) for each in callbacks]
        text = "\0".join(prefix for prefix in prefixes if prefix).encode(errors="surrogatepass")
        texts = self.job.begin("the start of fit").gather(np.frombuffer(text, np.uint8))
        earlier = b"\0".join(map(bytes, texts[: self.job.rank])).decode(errors="surrogatepass")
        taken = earlier.split("\0")
        return [
            each for each, prefix in zip(callbacks, prefixes, strict=True) if prefix not in taken
        ]

    def finish(self) -> None:
        """Wait for all ranks, so that any of them can then load the last checkpoint."""
        self._total(0, "the end of fit")

    def _total(self, count: int, purpose: str) -> int:
        total = np.array([count], np.int64)
        self.job.begin(purpose).sum([total], [total])
        return int(total[0])


def _zeros_like(grad: NDArray) -> NDArray:
    zeros: NDArray = nd.zeros(grad.shape, grad.context, grad.dtype, stype=grad.stype)
    return zeros
