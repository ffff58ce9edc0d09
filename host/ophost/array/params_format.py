"""MXNet's `.params` format. docs/files.md has the layout."""

import math
import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from ophost.array.creation import zeros
from ophost.array.ndarray import NDArray
from ophost.array.sparse import BaseSparseNDArray, wrap
from ophost.array.sparse_data import KINDS, Csr, RowSparse, SparseData
from ophost.array.spec import STORAGE_TYPES, spec_of
from ophost.array.storage import Storage
from ophost.errors import SparseFormatError
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import DTYPES, TYPE_CODES, Array, DType, Shape

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)
_MOST_AXES = 32
_BFLOAT16 = 12


def write(file: BinaryIO, arrays: Sequence[NDArray], names: Sequence[str]) -> None:
    file.write(struct.pack("<QQQ", _LIST_MAGIC, 0, len(arrays)))
    for array in arrays:
        _write_array(file, array)
    file.write(struct.pack("<Q", len(names)))
    for name in map(str.encode, names):
        file.write(struct.pack("<Q", len(name)) + name)


def _packed(shape: Shape) -> bytes:
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)


def _write_array(file: BinaryIO, array: NDArray) -> None:
    file.write(struct.pack("<Ii", _V2, STORAGE_TYPES.index(array.stype)))
    indices = []
    if isinstance(array, BaseSparseNDArray):
        value = array._value
        data, indices = value.data, [getattr(value, name) for name in value._index_names[::-1]]
        file.write(_packed(data.shape))
    else:
        data = array._data
    file.write(_packed(array.shape) + struct.pack("<iii", 1, 0, TYPE_CODES[data.dtype]))
    for index in indices:
        file.write(struct.pack("<i", TYPE_CODES[index.dtype]) + _packed(index.shape))
    for part in (data, *indices):
        file.write(part.reshape(-1).data)


def read(file: BinaryIO) -> tuple[list[NDArray], list[str]]:
    """The arrays and their names, if they have any. Raises ValueError for a faulty file."""
    reader = _Reader(file)
    start = reader.take(min(reader.left, 16))
    if len(start) < 16 or int.from_bytes(start[:8], "little") != _LIST_MAGIC:
        raise ValueError(f"it is not a .params file, as it starts with {start!r}")
    arrays = [reader.array() for _ in range(reader.count("arrays"))]
    count = reader.count("names")
    if count not in (0, len(arrays)):
        raise ValueError(f"it has {len(arrays)} arrays, but {count} names")
    names = [reader.take(reader.count("bytes of a name")).decode() for _ in range(count)]
    if reader.left:
        raise ValueError(f"{reader.left} bytes follow the end of its contents")
    return arrays, names


class _Reader:
    """Checks each size that the file claims against what is left of it, before allocating."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.left = file.seek(0, os.SEEK_END)
        file.seek(0)

    def _truncated(self, nbytes: int) -> ValueError:
        at = self._file.tell()
        return ValueError(
            f"it is truncated: {nbytes} bytes should follow byte {at}, but {self.left} do"
        )

    def take(self, nbytes: int) -> bytes:
        if nbytes > self.left:
            raise self._truncated(nbytes)
        self.left -= nbytes
        found: bytes = self._file.read(nbytes)
        return found

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def count(self, what: str) -> int:
        (count,) = self.numbers("<Q")
        if count > self.left:
            raise ValueError(f"it is truncated: it claims {count} {what} in {self.left} bytes")
        return count

    def _shape(self, rank: int | None = None, extent: str = "q") -> Shape:
        rank = self.numbers("<i")[0] if rank is None else rank
        if not 0 <= rank <= _MOST_AXES:
            raise ValueError(f"an array claims {rank} axes")
        shape = self.numbers("<" + extent * rank)
        if shape and min(shape) < 0:
            raise ValueError(f"an array claims the shape {shape}")
        return shape

    def _dtype(self, layout: str = "<i") -> DType:
        (code,) = self.numbers(layout)
        if code == _BFLOAT16:
            raise ValueError("an array is of bfloat16. Save it as float32.")
        if not 0 <= code < len(DTYPES):
            raise ValueError(f"an array has the unknown type code {code}")
        return DTYPES[code]

    def _values(self, shape: Shape, dtype: DType) -> NDArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > self.left:
            raise self._truncated(nbytes)
        self.left -= nbytes
        spec = spec_of(shape or (1,), dtype, CPU)
        data = spec.empty()
        if nbytes and self._file.readinto(data) != nbytes:
            raise ValueError("it was truncated while being read")
        return NDArray(data, spec, Storage())

    def array(self) -> NDArray:
        (magic,) = self.numbers("<I")
        kind = self.numbers("<i")[0] if magic in (_V2, _V3) else _DENSE
        if kind not in (_DENSE, _ROW_SPARSE, _CSR):
            raise ValueError(f"an array has the unknown storage type {kind}")
        stored = () if kind == _DENSE else self._shape()
        # The oldest version has no magic number, and starts with its rank.
        shape = self._shape() if magic in (_V1, _V2, _V3) else self._shape(magic, "I")
        if not shape and magic != _V3:
            return zeros(0, CPU)  # MXNet's placeholder for no array
        dtype = self._dtype("<8xi")  # after the device, which is ignored
        if kind == _DENSE:
            return self._values(shape, dtype)
        layouts = [(self._dtype(), self._shape()) for _ in range(kind)]
        if not math.prod(stored):
            # MXNet writes this shape before it waits for the array to be computed, and so on
            # reading takes it from the last index array.
            stored = (math.prod(layouts[-1][1]), *shape[kind:])
        values = self._values(stored, dtype)._data
        indices = [self._values(extents, index_type)._data for index_type, extents in layouts]
        try:
            return wrap(_sparse_value(shape, values, *indices), CPU)
        except SparseFormatError as error:
            raise ValueError(f"a sparse array has inconsistent indices: {error}") from None


def _sparse_value(shape: Shape, values: Array, *indices: Array) -> SparseData:
    """A row-sparse array, from its row numbers, or a CSR one, from its pointers and columns."""
    if not values.size and not indices[-1].size and not indices[0].any():
        return KINDS[STORAGE_TYPES[len(indices)]].zeros(shape, values.dtype)
    if any(index.dtype.kind != "i" for index in indices):
        raise SparseFormatError("they are not integers")
    # MXNet saves indices in whatever order it was given them.
    indices = tuple(index.astype(np.int64, copy=False) for index in indices)
    if len(indices) == 1:
        rows = RowSparse(values, indices[0], shape)
        rows.check_format(full_check=False)
        if (rows.indices[1:] < rows.indices[:-1]).any():
            order = rows.indices.argsort()
            rows = RowSparse(values[order], rows.indices[order], shape)
        return rows._sealed()
    matrix = Csr(values, indices[1], indices[0], shape)
    matrix.check_format(full_check=False)
    used = slice(matrix.indptr[-1])  # MXNet saves a sum with the room that it did not need
    matrix = Csr(values[used], matrix.indices[used], matrix.indptr, shape)
    matrix._check_pointers()
    if not matrix._has_ascending_columns():
        order = np.lexsort(matrix.positions()[::-1])
        matrix = Csr(values[order], matrix.indices[order], matrix.indptr, shape)
    return matrix._sealed()
