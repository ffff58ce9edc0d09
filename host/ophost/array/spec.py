"""Shape, dtype, context and storage type as one shared object, which is quick to hash."""

import functools

from ophost.errors import ParameterError
from ophost.runtime.context import Allocator, Context
from ophost.runtime.dtypes import DType, Shape, as_dtype

# In the order of MXNet's codes.
STORAGE_TYPES = ("default", "row_sparse", "csr")


class Spec:
    """All that an operator's plan may depend on of one array.

    `empty` and `zeros` allocate dense memory for one.

    Equal specs are nearly always the same object, but rely on that only for caching.
    """

    __slots__ = ("ctx", "dtype", "empty", "shape", "stype", "zeros")
    empty: Allocator
    zeros: Allocator

    def __init__(self, shape: Shape, dtype: DType, ctx: Context, stype: str = "default") -> None:
        # `np.longlong` equals int64 as a key, but is another class.
        self.shape, self.dtype, self.ctx = shape, as_dtype(dtype), ctx
        self.stype = stype
        self.empty, self.zeros = ctx.device.allocators(shape, self.dtype)

    def stored_as(self, stype: str) -> "Spec":
        if stype == self.stype:
            return self
        if as_stype(stype) == "default":  # as all dense specs are made, or it would be another key
            return spec_of(self.shape, self.dtype, self.ctx)
        return spec_of(self.shape, self.dtype, self.ctx, stype)


def as_stype(stype: object) -> str:
    if not isinstance(stype, str) or stype not in STORAGE_TYPES:
        raise ParameterError(f"stype should be default, row_sparse or csr, but is {stype!r}")
    return stype


spec_of = functools.lru_cache(maxsize=4096)(Spec)
