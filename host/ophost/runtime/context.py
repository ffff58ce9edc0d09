"""Contexts name where an array lives; the device behind one allocates its memory."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from ophost.errors import AllocationError, DeviceError, PluginError, ShapeError
from ophost.runtime.dtypes import Array, DType, Shape
from ophost.runtime.memory import PHYSICAL_BYTES, SMALLEST_POOLED, MemoryPool, MemoryUse

_MOST_AXES = 32
Allocator = Callable[[], Array]


class CpuDevice:
    """Main memory, with NumPy as its array namespace."""

    xp: ModuleType = np

    def __init__(self) -> None:
        self.pool = MemoryPool(limit=min(1 << 30, PHYSICAL_BYTES // 8))

    def allocators(self, shape: Shape, dtype: DType) -> tuple[Allocator, Allocator]:
        """Two functions that each return a new array: one uninitialised, one of zeros."""
        nbytes = math.prod(shape) * dtype.itemsize
        check_allocatable(shape, dtype)
        if nbytes > PHYSICAL_BYTES:
            # Refused only when called: a memory-mapped array can be this large.
            refuse = partial(_refuse, shape, dtype, nbytes)
            return refuse, refuse
        source: Any = np if nbytes < SMALLEST_POOLED else self.pool
        return partial(source.empty, shape, dtype), partial(source.zeros, shape, dtype)

    def synchronize(self) -> None:
        """The CPU queues nothing."""

    def memory(self, reset_peak: bool) -> MemoryUse:
        return self.pool.use(reset_peak)

    def release(self) -> None:
        self.pool.release()


def check_allocatable(shape: Shape, dtype: DType) -> None:
    if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ShapeError(f"no array can have the shape {shape!s:.200}")


def _refuse(shape: Shape, dtype: DType, nbytes: int) -> Array:
    raise AllocationError(
        f"a {dtype} array of shape {shape} needs {nbytes >> 30} GiB, "
        f"but this machine has {PHYSICAL_BYTES >> 30} GiB"
    )


_CPU_DEVICE = CpuDevice()
# The plugins' devices that have been used. They belong to the process, as their arrays do.
_opened: dict["Context", Any] = {}


class Backends:
    """The current host's types of device, and the `DeviceBackend` of one. Set by the registry."""

    names: ClassVar[Callable[[], list[str]]]
    find: ClassVar[Callable[[str], Any]]


class Context:
    """A device type and number, such as `cpu(0)`. `with ctx:` makes it the default."""

    __slots__ = ("device_id", "device_type")
    device_type: str
    device_id: int
    # One object for each device, so that comparing and hashing go by identity.
    _known: ClassVar[dict[tuple[str, int], Any]] = {}

    def __new__(cls, device_type: "str | Context", device_id: int = 0) -> "Context":
        if isinstance(device_type, Context):
            return device_type
        context = super().__new__(cls)
        context.device_type, context.device_id = device_type, int(device_id)
        known: Context = cls._known.setdefault((device_type, context.device_id), context)
        return known

    @property
    def is_cpu(self) -> bool:
        """Whether its arrays are in main memory."""
        return self.device_type in ("cpu", "abstract")

    @property
    def device(self) -> Any:
        """What allocates its arrays: for all but the CPU, a plugin's `DeviceBackend`."""
        if self.is_cpu:
            return _CPU_DEVICE
        return _opened.get(self) or _opened.setdefault(self, self._open())

    def _open(self) -> Any:
        try:
            backend = Backends.find(self.device_type)
        except PluginError as error:
            raise DeviceError(f"no installed plugin provides the device {self}: {error}") from error
        count = backend.count()
        if not 0 <= self.device_id < count:
            raise DeviceError(f"there is no {self}: this machine has {count} of that type")
        return backend(self.device_id)

    def memory(self, reset_peak: bool = False) -> MemoryUse:
        """The bytes of the device's pool that are `in_use` and `idle`, and the `peak` in use."""
        return MemoryUse(*self.device.memory(reset_peak))

    def empty_cache(self) -> None:
        """Give the device's idle pooled memory back to the system."""
        self.device.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self.device_type, self.device_id)

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


def cpu(device_id: int = 0) -> Context:
    """The CPU. As in MXNet, the number only tells contexts apart."""
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    """The CPU. A device pins memory for itself as it copies."""
    return cpu(device_id)


def gpu(device_id: int = 0) -> Context:
    """A GPU. The context can always be made; putting an array on it needs a device plugin."""
    return CPU if _gpu_is_cpu else Context("gpu", device_id)


def num_gpus() -> int:
    """The number of GPUs that arrays can be put on, which is 0 without a device plugin."""
    try:
        return int(Backends.find("gpu").count())
    except (PluginError, DeviceError):  # using gpu() tells which
        return 0


def dlpack_context(dlpack_type: int, device_id: int) -> Context:
    for device_type in Backends.names():
        if Backends.find(device_type).dlpack_type == dlpack_type:
            return Context(device_type, device_id)
    raise DeviceError(f"no installed plugin provides the array's device, DLPack's {dlpack_type}")


def synchronize_devices() -> None:
    for device in list(_opened.values()):
        device.synchronize()


def let_cpu_stand_in(for_gpu: bool) -> None:
    global _gpu_is_cpu
    _gpu_is_cpu = for_gpu


CPU = cpu()
_gpu_is_cpu = False
# Operators on arrays of this context only infer their results' shapes and dtypes.
ABSTRACT = Context("abstract")
_entered: ContextVar[tuple[Context, ...]] = ContextVar("contexts", default=(CPU,))


def current_context() -> Context:
    """The context on which arrays are made when none is named."""
    return _entered.get()[-1]


def as_context(ctx: Context | None) -> Context:
    if ctx is None:
        return current_context()
    if not isinstance(ctx, Context):
        raise DeviceError(f"ctx should be a context such as cpu(), but is {ctx!r}")
    return ctx
