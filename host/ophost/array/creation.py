"""Functions that make arrays."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray, borrow, copy_of, from_user
from ophost.array.sparse import BaseSparseNDArray, is_scipy_matrix, wrap, zeros_of
from ophost.array.sparse_data import Csr
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.errors import DataError, DTypeError, ParameterError, ShapeError
from ophost.runtime.context import CPU, Context, as_context, check_allocatable, dlpack_context
from ophost.runtime.dtypes import FLOAT32, Array, DType, Shape, as_dtype
from ophost.runtime.memory import allocating

ShapeLike = int | Sequence[int]
_MAIN_MEMORY = (1, 3, 11, 13)  # DLPack's types that NumPy reads: plain, pinned and managed


def _dtype_or_default(dtype: Any) -> DType:
    return FLOAT32 if dtype is None else as_dtype(dtype)


def as_shape(shape: Any) -> Shape:
    try:
        extents = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ShapeError(f"a shape should be made of integers, but is {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ShapeError(f"a shape cannot have a negative extent, but is {extents}")
    return extents or (1,)


def _spec(shape: Any, ctx: Context | None, dtype: Any) -> Spec:
    return spec_of(as_shape(shape), _dtype_or_default(dtype), as_context(ctx))


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """Copy nested lists or an array. The dtype is float32 unless given, or that of an NDArray.

    Integers that the dtype cannot hold exactly are refused, unless a float dtype was asked for.
    A sparse array or a SciPy matrix stays sparse, and keeps its dtype.
    """
    if is_scipy_matrix(source_array):
        source_array = wrap(Csr.from_scipy(source_array), CPU)
    if isinstance(source_array, BaseSparseNDArray):
        source_array._refuse_to_leave_tape("making a new array of")
        return source_array._copy(as_context(ctx), None if dtype is None else as_dtype(dtype))
    if isinstance(source_array, NDArray) and dtype is None:
        dtype = source_array.dtype
    try:
        source = np.asarray(source_array)
    except ValueError as error:
        raise ShapeError(f"the values do not form an array: {error}") from None
    if source.dtype.kind not in "biuf":
        raise DTypeError(f"an array needs real numbers of at most 64 bits, not {source.dtype}")
    if isinstance(source_array, np.ndarray) and hasattr(source_array, "mask"):
        raise DTypeError("a masked array would lose its mask. Pass its filled() values.")
    result = copy_of(source, as_context(ctx), _dtype_or_default(dtype))
    if source.dtype.kind in "iu" and (dtype is None or result._data.dtype.kind in "iu"):
        _refuse_changed_integers(source.ravel(), np.ravel(result._data))
    return result


def _refuse_changed_integers(source: Array, converted: Array) -> None:
    if np.can_cast(source.dtype, converted.dtype):
        return
    with np.errstate(invalid="ignore"):
        changed = (converted.astype(source.dtype) != source) | ((converted < 0) != (source < 0))
    if changed.any():
        raise DataError(
            f"{converted.dtype} cannot hold the integer {source[changed.argmax()]}. "
            f"Pass dtype={source.dtype.name!r} to keep it."
        )


def zeros(
    shape: ShapeLike,
    ctx: Context | None = None,
    dtype: Any = None,
    stype: str | None = None,
    *,
    out: NDArray | None = None,
    name: str | None = None,
) -> NDArray:
    """An array of zeros, float32 by default."""
    if out is not None:
        return full(shape, 0, ctx, dtype, out)
    spec = _spec(shape, ctx, dtype)
    return zeros_of(spec if stype is None else spec.stored_as(stype))


def empty(
    shape: ShapeLike, ctx: Context | None = None, dtype: Any = None, stype: str | None = None
) -> NDArray:
    """An array to be filled. It holds zeros, never what its memory held before."""
    return zeros(shape, ctx, dtype, stype)


def full(
    shape: ShapeLike,
    val: float,
    ctx: Context | None = None,
    dtype: Any = None,
    out: NDArray | None = None,
) -> NDArray:
    """An array with `val` everywhere, float32 by default. `out` keeps its own dtype and context."""
    spec = _spec(shape, ctx, dtype)
    if out is None:
        out = NDArray(spec.empty(), spec, Storage())
        out._assign(val)
    elif out.shape != spec.shape:
        raise ShapeError(f"out should be {spec.shape}, but is {out.shape}")
    else:
        out[:] = val  # which the tape sees
    return out


def ones(
    shape: ShapeLike,
    ctx: Context | None = None,
    dtype: Any = None,
    *,
    out: NDArray | None = None,
    name: str | None = None,
) -> NDArray:
    """An array of ones, float32 by default."""
    return full(shape, 1, ctx, dtype, out)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    repeat: int = 1,
    infer_range: bool | None = None,
    ctx: Context | None = None,
    dtype: Any = None,
) -> NDArray:
    """The numbers from `start` (or 0) up to `stop`, each `repeat` times. float32 by default."""
    if stop is None:
        start, stop = 0, start
    if step == 0 or repeat < 1 or not all(abs(n) < np.inf for n in (start, stop, step)):
        raise ParameterError(f"arange cannot go from {start} to {stop} by {step}, {repeat} times")
    with allocating(f"the numbers from {start} to {stop} by {step}"):
        # NumPy gives no numbers at all where it should give 2**63.
        check_allocatable((max(int((stop - start) / step), 0),), FLOAT32)
        values = np.arange(start, stop, step)
        values = values.repeat(repeat) if repeat > 1 else values
    return copy_of(values, as_context(ctx), _dtype_or_default(dtype))


def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    ctx: Context | None = None,
    dtype: Any = None,
) -> NDArray:
    """`num` evenly spaced numbers, float32 by default."""
    (count,) = _spec((num,), ctx, dtype).shape
    with allocating(f"{count} numbers"):
        values = np.linspace(start, stop, count, endpoint=endpoint)
    return copy_of(values, as_context(ctx), _dtype_or_default(dtype))


def eye(N: int, M: int = 0, k: int = 0, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """An N by M (or N by N) matrix with ones on diagonal `k`, float32 by default."""
    result = zeros((N, M or N), ctx, dtype)
    rows = np.arange(max(-k, 0), min(N, (M or N) - k))
    result._data[rows, rows + k] = 1
    return result


def from_numpy(ndarray: Array, zero_copy: bool = True) -> NDArray:
    """An NDArray of the same dtype, which shares a contiguous array's memory unless told not to."""
    return from_user(ndarray) if zero_copy else borrow(ndarray)._copy()


class _Capsule:
    """Gives a bare DLPack capsule the protocol that NumPy asks for."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def from_dlpack(source: Any) -> NDArray:
    """Share the memory of another library's array or DLPack capsule. A strided one is copied."""
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] not in _MAIN_MEMORY:
        ctx = dlpack_context(*source.__dlpack_device__())
        return borrow_on(ctx, ctx.device.share(source))
    return borrow(np.from_dlpack(source if hasattr(source, "__dlpack__") else _Capsule(source)))


def borrow_on(ctx: Context, data: Any) -> NDArray:
    """`borrow` for the buffer that a device has made of another library's array."""
    if not data.c_contiguous or not data.ndim:
        return copy_of(data, ctx, as_dtype(data.dtype))
    storage = Storage()
    storage.exposed = True
    return NDArray(data.view(), spec_of(data.shape, data.dtype, ctx), storage)


def to_dlpack_for_read(data: NDArray) -> Any:
    """A DLPack capsule that shares the array's memory."""
    return data.__dlpack__()


to_dlpack_for_write = to_dlpack_for_read
