"""The sparse array types. `ophost.nd.methods` attaches what needs an operator or the tape."""

from typing import Any, NoReturn

import numpy as np

from ophost.array import indexing
from ophost.array.ndarray import NDArray, copy_of, read_only_view
from ophost.array.sparse_data import KINDS, Csr, RowSparse, SparseData
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.errors import (
    BoundsError,
    DeviceError,
    ReadOnlyError,
    ShapeError,
    SparseFormatError,
    UnsupportedError,
)
from ophost.runtime.context import ABSTRACT, Context
from ophost.runtime.dtypes import Array, DType


class _Contents:
    """A sparse array's value. It hangs on the storage, as all views must see it replaced."""

    is_spare = False  # a gradient that nothing else holds, so that it can be taken over
    matrix: Any = None  # the SciPy matrix that shares the value's `data`
    shared: Array | None = None  # what that matrix's `data` was when its indices were read

    def __init__(self, value: SparseData) -> None:
        self.value = value


class BaseSparseNDArray(NDArray):
    """An array that stores only some of its values. The others are zero."""

    __slots__ = ("_is_writable",)

    def __init__(self, spec: Spec, storage: Storage, is_writable: bool = True) -> None:
        self._spec, self._storage, self._entry = spec, storage, None
        self._is_writable = is_writable

    @property
    def _unchecked(self) -> SparseData:
        self._storage.wait()
        contents: _Contents = self._storage.sparse
        matrix = contents.matrix
        if matrix is None:
            return contents.value
        # SciPy has index arrays of its own, so they are read again if it has moved the values.
        if matrix.data is not contents.shared or matrix.nnz != len(contents.value.data):
            self._share(Csr.from_scipy(matrix), matrix)
            self._storage.version += 1
        return self._storage.sparse.value  # type: ignore[no-any-return]

    @property
    def _value(self) -> SparseData:
        """The way to the values for all that computes, which so never meets a malformed array."""
        storage = self._storage
        is_current = not storage.is_busy and storage.sparse.matrix is None
        value: SparseData = storage.sparse.value if is_current else self._unchecked
        if value._derived is None:
            value = storage.sparse.value = value._sealed(copy=False)
        return value

    def _share(self, value: SparseData, matrix: Any) -> None:
        if (value.shape, value.dtype) != (self.shape, self._spec.dtype):
            raise SparseFormatError(
                f"the SciPy matrix that shares this array has become {value.dtype} {value.shape}"
            )
        # A view of our own, since the user may give theirs another shape or dtype in place.
        contents = _Contents(
            value.with_data(np.require(value.data, requirements=["C", "A"]).view())
        )
        contents.matrix, contents.shared = matrix, matrix.data
        self._storage.expose(contents.value.data)
        self._storage.sparse = contents

    @property
    def _data(self) -> Array:  # type: ignore[override]
        """The dense values, read-only, for code that knows no sparse storage."""
        value = self._value
        is_full = isinstance(value, RowSparse) and value.is_full
        return read_only_view(value.data if is_full else value.todense())

    @property
    def stype(self) -> str:
        return self._spec.stype

    @property
    def writable(self) -> bool:
        return self._is_writable

    @property
    def data(self) -> NDArray:
        """A copy of the stored values."""
        self._refuse_to_leave_tape("taking the data of")
        return copy_of(self._unchecked.data, self.context)

    @property
    def indices(self) -> NDArray:
        """A copy of the stored rows' numbers, or for a CSR matrix the stored values' columns."""
        return copy_of(self._unchecked.indices, self.context)

    def check_format(self, full_check: bool = True) -> None:
        """Raise a `SparseFormatError` for faulty shapes, and with `full_check` faulty indices."""
        (self._value if full_check else self._unchecked).check_format(full_check=False)

    def asnumpy(self) -> Array:
        """A copy as a dense NumPy array."""
        return self._value.todense()

    def detach(self) -> NDArray:
        self._storage.viewed = True
        return self._rewrapped()

    def _read_only(self) -> NDArray:
        return type(self)(self._spec, self._storage, False)

    def _rewrapped(self) -> NDArray:
        return type(self)(self._spec, self._storage, self._is_writable)

    def _copy(self, ctx: Context | None = None, dtype: DType | None = None) -> NDArray:
        value = self._value
        return wrap(value.with_data(value.data.astype(dtype or value.dtype)), ctx or self.context)

    def _refuse_in_place(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            f"a {self.stype} array has no dense memory to reshape, share or write a part of. "
            "Use tostype('default')."
        )

    _view = _for_writing = __dlpack__ = reshape = _refuse_in_place

    def _begin_write(self) -> None:
        if not self._is_writable:
            raise ReadOnlyError(
                "this array is read-only, as an operator's inputs are. Change a copy() of it."
            )
        self._storage.wait(to_write=True)
        self._storage.version += 1

    def _replace(self, value: SparseData) -> None:
        """Take over a value of this array's kind, shape and dtype."""
        self._begin_write()
        storage = self._storage
        storage.sparse, storage.exposed, storage.lent = _Contents(value), False, None

    def _assign(self, value: Any, index: Any = ...) -> None:
        if index is not ...:
            self._refuse_in_place()
        kind, spec = KINDS[self.stype], self._spec
        if isinstance(value, BaseSparseNDArray) and value.shape != spec.shape:
            raise ShapeError(f"cannot assign values of shape {value.shape} to shape {spec.shape}")
        if type(value) is type(self):
            self._replace(value._value.with_data(value._value.data.astype(spec.dtype)))
        elif isinstance(value, int | float) and value == 0:
            self._replace(kind.zeros(spec.shape, spec.dtype))
        else:
            dense = NDArray(spec.empty(), spec.stored_as("default"), Storage())
            dense._assign(value)
            self._replace(kind.from_dense(dense._data))

    def _rows(self, key: Any) -> NDArray:
        """`self[key]`: a copy of some rows. One row keeps its axis."""
        count = self.shape[0]
        try:
            (item,) = indexing.numpy_key(key)
            if isinstance(item, slice):
                rows: Any = range(count)[item]
            else:
                rows = np.atleast_1d(item)
                if rows.ndim > 1 or rows.dtype.kind not in "iu":
                    raise TypeError
        except (TypeError, ValueError):
            raise BoundsError(
                f"a {self.stype} array is indexed by rows alone: an integer, a slice or a vector"
            ) from None
        if not isinstance(rows, range):
            if ((rows < -count) | (rows >= count)).any():
                raise BoundsError(f"the rows {rows} are not all within the shape {self.shape}")
            rows = rows.astype(np.int64) % max(count, 1)
        return wrap(self._value.take(rows).trusted(), self.context)

    def __reduce__(self) -> tuple[Any, ...]:
        value = self._value.with_data(self._value.data.copy())
        value._derived = None
        return wrap, (value, self.context)

    def __repr__(self) -> str:
        return f"\n<{type(self).__name__} {'x'.join(map(str, self.shape))} @{self.context}>"


class CSRNDArray(BaseSparseNDArray):
    """A matrix in compressed sparse rows. Make one with `nd.sparse.csr_matrix`."""

    __slots__ = ()

    @property
    def indptr(self) -> NDArray:
        """A copy of where each row starts in `data` and `indices`, and where the last one ends."""
        return copy_of(self._unchecked.indptr, self.context)  # type: ignore[attr-defined]

    def asscipy(self) -> Any:
        """A `scipy.sparse.csr_matrix` that shares the stored values, unless these are read-only."""
        self._refuse_to_leave_tape("exporting")
        value: Any = self._value
        if not self._is_writable:
            return value.with_data(value.data.copy()).toscipy()
        if self._storage.sparse.matrix is None:
            self._share(value, value.toscipy())
        return self._storage.sparse.matrix


class RowSparseNDArray(BaseSparseNDArray):
    """An array that stores some of its rows whole. Make one with `nd.sparse.row_sparse_array`."""

    __slots__ = ()

    def _filled(self) -> NDArray:
        """Store every row from now on, to be written through the dense array that is returned."""
        value: Any = self._value
        self._begin_write()
        if not value.is_full:
            value = RowSparse(value.todense(), np.arange(len(self)), self.shape).trusted()
            self._storage.sparse = _Contents(value)
        return NDArray(value.data, self._spec.stored_as("default"), Storage())


_CLASSES = {"row_sparse": RowSparseNDArray, "csr": CSRNDArray}


def wrap(value: SparseData, ctx: Context) -> BaseSparseNDArray:
    """A new array that owns `value`, which is checked when it is first used."""
    if ctx.device_type != "cpu":
        raise DeviceError(f"a sparse array lives on the CPU, not on {ctx}")
    return wrap_as(value, spec_of(value.shape, value.dtype, ctx, value.stype))


def wrap_as(value: SparseData, spec: Spec, is_writable: bool = True) -> BaseSparseNDArray:
    """`wrap`, for a value that is known to have this spec."""
    storage = Storage()
    storage.sparse = _Contents(value)
    return _CLASSES[spec.stype](spec, storage, is_writable)


def zeros_of(spec: Spec) -> NDArray:
    """A new array of zeros, in any storage type."""
    if spec.stype == "default":
        return NDArray(spec.zeros(), spec, Storage())
    return wrap(KINDS[spec.stype].zeros(spec.shape, spec.dtype), spec.ctx)


def converted(array: NDArray, stype: str) -> NDArray:
    """A copy in this storage type."""
    spec = array._spec.stored_as(stype)
    if array.stype == stype or array.context is ABSTRACT:
        return array._copy()
    if stype == "default":
        return NDArray(array.asnumpy(), spec, Storage())
    return wrap(KINDS[stype].from_dense(array._data), spec.ctx)


def is_scipy_matrix(source: Any) -> bool:
    return hasattr(source, "tocsr")  # without importing SciPy
