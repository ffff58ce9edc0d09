"""Which arrays can pass between JAX and an operator, and as what."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ophost import Array, DataError, DeviceError, DType, DTypeError

_Tree = TypeVar("_Tree")
_SUPPORTED = {
    *("bool", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}


def is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def as_input(array: Any, what: str) -> jax.Array:
    """A JAX array that an operator can take. bfloat16 becomes float32."""
    dtype = array.dtype
    if dtype == jnp.bfloat16:
        dtype = np.dtype(np.float32)
    elif dtype.name not in _SUPPORTED:
        raise DTypeError(
            f"{what} should be bool, an integer of 8 to 64 bits, bfloat16 or a float of 16 to 64 "
            f"bits, but is {dtype}. Use astype()."
        )
    if isinstance(array, np.ma.MaskedArray):
        raise DTypeError(f"{what} would lose its mask. Pass its filled() values.")
    if isinstance(array, np.ndarray):
        # A copy, since JAX may share the memory, which the caller can change before backward.
        return jnp.array(narrowed(array, jax_dtype(dtype.newbyteorder("=")), what))
    if not is_traced(array):
        for device in array.devices():
            if device.platform != "cpu":
                raise wrong_device(what, str(device))
    return array if array.dtype == dtype else array.astype(dtype)  # type: ignore[no-any-return]


def wrong_device(what: str, device: str) -> DeviceError:
    return DeviceError(
        f"{what} should be on the CPU, but is on {device}. "
        'Move it with jax.device_put(x, jax.devices("cpu")[0]).'
    )


def varying_like(tree: _Tree, others: Any) -> _Tree:
    """Under `shard_map`, mark the arrays as differing between shards wherever any other does."""
    axes = frozenset[Any]().union(*map(_varying_axes, jax.tree.leaves(others)))
    if not axes:
        return tree
    marked: _Tree = jax.tree.map(
        lambda array: jax.lax.pcast(array, tuple(axes - _varying_axes(array)), to="varying"), tree
    )
    return marked


def _varying_axes(array: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def jax_dtype(dtype: Any) -> DType:
    """The dtype itself, or its 32-bit form while `jax_enable_x64` is off."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def narrowed(data: Array, dtype: DType, what: str) -> Array:
    """The data as that dtype. Floats are rounded, but integers must keep their values."""
    if data.dtype == dtype:
        return data
    with np.errstate(over="ignore"):
        narrow = data.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(narrow, data):
        raise DataError(
            f"{what} holds {data[narrow != data][0]}, which does not fit in {dtype}. "
            "Turn on jax_enable_x64."
        )
    return narrow
