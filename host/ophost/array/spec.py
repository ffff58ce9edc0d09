"""Shape, dtype and context as one shared object, so that a call's cache key is quick to hash."""

import functools

from ophost.runtime.context import Context
from ophost.runtime.dtypes import DType, Shape, as_dtype


class Spec:
    """All that an operator's plan may depend on of one array. `empty` and `zeros` allocate one.

    Equal specs are nearly always the same object, but rely on that only for caching.
    """

    __slots__ = ("ctx", "dtype", "empty", "shape", "zeros")

    def __init__(self, shape: Shape, dtype: DType, ctx: Context) -> None:
        # `np.longlong` equals int64 as a key, but is another class.
        self.shape, self.dtype, self.ctx = shape, as_dtype(dtype), ctx
        self.empty, self.zeros = ctx.device.allocators(shape, self.dtype)


spec_of = functools.lru_cache(maxsize=4096)(Spec)
