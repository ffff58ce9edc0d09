"""Read the next batch on the engine while the current one is in use."""

import concurrent.futures
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ophost import engine
from ophost.errors import DataError, InputError
from ophost.training.batches import (
    DataBatch,
    DataDesc,
    WholeBatchIter,
    as_batch,
    as_descs,
    start_again,
)

Renamings = Sequence[Mapping[str, str]] | None


class _Reader:
    """Keeps one source a batch ahead."""

    def __init__(self, source: Any) -> None:
        self.source, self._variable = source, engine.new_variable()
        self._start()

    def _start(self) -> None:
        self._batches, self._is_unread = iter(self.source), True
        self._read_ahead()

    def _read_ahead(self) -> None:
        # The future holds any exception, which is then raised only where its batch is asked for.
        batches, ahead = self._batches, concurrent.futures.Future[Any]()
        engine.push(lambda: _read(batches, ahead), write=self._variable, prop="copy")
        self._ahead = ahead

    def take(self) -> Any:
        engine.wait_for_var(self._variable)
        ready, self._is_unread = self._ahead, False
        if ready.exception() or ready.result() is not None:
            self._read_ahead()
        return ready.result()

    def reset(self) -> None:
        if self._is_unread and not hasattr(self.source, "reset"):
            return  # a generator could not give its first batch again
        engine.wait_for_var(self._variable)
        start_again(self.source)
        self._start()


def _read(batches: Iterator[Any], ahead: concurrent.futures.Future[Any]) -> None:
    try:
        batch = next(batches, None)
        ahead.set_result(None if batch is None else as_batch(batch))
    except Exception as error:
        ahead.set_exception(error)


class PrefetchingIter(WholeBatchIter):
    """Reads one batch ahead from an iterator, or from each of a list, whose batches it joins.

    `rename_data` and `rename_label` have a dict of new names for each iterator.
    """

    def __init__(
        self, iters: Any, rename_data: Renamings = None, rename_label: Renamings = None
    ) -> None:
        self.iters = iters if isinstance(iters, list) else [iters]
        for given in (self.iters, rename_data, rename_label):
            if given is not None and not 0 < len(given) == len(self.iters):
                raise InputError("PrefetchingIter needs iterators, and to rename, a dict for each")
        self.rename_data, self.rename_label = rename_data, rename_label
        super().__init__(getattr(self.iters[0], "batch_size", 0))
        self._readers = [_Reader(source) for source in self.iters]

    provide_data = property(lambda self: self._descs("provide_data", self.rename_data))
    provide_label = property(lambda self: self._descs("provide_label", self.rename_label))

    def _descs(self, kind: str, renamings: Renamings) -> list[DataDesc]:
        return [
            DataDesc(names.get(desc.name, desc.name), desc.shape, desc.dtype, desc.layout)
            for source, names in zip(self.iters, renamings or [{}] * len(self.iters), strict=True)
            for desc in as_descs(getattr(source, kind, None))
        ]

    def reset(self) -> None:
        for reader in self._readers:
            reader.reset()

    def _fetch(self) -> Any:
        first, *others = batches = [reader.take() for reader in self._readers]
        if any(
            (each is None) != (first is None) or (each and each.pad != first.pad) for each in others
        ):
            raise DataError("the iterators that are joined differ in their number of examples")
        if first is None or not (others or self.rename_data or self.rename_label):
            return first
        data = [array for batch in batches for array in batch.data]
        labels = [array for batch in batches for array in batch.label or ()]
        descs = self.provide_data, self.provide_label
        return DataBatch(data, labels, first.pad, first.index, first.bucket_key, *descs)
