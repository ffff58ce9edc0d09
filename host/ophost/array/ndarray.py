"""The array type. `ophost.nd.methods` attaches arithmetic and all else that needs an operator."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray  # looking it up on NumPy's module each time is slow

from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.errors import (
    DataError,
    DTypeError,
    GradientError,
    OphostError,
    ReadOnlyError,
    ShapeError,
)
from ophost.runtime.context import CPU, Context
from ophost.runtime.dtypes import TYPE_CODES, Array, Shape, as_dtype
from ophost.runtime.modes import this_thread


class NDArray:
    """A C-contiguous array of at least one axis on a device, with MXNet's semantics.

    Make one with `nd.array`, `nd.zeros` and their kin.
    """

    __slots__ = ("__weakref__", "_data", "_entry", "_spec", "_storage")

    def __init__(self, data: Array, spec: Spec, storage: Storage) -> None:
        self._data = data
        self._spec = spec
        self._storage = storage
        self._entry: Any = None  # where a tape knows this array: a node and an output's index

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> Any:
        """The element type as a class, such as `np.float32`."""
        return self._spec.dtype.type

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        return math.prod(self._spec.shape)

    @property
    def context(self) -> Context:
        return self._spec.ctx

    ctx = context

    @property
    def stype(self) -> str:
        return "default"

    @property
    def writable(self) -> bool:
        return self._data.flags.writeable

    def asnumpy(self) -> Array:
        """A copy as a NumPy array."""
        data = self._data
        return data.copy() if type(data) is ndarray else np.array(data)

    def asscalar(self) -> Any:
        """The only element, as a NumPy scalar."""
        if self.size != 1:
            raise ShapeError(f"an array of shape {self.shape} is not a scalar")
        return self._data.flat[0]

    def wait_to_read(self) -> None:
        """Wait for the queued work that writes this array, and raise its exception."""
        self._storage.wait()
        self._spec.ctx.device.synchronize()

    def wait_to_write(self) -> None:
        """As `wait_to_read`, and wait for the queued work that reads it too."""
        self._storage.wait(to_write=True)

    def detach(self) -> "NDArray":
        """A view of the same memory that no tape knows."""
        return self._view(self._data)

    def _view(self, data: Array) -> "NDArray":
        """Wrap `data`, which is a contiguous view of this array's memory."""
        self._storage.viewed = True
        return NDArray(data, spec_of(data.shape, data.dtype, self._spec.ctx), self._storage)

    def _read_only(self) -> "NDArray":
        return NDArray(read_only_view(self._data), self._spec, self._storage)

    def _rewrapped(self) -> "NDArray":
        """The same array, off the tape, for whoever takes over from this wrapper's holder."""
        return NDArray(self._data, self._spec, self._storage)

    def _copy(self, ctx: Context | None = None) -> "NDArray":
        return copy_of(self._data, ctx or self._spec.ctx)

    def _for_writing(self) -> Array:
        if not self._data.flags.writeable:
            raise ReadOnlyError(
                "this array is read-only, as an operator's inputs are. Change a copy() of it."
            )
        self._storage.version += 1
        return self._data

    def _assign(self, value: Any, index: Any = ...) -> None:
        """Write `value`, broadcast and cast, past the tape."""
        if type(value) is not ndarray:
            if isinstance(value, NDArray):
                value = value._data
            elif value is None:  # which NumPy would write as NaN
                raise DTypeError("cannot assign None to an array")
        try:
            self._data[index] = value
        except (ValueError, TypeError, OverflowError) as error:
            if isinstance(error, OphostError):
                raise
            raise _unassignable(value, self._for_writing()[index]) from None
        self._storage.version += 1

    def _refuse_to_leave_tape(self, way: str) -> None:
        if self._entry is not None and this_thread.modes.recording:
            raise GradientError(
                f"{way} an NDArray that is being recorded would lose its gradient. Use nd's "
                "operators, or call asnumpy() or detach() if no gradient is wanted."
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._refuse_to_leave_tape("applying NumPy to")
        self._storage.viewed = True
        return np.array(read_only_view(self._data), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        self._refuse_to_leave_tape("exporting")
        # Some importers ignore the read-only flag, so they must not get the memory itself.
        data = self._data if self.writable else self._data.copy()
        if self.writable and not options.get("copy"):
            self._storage.expose(data)
        return data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return copy_of, (self._data, self._spec.ctx)

    def __len__(self) -> int:
        return self._spec.shape[0]

    def __iter__(self) -> Iterator["NDArray"]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        if self.size > 1:
            raise ShapeError(f"the truth of an array of shape {self.shape} is ambiguous")
        return self.size == 1 and bool(self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __repr__(self) -> str:
        return f"\n{self._data}\n<NDArray {'x'.join(map(str, self.shape))} @{self.context}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> "NDArray": ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __neg__(self) -> "NDArray": ...
        def __add__(self, other: Any) -> "NDArray": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __mod__ = __rmod__ = __pow__ = __rpow__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __abs__ = __neg__


def _unassignable(value: Any, target: Array) -> OphostError:
    try:
        source = np.asarray(value, target.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        return DataError(f"cannot assign {value!r:.80} to a {target.dtype} array: {error}")
    return ShapeError(f"cannot assign values of shape {source.shape} to shape {target.shape}")


def read_only_view(data: Array) -> Array:
    view = data.view()
    view.setflags(False)  # type: ignore[call-arg]  # by position, which is twice as quick
    return view


def copy_of(data: Array, ctx: Context, dtype: Any = None) -> NDArray:
    """A new array with the values of `data`, in memory from the context's device."""
    spec = spec_of(data.shape or (1,), data.dtype if dtype is None else dtype, ctx)
    copy = spec.empty()
    copy[...] = data
    return NDArray(copy, spec, Storage())


def share(data: Array) -> NDArray | None:
    """Wrap the user's very array for one call. None if kernels could not read it as it is."""
    flags, shape, dtype = data.flags, data.shape, data.dtype
    if not (flags.c_contiguous and flags.aligned and shape and dtype in TYPE_CODES):
        return None
    storage = Storage()
    storage.exposed = True
    return NDArray(data, spec_of(shape, dtype, CPU), storage)


def borrow(data: Array) -> NDArray:
    """Wrap the user's own array, copying it only if kernels could not read it as it is."""
    if type(data) is not ndarray:
        if hasattr(data, "mask"):
            raise DTypeError("a masked array would lose its mask. Pass its filled() values.")
        data = np.asarray(data)
    # A view of our own, since the user may give theirs another shape or dtype in place.
    array = share(data.view())
    return copy_of(data, CPU, as_dtype(data.dtype)) if array is None else array


def from_user(data: Array) -> NDArray:
    """Wrap the user's own array so that writes reach it."""
    array = borrow(data)
    if not array._storage.exposed:
        raise ShapeError("only a C-contiguous NumPy array with an axis can be shared or written to")
    return array
