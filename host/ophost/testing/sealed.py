"""A device made of main memory that only its own namespace can touch.

It shows, without hardware, whether code would work on a real one. Like CuPy, it refuses to mix its
arrays with NumPy's or to be read as one, and has only part of NumPy's interface.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ophost.runtime.backend import DeviceBackend
from ophost.runtime.dtypes import Array

_ATTRIBUTES = {"dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"}
_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumsum", "diagonal"),
    *("fill", "item", "max", "mean", "min", "partition", "prod", "ravel", "repeat", "reshape"),
    *("sort", "squeeze", "sum", "swapaxes", "take", "transpose", "view"),
}
_REFUSED_OPTIONS = {"initial", "subok"}
_DLPACK_TYPE = 12  # kDLExtDev, which is set aside for such tests


class _Activity(threading.local):
    device_id: int | None = None


_activity = _Activity()


def _opened(value: Any) -> Any:
    """The NumPy arrays behind an argument."""
    if isinstance(value, SealedArray):
        if value.device_id != _activity.device_id:
            raise RuntimeError(f"an array of device {value.device_id} is used while it is inactive")
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array cannot be mixed with a device's. Use call.xp.asarray().")
    return type(value)(map(_opened, value)) if type(value) in (list, tuple) else value


def _sealed(result: Any, given: list["SealedArray"]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_sealed(each, given) for each in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    base = None
    for array in given:
        if result is array._values:
            return array
        if result.base is not None and np.may_share_memory(result, array._values):
            base = array if array.base is None else array.base
    values = np.asarray(result)
    values.setflags(write=True)  # no view on a device is read-only
    return SealedArray(values, base)


def _arrays_in(values: Any) -> Iterator["SealedArray"]:
    for value in values:
        if isinstance(value, SealedArray):
            yield value
        elif type(value) in (list, tuple):
            yield from _arrays_in(value)


def _run(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if refused := options.keys() & _REFUSED_OPTIONS:
        raise TypeError(f"a device's {function.__name__} takes no {refused.pop()}")
    result = function(*_opened(args), **{name: _opened(value) for name, value in options.items()})
    return _sealed(result, list(_arrays_in([*args, *options.values()])))


class _Flags:
    def __init__(self, values: Array) -> None:
        self.c_contiguous = values.flags.c_contiguous


class SealedArray(NDArrayOperatorsMixin):
    def __init__(self, values: Array, base: "SealedArray | None" = None) -> None:
        if _activity.device_id is None:
            raise RuntimeError("an array is made while no device is active")
        self._values, self.base, self.device_id = values, base, _activity.device_id
        self.flags = _Flags(values)

    def __getattr__(self, name: str) -> Any:
        if name in _ATTRIBUTES:
            return getattr(self._values, name)
        if name in _METHODS:
            return functools.partial(_run, getattr(np.ndarray, name), self)
        raise AttributeError(f"a device's array has no {name!r}")

    @property
    def T(self) -> Any:
        return self.transpose()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("NumPy cannot read an array that is on a device")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if "where" in options or (method != "__call__" and ufunc is not np.add):
            return NotImplemented
        with np.errstate(all="ignore"):
            return _run(getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _run(function, *args, **options)

    def __getitem__(self, key: Any) -> Any:
        return _run(np.ndarray.__getitem__, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        with np.errstate(all="ignore"):
            _run(np.ndarray.__setitem__, self, key, value)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(_opened(self))

    def __int__(self) -> int:
        return int(_opened(self))

    def __float__(self) -> float:
        return float(_opened(self))

    def __str__(self) -> str:
        return str(self._values)

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_TYPE, self.device_id


class _Sealing:
    """The functions of a module, or the methods of an object, on sealed arrays."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._source, name)
        is_function = callable(member) and not isinstance(member, type)
        return functools.partial(_run, member) if is_function else member


class _Namespace(_Sealing):
    ndarray = SealedArray

    def asarray(self, values: Any, dtype: Any = None) -> Any:
        if isinstance(values, SealedArray):
            return _run(np.asarray, values, dtype)
        return SealedArray(np.array(values, dtype))

    array = asarray

    def from_dlpack(self, source: Any) -> SealedArray:
        return SealedArray(np.from_dlpack(source))


class SealedDevice(DeviceBackend):
    """Two such devices. Declare them as `Device("sealed", SealedDevice)`."""

    xp = _Namespace(np)
    dlpack_type = _DLPACK_TYPE

    def __init__(self, device_id: int) -> None:
        super().__init__(device_id)
        #: How many arrays have been copied to it and from it, and how often it was waited for.
        self.uploads = self.downloads = self.waits = 0

    @classmethod
    def count(cls) -> int:
        return 2

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, _activity.device_id = _activity.device_id, self.device_id
        try:
            yield
        finally:
            _activity.device_id = outer

    def upload(self, values: Array) -> SealedArray:
        self.uploads += 1
        return SealedArray(values.copy())

    def download(self, array: SealedArray) -> Array:
        self.downloads += 1
        return np.array(_opened(array), order="C")

    def address(self, array: SealedArray) -> int:
        return array._values.ctypes.data

    def synchronize(self) -> None:
        self.waits += 1

    def random_stream(self, seed: int) -> Any:
        return _Sealing(np.random.default_rng(seed))
