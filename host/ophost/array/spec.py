"""Shape, dtype and context as one shared object, so that a call's cache key is quick to hash."""

import functools

from ophost.runtime.context import Context
from ophost.runtime.dtypes import DType, Shape


class Spec:
    """All that an operator's plan may depend on of one array. `empty` and `zeros` allocate one.

    Equal specs are nearly always the same object, but rely on that only for caching.
    """

    __slots__ = ("ctx", "dtype", "empty", "shape", "zeros")

    def __init__(self, shape: Shape, dtype: DType, ctx: Context) -> None:
        self.shape, self.dtype, self.ctx = shape, dtype, ctx
        self.empty, self.zeros = ctx.device.allocators(shape, dtype)


spec_of = functools.lru_cache(maxsize=4096)(Spec)
