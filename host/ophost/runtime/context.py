"""Contexts name where an array lives; the device behind one allocates its memory."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from ophost.errors import AllocationError, DeviceError, ShapeError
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
        if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
            raise ShapeError(f"no array can have the shape {shape!s:.200}")
        if nbytes > PHYSICAL_BYTES:
            # Refused only when called: a memory-mapped array can be this large.
            refuse = partial(_refuse, shape, dtype, nbytes)
            return refuse, refuse
        source: Any = np if nbytes < SMALLEST_POOLED else self.pool
        return partial(source.empty, shape, dtype), partial(source.zeros, shape, dtype)


def _refuse(shape: Shape, dtype: DType, nbytes: int) -> Array:
    raise AllocationError(
        f"a {dtype} array of shape {shape} needs {nbytes >> 30} GiB, "
        f"but this machine has {PHYSICAL_BYTES >> 30} GiB"
    )


_CPU_DEVICE = CpuDevice()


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
    def device(self) -> CpuDevice:
        if self.device_type not in ("cpu", ABSTRACT.device_type):
            raise DeviceError(f"no installed plugin provides the device {self}. Use cpu().")
        return _CPU_DEVICE

    def memory(self, reset_peak: bool = False) -> MemoryUse:
        """The bytes of the device's pool that are `in_use` and `idle`, and the `peak` in use."""
        return self.device.pool.use(reset_peak)

    def empty_cache(self) -> None:
        """Give the device's idle pooled memory back to the system."""
        self.device.pool.release()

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
    """The CPU: with no GPU to copy to, no memory needs pinning."""
    return cpu(device_id)


def gpu(device_id: int = 0) -> Context:
    """A GPU. The context can always be made; putting an array on it needs a device plugin."""
    return CPU if _gpu_is_cpu else Context("gpu", device_id)


def num_gpus() -> int:
    """The number of GPUs that arrays can be put on, which is 0 without a device plugin."""
    return 0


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
