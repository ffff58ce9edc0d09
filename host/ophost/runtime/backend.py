"""What a plugin implements to provide a device."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from ophost.errors import AllocationError, DeviceError
from ophost.runtime.buffer import DeviceBuffer
from ophost.runtime.context import Allocator, check_allocatable
from ophost.runtime.dtypes import Array, DType, Shape


class DeviceBackend:
    """One device of a type. The host makes it on first use, and keeps it for the process.

    Its arrays, of the class `xp.ndarray`, index, reshape and compute as NumPy's do, and answer
    NumPy's `__array_ufunc__` and `__array_function__`. Work on them may be queued, in order.
    """

    #: The array namespace, with NumPy's names.
    xp: Any
    #: DLPack's number for this type of device, if its arrays can be exchanged that way.
    dlpack_type: ClassVar[int | None] = None

    @classmethod
    def count(cls) -> int:
        """How many of these devices the machine has. May raise a `DeviceError` to say why none."""
        raise NotImplementedError

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id

    def kernel_for(self, prop: Any) -> Any:
        """A `Kernel`, always the same object, for a whole kind of operator, or None.

        It is asked only if no kernel that is declared by name fits.
        """

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which `xp` works on this device. The host uses its arrays only inside one."""
        return contextlib.nullcontext()

    def on_stream(self, handle: int) -> contextlib.AbstractContextManager[Any]:
        """A block in which this thread's work joins another library's queue."""
        raise DeviceError(f"{type(self).__name__} cannot work on another library's stream")

    def upload(self, values: Array) -> Any:
        """A copy on the device of a C-contiguous NumPy array, which may be changed afterwards."""
        raise NotImplementedError

    def download(self, array: Any) -> Array:
        """A C-contiguous NumPy copy, once the work that writes the array is done."""
        raise NotImplementedError

    def address(self, array: Any) -> int:
        """Where the array's first element is."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Return when all queued work is done."""

    def random_stream(self, seed: int) -> Any:
        """One call's `call.rng`: like NumPy's `Generator`, with results on the device."""
        raise NotImplementedError

    def memory(self, reset_peak: bool) -> tuple[int, int, int]:
        """The bytes of its pool that are in use and idle, and the most that were in use."""
        return 0, 0, 0

    def release(self) -> None:
        """Give idle pooled memory back."""

    def share(self, source: Any) -> DeviceBuffer:
        """For the host: the memory of another library's array on this device, through DLPack."""
        with self.active():
            return DeviceBuffer(self.xp.from_dlpack(source), self)

    def allocators(self, shape: Shape, dtype: DType) -> tuple[Allocator, Allocator]:
        """For the host: functions that return a new buffer, uninitialised and of zeros."""
        check_allocatable(shape, dtype)
        return (
            partial(self._allocate, self.xp.empty, shape, dtype),
            partial(self._allocate, self.xp.zeros, shape, dtype),
        )

    def _allocate(self, make: Callable[..., Any], shape: Shape, dtype: DType) -> Any:
        try:
            with self.active():
                return DeviceBuffer(make(shape, dtype), self)
        except MemoryError as error:
            raise AllocationError(
                f"the device has no room for a {dtype} array of shape {shape}: {error}"
            ) from None
