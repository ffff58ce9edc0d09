"""Save and load arrays: as `.npy`, `.npz` or `.safetensors` by extension, or else as `.params`."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, BinaryIO

import numpy as np

from ophost.array import params_format
from ophost.array.atomic import atomic_write
from ophost.array.ndarray import NDArray, borrow, copy_of
from ophost.errors import FileFormatError, InputError, OphostError
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import Array, as_dtype

Loaded = list[NDArray] | dict[str, NDArray]
_Contents = tuple[list[NDArray], list[str]]  # the names are empty for a list
_LONGEST_ZIP_NAME = 2**16 - 1 - len(".npy")


def _keyed(arrays: Sequence[NDArray], names: Sequence[str]) -> dict[str, Array]:
    """For the formats that have only names. A list gets those that `np.savez` would give it."""
    keys = names or [f"arr_{index}" for index in range(len(arrays))]
    return {key: array._data for key, array in zip(keys, arrays, strict=True)}


def _unkeyed(keys: list[str], arrays: list[NDArray]) -> _Contents:
    numbered = [f"arr_{index}" for index in range(len(keys))]
    if set(numbered) != set(keys):
        return arrays, keys
    by_key = dict(zip(keys, arrays, strict=True))
    return [by_key[key] for key in numbered], []


def _imported(values: Array) -> NDArray:
    return copy_of(values, CPU, as_dtype(values.dtype))


@contextlib.contextmanager
def _parsing(kind: str) -> Iterator[None]:
    """Other libraries' parsers raise a dozen types of exception for a damaged file."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"it is not a sound {kind} file of numbers ({cause:.300})") from None


def _npy_array(file: IO[bytes]) -> NDArray:
    values = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):  # reaching the end is also what makes an archive test its checksum
        raise ValueError("there are more values than the shape has room for")
    return _imported(values)


def _write_npy(file: BinaryIO, arrays: Sequence[NDArray], names: Sequence[str]) -> None:
    if len(arrays) != 1:
        raise InputError(f"a .npy file holds one array, not {len(arrays)}. Use .npz.")
    np.save(file, arrays[0]._data)


def _read_npy(file: BinaryIO) -> _Contents:
    with _parsing(".npy"):
        return [_npy_array(file)], []


def _write_npz(file: BinaryIO, arrays: Sequence[NDArray], names: Sequence[str]) -> None:
    import zipfile

    if any("\0" in name or len(name.encode()) > _LONGEST_ZIP_NAME for name in names):
        raise InputError(f"a name in a .npz file has no NUL and at most {_LONGEST_ZIP_NAME} bytes")
    # Not np.savez, whose own parameters could not be names.
    with zipfile.ZipFile(file, "w") as archive:
        for key, data in _keyed(arrays, names).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, data)


def _read_npz(file: BinaryIO) -> _Contents:
    import zipfile

    # Not np.load, which takes "a.npy" for "a", and hides all but one member of a repeated name.
    with _parsing(".npz"), zipfile.ZipFile(file) as archive:
        arrays = [_npy_array(archive.open(member)) for member in archive.infolist()]
        return _unkeyed([name.removesuffix(".npy") for name in archive.namelist()], arrays)


def _write_safetensors(file: BinaryIO, arrays: Sequence[NDArray], names: Sequence[str]) -> None:
    import safetensors.numpy

    if "__metadata__" in names:
        raise InputError("the name __metadata__ is reserved in a .safetensors file")
    file.write(safetensors.numpy.save(_keyed(arrays, names)))


def _read_safetensors(file: BinaryIO) -> _Contents:
    import safetensors.numpy

    with _parsing(".safetensors"):
        found = safetensors.numpy.load(file.read())
        keys = sorted(found)  # the library's own order differs from run to run
        return _unkeyed(keys, [_imported(found[key]) for key in keys])


_PARAMS = (params_format.read, params_format.write)
_FORMATS = {
    ".npy": (_read_npy, _write_npy),
    ".npz": (_read_npz, _write_npz),
    ".safetensors": (_read_safetensors, _write_safetensors),
}


def _format_of(fname: str | os.PathLike[str]) -> tuple[Any, Any]:
    """The functions that read and write it."""
    return _FORMATS.get(os.path.splitext(fname)[1].lower(), _PARAMS)


def save(fname: str | os.PathLike[str], data: Any) -> None:
    """Write an array, a list of them, or a dict of them. A failure leaves the old file whole."""
    names = list(data) if isinstance(data, Mapping) else []
    is_single = not isinstance(data, Mapping | list | tuple)
    values = [data] if is_single else [data[name] for name in names] or list(data)
    for name in names:
        if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
            raise InputError(f"the name of an array should be Unicode text, but is {name!r}")
    if not all(isinstance(value, NDArray | np.ndarray) for value in values):
        raise InputError("save takes an array, a list of arrays, or a dict of arrays")
    arrays = [value if isinstance(value, NDArray) else borrow(value) for value in values]
    arrays = [array if array.context.is_cpu else array._copy(CPU) for array in arrays]
    with atomic_write(fname) as file:
        _format_of(fname)[1](file, arrays, names)


def load(fname: str | os.PathLike[str]) -> Any:
    """The list or dict of arrays in a file, on the CPU."""
    with open(fname, "rb") as file:
        return _load(_format_of(fname)[0], file, os.fspath(fname))


def load_frombuffer(buf: bytes) -> Any:
    """The same from the bytes of a `.params` file."""
    return _load(params_format.read, io.BytesIO(buf), "the buffer")


def _load(read: Callable[[BinaryIO], _Contents], file: BinaryIO, source: str) -> Loaded:
    try:
        arrays, names = read(file)
        if len(set(names)) < len(names):
            raise ValueError("two arrays have the same name")
    except (ValueError, MemoryError, OphostError) as error:
        raise FileFormatError(f"cannot load {source}: {error}") from None
    return dict(zip(names, arrays, strict=True)) if names else arrays
