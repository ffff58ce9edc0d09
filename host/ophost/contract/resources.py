"""What any operator may ask of the host during one pass: temporary space and random numbers."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ophost.array.spec import spec_of
from ophost.errors import ShapeError
from ophost.runtime.context import Allocator, Context
from ophost.runtime.dtypes import Array, Shape, as_dtype
from ophost.runtime.streams import current_streams

if TYPE_CHECKING:
    from numpy.random import Generator


class Resources:
    """Given to a `CustomOp`'s `forward` or `backward` that has a parameter named `call`."""

    __slots__ = ("context", "is_train")

    def __init__(self, context: Context, is_train: bool) -> None:
        #: Where the operator runs.
        self.context = context
        #: The training mode of the forward pass.
        self.is_train = is_train

    @property
    def xp(self) -> ModuleType:
        """The array namespace of the device: NumPy on the CPU."""
        xp: ModuleType = self.context.device.xp
        return xp

    @property
    def rng(self) -> "Generator":
        """The context's random stream, which `ophost.random.seed` restarts."""
        return current_streams()[self.context]

    def scratch(self, shape: Shape, dtype: Any) -> Array:
        """An uninitialised array from the device's pool, which takes it back once it is dropped."""
        try:
            extents = tuple(shape)
        except TypeError:  # a number
            extents = (shape,)  # type: ignore[assignment]
        return _scratch_allocator(extents, dtype, self.context)()


@functools.lru_cache(maxsize=1024)
def _scratch_allocator(shape: Shape, dtype: Any, ctx: Context) -> Allocator:
    if not all(hasattr(extent, "__index__") and extent >= 0 for extent in shape):
        raise ShapeError(f"scratch space cannot have the shape {shape}")
    allocate: Allocator = spec_of(tuple(map(int, shape)), as_dtype(dtype), ctx).empty
    return allocate if ctx.is_cpu else lambda: allocate().raw  # type: ignore[attr-defined]
