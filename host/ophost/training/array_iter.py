"""Batches from arrays, memory maps and sparse matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ophost import nd
from ophost.array.ndarray import NDArray
from ophost.array.spec import spec_of
from ophost.array.storage import Storage
from ophost.errors import InputError, ParameterError, ShapeError
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import Array
from ophost.training.batches import DataDesc, DataIter

_HANDLES = ("pad", "discard", "roll_over")


class NDArrayIter(DataIter):
    """Batches of the rows of `data` and `label`: each an array, a list or a dict of arrays.

    NDArrays keep their dtype, and all else becomes float32. A memory map or an HDF5 data set is
    read one batch at a time. A CSR array or a SciPy sparse matrix gives CSR batches.

    shuffle: draw a new order from `numpy.random` for each epoch.
    last_batch_handle: the rows that do not fill a batch are filled up with the first ones
        ("pad"), left out ("discard"), or put before those of the next epoch ("roll_over").
    num_parts, part_index: keep every `num_parts`-th row, from `part_index`, for one worker.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        layout: str = "NCHW",
        num_parts: int = 1,
        part_index: int = 0,
    ) -> None:
        super().__init__(batch_size)
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ParameterError(f"batch_size should be a positive integer, not {batch_size!r}")
        if last_batch_handle not in _HANDLES:
            raise ParameterError(f"{last_batch_handle=} should be one of {', '.join(_HANDLES)}")
        if not 0 <= part_index < num_parts:
            raise ParameterError(f"{part_index=} should be from 0 to below {num_parts=}")
        self.data, self.label = _named(data, data_name), _named(label, label_name)
        if not self.data:
            raise InputError("NDArrayIter needs some data")
        lengths = {name: source.shape[0] for name, source in self.data + self.label}
        if len({source.shape[0] for _, source in self.data + self.label}) > 1:
            raise ShapeError(f"the arrays should have equally many rows, but have {lengths}")
        self.shuffle, self.last_batch_handle, self.layout = shuffle, last_batch_handle, layout
        self.provide_data, self.provide_label = self._descs(self.data), self._descs(self.label)
        self._own_rows = np.arange(part_index, self.data[0][1].shape[0], num_parts)
        self.num_data = len(self._own_rows)
        self.hard_reset()

    def _descs(self, sources: list[tuple[str, Any]]) -> list[DataDesc]:
        return [
            DataDesc(name, (self.batch_size, *source.shape[1:]), _dtype(source), self.layout)
            for name, source in sources
        ]

    def hard_reset(self) -> None:
        """Start again, without the rows that would roll over."""
        self._start(self._own_rows[:0])

    def reset(self) -> None:
        is_finished = self.cursor + self.batch_size >= self._end
        rolls = self.last_batch_handle == "roll_over" and is_finished and self.cursor >= 0
        self._start(self.idx[self._end :] if rolls else self.idx[:0])

    def _start(self, rolled: Array) -> None:
        rows = np.random.permutation(self._own_rows) if self.shuffle else self._own_rows
        self.idx = np.concatenate([rolled, rows])
        spare = 0 if self.last_batch_handle == "pad" else len(self.idx) % self.batch_size
        self._end, self.cursor = len(self.idx) - spare, -self.batch_size

    def __length_hint__(self) -> int:
        return max(0, (self._end - self.cursor - 1) // self.batch_size)

    def iter_next(self) -> bool:
        self.cursor += self.batch_size
        return self.cursor < self._end

    def getdata(self) -> list[NDArray]:
        rows = self.getindex()
        return [_gather(source, rows) for _, source in self.data]

    def getlabel(self) -> list[NDArray]:
        rows = self.getindex()
        return [_gather(source, rows) for _, source in self.label]

    def getindex(self) -> Array:
        rows = self.idx[self.cursor : self.cursor + self.batch_size]
        if len(rows) < self.batch_size:
            return np.concatenate([rows, np.resize(self.idx, self.batch_size - len(rows))])
        return rows

    def getpad(self) -> int:
        return max(0, self.cursor + self.batch_size - self._end)


def _named(given: Any, default: str) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        named = dict(given)
    else:
        arrays = [] if given is None else given if isinstance(given, list | tuple) else [given]
        names = [default] if len(arrays) == 1 else [f"_{i}_{default}" for i in range(len(arrays))]
        named = dict(zip(names, arrays, strict=True))
    order = sorted(named) if isinstance(given, Mapping) else named
    return [(name, _held(name, named[name])) for name in order]


def _held(name: str, source: Any) -> Any:
    """The source as a dense NDArray, as a SciPy CSR matrix, or as it is if it stays on disk."""
    if not getattr(source, "shape", None):
        raise InputError(f"{name} should be an array of rows, but is a {type(source).__name__}")
    if isinstance(source, NDArray):
        source = source.as_in_context(CPU)
        return source.asscipy() if source.stype == "csr" else source.tostype("default")
    if hasattr(source, "tocsr"):
        return source.tocsr().astype(np.float32)
    is_on_disk = isinstance(source, np.memmap) or hasattr(source, "read_direct")
    return source if is_on_disk else nd.array(source, CPU)


def _dtype(source: Any) -> Any:
    keeps_dtype = isinstance(source, NDArray) or hasattr(source, "tocsr")
    return np.dtype(source.dtype).type if keeps_dtype else np.float32


def _gather(source: Any, rows: Array) -> NDArray:
    if isinstance(source, NDArray):
        values = np.asarray(source)
        spec = spec_of((len(rows), *values.shape[1:]), values.dtype, CPU)
        # The rows are in range, and any other mode would go through a buffer.
        return NDArray(values.take(rows, 0, spec.empty(), "clip"), spec, Storage())
    if hasattr(source, "tocsr"):
        batch: NDArray = nd.sparse.csr_matrix(source[rows], ctx=CPU)
        return batch
    distinct, positions = np.unique(rows, return_inverse=True)  # HDF5 reads only rising rows
    return nd.array(source[distinct][positions], CPU)
