"""Sparse values as plain NumPy arrays: what a sparse NDArray holds, and a sparse kernel gets."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from ophost.array.spec import spec_of
from ophost.errors import SparseFormatError
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import Array, DType, Shape
from ophost.runtime.memory import allocating


class SparseData:
    """`data` has one entry for each stored position, and `indices` tells where these are.

    Those that the host hands out are well formed. Their index arrays are int64 and never change.
    """

    stype: ClassVar[str]
    _index_names: ClassVar[tuple[str, ...]]
    #: What has been derived from the positions. None until they are checked and frozen.
    _derived: dict[Any, Any] | None = None

    def __init__(self, data: Array, indices: Array, shape: Shape) -> None:
        self.data, self.indices, self.shape = data, indices, tuple(shape)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @classmethod
    def zeros(cls, shape: Shape, dtype: Any) -> Self:
        """One that stores nothing."""
        raise NotImplementedError

    @classmethod
    def from_dense(cls, dense: Array) -> Self:
        """One that stores all but the zeros."""
        raise NotImplementedError

    def keys(self) -> Array:
        """One number for each stored position, ascending."""
        raise NotImplementedError

    def with_keys(self, keys: Array, data: Array) -> Self:
        """One of the same shape that stores `data` at the positions with these ascending keys."""
        raise NotImplementedError

    def positions(self) -> tuple[Array, ...]:
        """The index that picks the stored positions out of a dense array of this shape."""
        raise NotImplementedError

    def take(self, rows: Array | range) -> Self:
        """A copy of these rows, which are in range."""
        raise NotImplementedError

    def with_data(self, data: Array) -> Self:
        """One with other values at the same positions."""
        other = object.__new__(type(self))
        other.__dict__ = {**self.__dict__, "data": data}
        return other

    def find(self, keys: Array) -> Array:
        """The place in `data` of each key, or -1 if it is not stored."""
        own = self.keys()
        if not len(own):
            return np.full(keys.shape, -1)
        places = np.minimum(np.searchsorted(own, keys), len(own) - 1)
        return np.where(own[places] == keys, places, -1)

    def values_at(self, keys: Array) -> Array:
        """The entry for each key, with zeros for those that are not stored."""
        if not len(self.data):
            return np.zeros((len(keys), *self.data.shape[1:]), self.dtype)
        places = self.find(keys)
        values: Array = self.data.take(places, axis=0)
        values[places < 0] = 0
        return values

    def plus(self, other: Self) -> Self:
        """The sum with one of the same kind and shape. It stores what either of them does."""
        own, others = self.keys(), other.keys()
        keys = np.concatenate([own, others])
        keys.sort(kind="stable")  # which merges the two runs
        keys = keys[np.diff(keys, prepend=-1) > 0]
        total = np.zeros((len(keys), *self.data.shape[1:]), self.dtype)
        total[np.searchsorted(keys, own)] = self.data
        with np.errstate(all="ignore"):
            total[np.searchsorted(keys, others)] += other.data
        return self.with_keys(keys, total)

    def todense(self) -> Array:
        """A new dense array. Raises `AllocationError` if it cannot fit in memory."""
        dense: Array = spec_of(self.shape, self.dtype, CPU).zeros()
        dense[self.positions()] = self.data
        return dense

    def derived(self, compute: Callable[[Self], Any]) -> Any:
        """`compute(self)`, which reads only the positions, remembered for as long as they live."""
        if self._derived is None:
            return compute(self)
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]

    def check_format(self, full_check: bool = True) -> None:
        """Raise a `SparseFormatError` for faulty shapes, and with `full_check` faulty indices."""
        raise NotImplementedError

    def _sealed(self, copy: bool = True) -> Self:
        """The same, checked, with index arrays that nobody can change: copies, or else its own."""
        if self._derived is not None:
            self.check_format(full_check=False)
            return self
        own = self.with_data(self.data)
        for name in self._index_names:
            index = np.asarray(getattr(self, name))
            if index.dtype.kind not in "iu":
                raise SparseFormatError(f"{name} should hold integers, but is {index.dtype}")
            setattr(own, name, index.astype(np.int64, "C", copy=copy))
        own.check_format()
        return own.trusted()

    def trusted(self) -> Self:
        """Itself, which the host will neither check nor copy the indices of.

        The caller vouches that it is well formed, with contiguous int64 index arrays that nothing
        writes to from now on.
        """
        for name in self._index_names:
            getattr(self, name).setflags(write=False)
        self._derived = {}
        return self


class RowSparse(SparseData):
    """Row `indices[i]` of the array is `data[i]`. All other rows are zero."""

    stype = "row_sparse"
    _index_names = ("indices",)

    @property
    def is_full(self) -> bool:
        """Whether every row is stored, so that `data` is the dense array."""
        return len(self.indices) == self.shape[0]

    @classmethod
    def zeros(cls, shape: Shape, dtype: Any) -> Self:
        return cls(np.zeros((0, *shape[1:]), dtype), np.zeros(0, np.int64), shape).trusted()

    @classmethod
    def from_dense(cls, dense: Array) -> Self:
        rows = np.flatnonzero(dense.any(axis=tuple(range(1, dense.ndim))))
        return cls(dense[rows], rows, dense.shape).trusted()

    def keys(self) -> Array:
        return self.indices

    def with_keys(self, keys: Array, data: Array) -> Self:
        return type(self)(data, keys, self.shape)

    def positions(self) -> tuple[Array, ...]:
        return (self.indices,)

    def find(self, keys: Array) -> Array:
        return keys if self.is_full else super().find(keys)

    def take(self, rows: Array | range) -> Self:
        shape = (len(rows), *self.shape[1:])
        if isinstance(rows, range) and rows.step == 1:  # which may be far more than are stored
            part = slice(*np.searchsorted(self.indices, (rows.start, rows.stop)))
            return type(self)(self.data[part].copy(), self.indices[part] - rows.start, shape)
        places = self.find(np.asarray(rows, np.int64))
        stored = np.flatnonzero(places >= 0)
        return type(self)(self.data[places[stored]], stored, shape)

    def check_format(self, full_check: bool = True) -> None:
        data, rows, shape = self.data, self.indices, self.shape
        if rows.ndim != 1 or not shape or data.shape != (len(rows), *shape[1:]):
            raise SparseFormatError(
                f"row_sparse shape error: data {data.shape} should be one row of an array of "
                f"shape {shape} for each of the indices {rows.shape}"
            )
        if not full_check or not len(rows):
            return
        if rows[0] < 0 or rows[-1] >= shape[0] or (rows[1:] <= rows[:-1]).any():
            raise SparseFormatError(
                "row_sparse index error: indices should be in ascending order without repeats, "
                f"non-negative and less than the {shape[0]} rows, but are {rows}"
            )


class Csr(SparseData):
    """Row `i` has `data[k]` in column `indices[k]`, for `k` from `indptr[i]` to `indptr[i + 1]`."""

    stype = "csr"
    _index_names = ("indices", "indptr")

    def __init__(self, data: Array, indices: Array, indptr: Array, shape: Shape) -> None:
        super().__init__(data, indices, shape)
        self.indptr = indptr

    @classmethod
    def zeros(cls, shape: Shape, dtype: Any) -> Self:
        _check_matrix(shape)
        with allocating(f"the row pointers of a csr array of shape {shape}"):
            pointers = np.zeros(shape[0] + 1, np.int64)
        return cls(np.zeros(0, dtype), np.zeros(0, np.int64), pointers, shape).trusted()

    @classmethod
    def from_dense(cls, dense: Array) -> Self:
        nothing, keys = cls.zeros(dense.shape, dense.dtype), np.flatnonzero(dense != 0)
        return nothing.with_keys(keys, dense.reshape(-1)[keys]).trusted()

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """From any SciPy matrix. `data` is its own, if it is CSR, sorted and without repeats."""
        _check_matrix(matrix.shape)
        if matrix.format == "csc":
            cls.from_scipy(matrix.T)  # a check, as SciPy would convert it without one
        matrix = matrix.tocsr()
        data, indices, indptr = matrix.data, matrix.indices.astype(np.int64), matrix.indptr
        own = cls(data, indices, indptr.astype(np.int64), matrix.shape)
        own.check_format(full_check=False)
        own._check_pointers()
        if not own._has_ascending_columns() and own._are_in_range(indices):
            matrix = own.with_data(data.copy()).toscipy()
            matrix.sum_duplicates()
            own = cls(matrix.data, matrix.indices, matrix.indptr, matrix.shape)
        return own._sealed(copy=False)

    def toscipy(self) -> Any:
        """A `scipy.sparse.csr_matrix` on the very `data`, with index arrays of its own."""
        import scipy.sparse

        parts = (self.data, self.indices.copy(), self.indptr.copy())
        matrix = scipy.sparse.csr_matrix(parts, shape=self.shape)
        matrix.data = self.data  # which SciPy copies if it is a small part of its base
        return matrix

    def keys(self) -> Array:
        rows, columns = self.positions()
        keys: Array = rows * self.shape[1] + columns
        return keys

    def with_keys(self, keys: Array, data: Array) -> Self:
        rows, width = self.shape
        pointers = np.searchsorted(keys, np.arange(rows + 1) * width)
        return type(self)(data, keys % max(width, 1), pointers, self.shape)

    def positions(self) -> tuple[Array, ...]:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.indptr)), self.indices

    def take(self, rows: Array | range) -> Self:
        shape = (len(rows), self.shape[1])
        if isinstance(rows, range) and rows.step == 1:
            pointers = self.indptr[rows.start : rows.start + len(rows) + 1]
            part = slice(pointers[0], pointers[-1])
            data, indices = self.data[part].copy(), self.indices[part].copy()
            return type(self)(data, indices, pointers - pointers[0], shape)
        chosen = np.asarray(rows, np.int64)
        starts = self.indptr[chosen]
        lengths = self.indptr[chosen + 1] - starts
        pointers = np.concatenate([[0], np.cumsum(lengths)])
        places = np.repeat(starts - pointers[:-1], lengths) + np.arange(pointers[-1])
        return type(self)(self.data[places], self.indices[places], pointers, shape)

    def check_format(self, full_check: bool = True) -> None:
        data, columns, shape = self.data, self.indices, self.shape
        _check_matrix(shape)
        if data.ndim != 1 or columns.shape != data.shape or self.indptr.shape != (shape[0] + 1,):
            raise SparseFormatError(
                f"csr shape error: data {data.shape} and indices {columns.shape} should be vectors "
                f"of one length, and indptr {self.indptr.shape} one longer than the {shape[0]} rows"
            )
        if not full_check:
            return
        self._check_pointers()
        if not (self._has_ascending_columns() and self._are_in_range(self._outermost_columns())):
            raise SparseFormatError(
                "csr index error: each row's indices should be in ascending order without repeats, "
                f"non-negative and less than the {shape[1]} columns, but are {columns}"
            )

    def _check_pointers(self) -> None:
        pointers, count = self.indptr, len(self.indices)
        if pointers[0] != 0 or pointers[-1] != count or (pointers[1:] < pointers[:-1]).any():
            raise SparseFormatError(
                "csr pointer error: indptr should start at 0, never decrease, and end at the "
                f"number of indices ({count}), but is {pointers}"
            )

    def _outermost_columns(self) -> Array:
        """Those on either side of each row's start and end, which bound all that ascend between."""
        if len(self.indices) <= 2 * len(self.indptr):
            return self.indices
        return self.indices.take(np.concatenate([self.indptr, self.indptr - 1]), mode="clip")

    def _are_in_range(self, columns: Array) -> bool:
        return not len(columns) or bool(columns.min() >= 0 and columns.max() < self.shape[1])

    def _has_ascending_columns(self) -> bool:
        is_fine = np.empty(len(self.indices) + 1, bool)
        np.greater(self.indices[1:], self.indices[:-1], out=is_fine[1:-1])
        is_fine[self.indptr] = True  # a new row may start anywhere. This sets both ends too
        return bool(is_fine.all())


def _check_matrix(shape: Shape) -> None:
    if len(shape) != 2:
        raise SparseFormatError(f"csr shape error: a matrix has two axes, but the shape is {shape}")


KINDS: dict[str, type[SparseData]] = {"row_sparse": RowSparse, "csr": Csr}
