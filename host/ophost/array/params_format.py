"""MXNet's `.params` format. docs/files.md has the layout."""

import math
import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from ophost.array.creation import zeros
from ophost.array.ndarray import NDArray
from ophost.array.spec import spec_of
from ophost.array.storage import Storage
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import DTYPES, TYPE_CODES, Array, DType, Shape
from ophost.runtime.memory import PHYSICAL_BYTES

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)
_MOST_AXES = 32
_BFLOAT16 = 12


def write(file: BinaryIO, arrays: Sequence[NDArray], names: Sequence[str]) -> None:
    file.write(struct.pack("<QQQ", _LIST_MAGIC, 0, len(arrays)))
    for array in arrays:
        data, rank = array._data, array.ndim
        code = TYPE_CODES[data.dtype]
        file.write(struct.pack(f"<Iii{rank}qiii", _V2, _DENSE, rank, *data.shape, 1, 0, code))
        file.write(data.reshape(-1).data)
    file.write(struct.pack("<Q", len(names)))
    for name in map(str.encode, names):
        file.write(struct.pack("<Q", len(name)) + name)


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

    def _claim(self, nbytes: int) -> None:
        if nbytes > self.left:
            at = self._file.tell()
            raise ValueError(
                f"it is truncated: {nbytes} bytes should follow byte {at}, but {self.left} do"
            )
        self.left -= nbytes

    def take(self, nbytes: int) -> bytes:
        self._claim(nbytes)
        return bytes(self._file.read(nbytes))

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def count(self, what: str) -> int:
        (count,) = self.numbers("Q")
        if count > self.left:
            raise ValueError(f"it is truncated: it claims {count} {what} in {self.left} bytes")
        return count

    def _shape(self, rank: int | None = None, extent: str = "q") -> Shape:
        rank = self.numbers("i")[0] if rank is None else rank
        if not 0 <= rank <= _MOST_AXES:
            raise ValueError(f"an array claims {rank} axes")
        shape = self.numbers(extent * rank)
        if min(shape, default=0) < 0:
            raise ValueError(f"an array claims the shape {shape}")
        return shape

    def _dtype(self) -> DType:
        (code,) = self.numbers("i")
        if code == _BFLOAT16:
            raise ValueError("an array is of bfloat16. Save it as float32.")
        if not 0 <= code < len(DTYPES):
            raise ValueError(f"an array has the unknown type code {code}")
        return DTYPES[code]

    def _values(self, shape: Shape, dtype: DType) -> NDArray:
        self._claim(math.prod(shape) * dtype.itemsize)
        array = zeros(shape, CPU, dtype)
        if self._file.readinto(array._data.reshape(-1).view(np.uint8).data) != array._data.nbytes:
            raise ValueError("it was truncated while being read")
        return array

    def array(self) -> NDArray:
        (magic,) = self.numbers("I")
        kind = self.numbers("i")[0] if magic in (_V2, _V3) else _DENSE
        if kind not in (_DENSE, _ROW_SPARSE, _CSR):
            raise ValueError(f"an array has the unknown storage type {kind}")
        stored = () if kind == _DENSE else self._shape()
        # The oldest version has no magic number, and starts with its rank.
        shape = self._shape() if magic in (_V1, _V2, _V3) else self._shape(magic, "I")
        if not shape and magic != _V3:
            return zeros(0, CPU)  # MXNet's placeholder for no array
        self.numbers("ii")  # the device, which is ignored
        dtype = self._dtype()
        if kind == _DENSE:
            return self._values(shape, dtype)
        layouts = [(self._dtype(), self._shape()) for _ in range(kind)]
        if not math.prod(stored):
            # MXNet writes this shape before it waits for the array to be computed, and so on
            # reading takes it from the last index array.
            stored = (math.prod(layouts[-1][1]), *shape[kind:])
        values = self._values(stored, dtype)._data
        indices = [self._values(extents, index_type)._data for index_type, extents in layouts]
        return _densified(shape, values, *indices)


def _densified(shape: Shape, values: Array, *indices: Array) -> NDArray:
    """A row-sparse array, from its row numbers, or a CSR one, from its pointers and columns."""
    problem = ValueError(f"a sparse array of shape {shape} has inconsistent indices")
    if len(shape) < len(indices) or any(i.ndim != 1 or i.dtype.kind != "i" for i in indices):
        raise problem
    if math.prod(shape) * values.itemsize > PHYSICAL_BYTES:
        raise ValueError(f"a sparse array of shape {shape} would not fit in memory as a dense one")
    # The file's length does not bound this shape. NumPy's zeros take memory only where they are
    # written, whereas the pool would fill them all.
    dense = NDArray(np.zeros(shape, values.dtype), spec_of(shape, values.dtype, CPU), Storage())
    if not values.size and not indices[-1].size and not indices[0].any():
        return dense
    if len(indices) == 2:
        pointers, columns = indices
        fits = len(shape) == 2 and len(pointers) == shape[0] + 1 and pointers[0] == 0
        if not fits or (pointers[1:] < pointers[:-1]).any() or pointers[-1] != len(columns):
            raise problem
        indices = (np.repeat(np.arange(shape[0]), np.diff(pointers)), columns)
    in_range = all(((i >= 0) & (i < n)).all() for i, n in zip(indices, shape, strict=False))
    if not in_range or values.shape != (len(indices[0]), *shape[len(indices) :]):
        raise problem
    if len(np.unique(np.ravel_multi_index(indices, shape[: len(indices)]))) < len(values):
        raise problem
    dense._data[indices] = values
    return dense
