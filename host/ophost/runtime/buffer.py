"""The memory of an NDArray that is not on the CPU.

It answers the few requests that the host makes of a NumPy array, so the tape, the executor and
indexing serve every device, and CPU arrays pay for no test of where they are. Operators never see
one: they get the device's own array.
"""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ophost.runtime.dtypes import Array, DType, Shape

if TYPE_CHECKING:
    from ophost.runtime.backend import DeviceBackend


class DeviceBuffer(NDArrayOperatorsMixin):
    """A device's array, with the read-only flag that such arrays lack. NumPy reads it as a copy."""

    __slots__ = ("device", "raw", "writeable")

    def __init__(self, raw: Any, device: "DeviceBackend", writeable: bool = True) -> None:
        self.raw, self.device, self.writeable = raw, device, writeable

    @property
    def shape(self) -> Shape:
        return tuple(self.raw.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.raw.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.raw.shape)

    @property
    def size(self) -> int:
        return int(self.raw.size)

    @property
    def nbytes(self) -> int:
        return int(self.raw.nbytes)

    @property
    def flags(self) -> "DeviceBuffer":
        return self  # for `writeable` and `c_contiguous`

    @property
    def c_contiguous(self) -> bool:
        return bool(self.raw.flags.c_contiguous)

    @property
    def ctypes(self) -> SimpleNamespace:
        return SimpleNamespace(data=self.device.address(self.raw))

    @property
    def flat(self) -> Any:
        return np.asarray(self).flat

    def setflags(self, write: bool) -> None:
        self.writeable = write

    def view(self) -> "DeviceBuffer":
        return DeviceBuffer(self.raw, self.device, self.writeable)

    def reshape(self, shape: Shape | int) -> "DeviceBuffer":
        with self.device.active():
            return DeviceBuffer(self.raw.reshape(shape), self.device, self.writeable)

    def copy(self) -> "DeviceBuffer":
        with self.device.active():
            return DeviceBuffer(self.raw.copy(), self.device)

    def sum(self, axis: tuple[int, ...]) -> "DeviceBuffer":
        with self.device.active():
            return DeviceBuffer(self.raw.sum(axis), self.device)

    def any(self) -> bool:
        with self.device.active():
            return bool(self.raw.any())

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getitem__(self, key: Any) -> "DeviceBuffer":
        with self.device.active():
            return DeviceBuffer(self.raw[self._key(key)], self.device, self.writeable)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writeable()
        if not self._is_beside(value):
            converted = np.empty(np.shape(value), self.dtype)
            converted[...] = value  # which casts, and refuses, just as on the CPU
            value = converted
        with self.device.active():
            source = self._operand(value)
            if self._is_beside(value) and self.device.xp.may_share_memory(source, self.raw):
                source = source.copy()  # a device copies elements in no particular order
            while source.ndim and source.shape[0] == 1:
                source = source.reshape(source.shape[1:])
            self.raw[self._key(key)] = source

    def _check_writeable(self) -> None:
        if not self.writeable:
            raise ValueError("assignment destination is read-only")

    def _is_beside(self, value: Any) -> bool:
        return isinstance(value, DeviceBuffer) and value.device is self.device

    def _operand(self, value: Any) -> Any:
        """An array, from anywhere, on this device. Numbers, slices and the like are unchanged."""
        if self._is_beside(value):
            return value.raw
        if isinstance(value, tuple):
            return tuple(map(self._operand, value))
        if isinstance(value, DeviceBuffer | np.ndarray):
            values = np.asarray(value, order="C")
            return self.device.upload(values) if values.ndim else values[()]
        return value

    def _key(self, key: Any) -> Any:
        if key is not ...:
            # A device may wrap an index that is out of range, so NumPy is asked first.
            np.broadcast_to(False, self.shape)[key]
        return self._operand(key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a device cannot be read by NumPy without a copy")
        with self.device.active():
            values = np.asarray(self.device.download(self.raw), dtype)
        values.setflags(write=bool(copy))  # a write to what is taken for a view would be lost
        return values

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.get("out", (None,))
        written = inputs[0] if method == "at" else out
        if written is not None and not self._is_beside(written):
            if isinstance(written, DeviceBuffer):
                return NotImplemented  # NumPy goes on to ask that one
            readable = [np.asarray(x) if isinstance(x, DeviceBuffer) else x for x in inputs]
            return getattr(ufunc, method)(*readable, **options)
        if written is not None:
            written._check_writeable()
        with self.device.active():
            options = {name: self._operand(value) for name, value in options.items()}
            result = getattr(ufunc, method)(*self._operand(inputs), **options)
        return DeviceBuffer(result, self.device) if written is None else out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.may_share_memory:
            is_possible = all(map(self._is_beside, args))
            return is_possible and bool(self.device.xp.may_share_memory(*self._operand(args)))
        if function in (np.shape, np.ndim, np.size):
            return function(np.broadcast_to(False, self.shape), *args[1:], **options)
        readable = [np.asarray(x) if isinstance(x, DeviceBuffer) else x for x in args]
        return function._implementation(*readable, **options)

    def __dlpack__(self, **options: Any) -> Any:
        with self.device.active():
            return self.raw.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.raw.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.array(self),)

    def __str__(self) -> str:
        return str(np.asarray(self))
