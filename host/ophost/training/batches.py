"""Batches, and the base class of the iterators that give them."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ophost.array.ndarray import NDArray
from ophost.errors import ContractError, DataError, InputError


class DataDesc(collections.namedtuple("DataDesc", ["name", "shape"])):
    """The pair of an input's name and shape. It also has a `dtype`, and a `layout` such as "TN"."""

    dtype: Any
    layout: str | None

    def __new__(
        cls, name: str, shape: Any, dtype: Any = np.float32, layout: str | None = "NCHW"
    ) -> Self:
        self = super().__new__(cls, name, shape)
        self.dtype, self.layout = dtype, layout
        return self

    def __repr__(self) -> str:
        return f"DataDesc[{self.name},{self.shape},{self.dtype},{self.layout}]"

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        """Where the layout has its "N": 0 without a layout, and -1 without an "N"."""
        return 0 if layout is None else layout.find("N")

    @staticmethod
    def get_list(shapes: Iterable[Any], types: Iterable[Any] | None) -> list["DataDesc"]:
        """From (name, shape) pairs and (name, dtype) pairs."""
        dtypes = dict(types or ())
        return [DataDesc(name, shape, dtypes.get(name, np.float32)) for name, shape in shapes]


def as_descs(shapes: Any) -> list[DataDesc]:
    """From descriptions, (name, shape) pairs or a dict."""
    pairs = shapes.items() if isinstance(shapes, Mapping) else shapes or ()
    try:
        return [x if isinstance(x, DataDesc) else DataDesc(x[0], tuple(x[1])) for x in pairs]
    except (TypeError, IndexError):
        raise InputError(f"expected a list of (name, shape), but got {shapes!r:.200}") from None


@dataclasses.dataclass
class DataInst:
    """One example: its position in the data set, its inputs and its labels."""

    index: Any = None
    data: Any = None
    label: Any = None


class DataBatch:
    """A list of inputs and a list of labels, whose last `pad` rows only fill the batch."""

    def __init__(
        self,
        data: Any,
        label: Any = None,
        pad: int | None = None,
        index: Any = None,
        bucket_key: Any = None,
        provide_data: Any = None,
        provide_label: Any = None,
    ) -> None:
        for arrays in (data, label):
            if arrays is not None and not isinstance(arrays, (list, tuple)):
                raise InputError(f"a batch takes lists of arrays, not a {type(arrays).__name__}")
        self.data: Any = data
        self.label: Any = label
        self.pad, self.index, self.bucket_key = pad, index, bucket_key
        self.provide_data, self.provide_label = provide_data, provide_label

    def __str__(self) -> str:
        data, labels = ([x.shape for x in group or ()] or None for group in (self.data, self.label))
        return f"{type(self).__name__}: data shapes: {data} label shapes: {labels}"


def as_batch(item: Any) -> Any:
    """A batch from anything with a list as its `data`, a (data, label) pair, or one array."""
    if isinstance(getattr(item, "data", None), (list, tuple)):
        return item
    parts = item if isinstance(item, list | tuple) else [item]
    if len(parts) not in (1, 2):
        raise InputError(f"a batch should be a DataBatch or (data, label), not {len(parts)} items")
    return DataBatch(_arrays(parts[0]), _arrays(parts[1]) if len(parts) == 2 else None)


def _arrays(part: Any) -> list[Any]:
    items = [] if part is None else part if isinstance(part, list | tuple) else [part]
    if not all(hasattr(item, "shape") for item in items):
        raise InputError(f"a batch should be made of arrays, but has {part!r:.80}")
    return [item if isinstance(item, NDArray) else np.asarray(item) for item in items]


def described(names: Sequence[str], arrays: Sequence[Any] | None) -> list[DataDesc]:
    """NumPy arrays count as float32, as they do for `nd.array`."""
    return [
        DataDesc(name, x.shape, x.dtype if isinstance(x, NDArray) else np.float32)
        for name, x in zip(names, arrays or (), strict=False)
    ]


def start_again(source: Any) -> None:
    """Reset a data iterator. Any other iterable starts again by itself, if it can."""
    if hasattr(source, "reset"):
        source.reset()


class DataIter:
    """A source of batches, which `reset` starts again.

    A subclass has `provide_data` and `provide_label`, and defines either `next`, or `iter_next`
    with `getdata` and its kin.
    """

    provide_data: Any
    provide_label: Any

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.next()

    def reset(self) -> None:
        """Go back to the first batch."""

    def next(self) -> Any:
        """The next batch. Raises `StopIteration` at the end of the epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def iter_next(self) -> bool:
        """Move to the next batch, and tell whether there is one."""
        raise ContractError(f"{type(self).__name__} defines neither next nor iter_next")

    def getdata(self) -> Any:
        """The current batch's list of inputs."""

    def getlabel(self) -> Any:
        """The current batch's list of labels."""

    def getindex(self) -> Any:
        """The positions of the current batch's examples in the data set."""

    def getpad(self) -> Any:
        """How many rows at the end of the current batch only fill it."""


class WholeBatchIter(DataIter):
    """An iterator whose `_fetch` gives whole batches, and None at the end."""

    current_batch: Any = None

    def _fetch(self) -> Any:
        raise NotImplementedError

    def iter_next(self) -> bool:
        self.current_batch = self._fetch()
        return self.current_batch is not None

    def next(self) -> Any:
        if not self.iter_next():
            raise StopIteration
        return self.current_batch

    def getdata(self) -> Any:
        return self.current_batch.data

    def getlabel(self) -> Any:
        return self.current_batch.label

    def getindex(self) -> Any:
        return self.current_batch.index

    def getpad(self) -> Any:
        return self.current_batch.pad


class ResizeIter(WholeBatchIter):
    """Gives `size` batches an epoch, starting `data_iter` again whenever it runs out."""

    def __init__(self, data_iter: Any, size: int, reset_internal: bool = True) -> None:
        super().__init__(getattr(data_iter, "batch_size", 0))
        self.data_iter, self.size, self.reset_internal = data_iter, size, reset_internal
        self.provide_data = getattr(data_iter, "provide_data", None)
        self.provide_label = getattr(data_iter, "provide_label", None)
        self.cur, self._batches = 0, iter(data_iter)

    def __length_hint__(self) -> int:
        return self.size - self.cur

    def reset(self) -> None:
        self.cur = 0
        if self.reset_internal:
            self._restart()

    def _restart(self) -> None:
        start_again(self.data_iter)
        self._batches = iter(self.data_iter)

    def _fetch(self) -> Any:
        if self.cur >= self.size:
            return None
        if (batch := next(self._batches, None)) is None:
            self._restart()
            if (batch := next(self._batches, None)) is None:
                raise DataError("the iterator that is being resized has no batches")
        self.cur += 1
        return as_batch(batch)
