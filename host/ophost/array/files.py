"""Save and load a list or a dict of arrays: as `.npz`, as `.safetensors`, or else as `.params`."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ophost.array import params_format
from ophost.array.atomic import atomic_write
from ophost.array.ndarray import NDArray, borrow, copy_of
from ophost.errors import AllocationError, DTypeError, FileFormatError, InputError
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import Array, as_dtype

Loaded = list[NDArray] | dict[str, NDArray]
_Contents = tuple[list[NDArray], list[str]]  # the names are empty for a list


def _keyed(arrays: Sequence[NDArray], names: Sequence[str]) -> dict[str, Array]:
    """For the formats that have only names. A list gets those that `np.savez` would give it."""
    keys = names or [f"arr_{index}" for index in range(len(arrays))]
    return {key: array._data for key, array in zip(keys, arrays, strict=True)}


def _unkeyed(found: Mapping[str, Array]) -> _Contents:
    numbered = [f"arr_{index}" for index in range(len(found))]
    names = [] if set(numbered) == set(found) else list(found)
    values = [np.asarray(found[key]) for key in names or numbered]
    return [copy_of(value, CPU, as_dtype(value.dtype)) for value in values], names


def _write_npz(file: BinaryIO, arrays: Sequence[NDArray], names: Sequence[str]) -> None:
    # Not np.savez, whose own parameters could not be names.
    with zipfile.ZipFile(file, "w") as archive:
        for key, data in _keyed(arrays, names).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, data)


def _read_npz(file: BinaryIO) -> _Contents:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _unkeyed(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, NotImplementedError) as error:
        raise ValueError(error) from None


def _write_safetensors(file: BinaryIO, arrays: Sequence[NDArray], names: Sequence[str]) -> None:
    import safetensors.numpy

    file.write(safetensors.numpy.save(_keyed(arrays, names)))


def _read_safetensors(file: BinaryIO) -> _Contents:
    import safetensors.numpy

    try:
        return _unkeyed(dict(sorted(safetensors.numpy.load(file.read()).items())))
    except (safetensors.SafetensorError, KeyError) as error:  # the second for a dtype NumPy lacks
        raise ValueError(error) from None


_PARAMS = (params_format.read, params_format.write)
_FORMATS = {
    ".npz": (_read_npz, _write_npz),
    ".safetensors": (_read_safetensors, _write_safetensors),
}


def save(fname: str | os.PathLike[str], data: Any) -> None:
    """Write an array, a list of them, or a dict of them. A failure leaves the old file whole."""
    names = list(data) if isinstance(data, Mapping) else []
    is_single = not isinstance(data, Mapping | list | tuple)
    values = [data] if is_single else [data[name] for name in names] or list(data)
    if not all(isinstance(name, str) for name in names):
        raise InputError("the names of arrays should be text")
    if not all(isinstance(value, NDArray | np.ndarray) for value in values):
        raise InputError("save takes an array, a list of arrays, or a dict of arrays")
    arrays = [value if isinstance(value, NDArray) else borrow(value) for value in values]
    with atomic_write(fname) as file:
        _FORMATS.get(Path(fname).suffix.lower(), _PARAMS)[1](file, arrays, names)


def load(fname: str | os.PathLike[str]) -> Any:
    """The list or dict of arrays in a file, on the CPU. A sparse array is loaded as a dense one."""
    with open(fname, "rb") as file:
        return _load(_FORMATS.get(Path(fname).suffix.lower(), _PARAMS)[0], file, os.fspath(fname))


def load_frombuffer(buf: bytes) -> Any:
    """The same from the bytes of a `.params` file."""
    return _load(params_format.read, io.BytesIO(buf), "the buffer")


def _load(read: Callable[[BinaryIO], _Contents], file: BinaryIO, source: str) -> Loaded:
    try:
        arrays, names = read(file)
        if len(set(names)) < len(names):
            raise ValueError("two arrays have the same name")
    except (ValueError, DTypeError, AllocationError) as error:
        raise FileFormatError(f"cannot load {source}: {error}") from None
    return dict(zip(names, arrays, strict=True)) if names else arrays
