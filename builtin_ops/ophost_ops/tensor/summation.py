"""Sums that stay accurate on long axes, for reductions and for the gradients of broadcasts."""

import numpy as np

from ophost import Array, Shape
from ophost_ops.tensor.base import store

# Up to this many terms, a running float32 sum is as good as a pairwise one.
_SHORT = 32


def sum_into(values: Array, axes: tuple[int, ...], out: Array) -> Array:
    """Sum over ascending `axes` into `out`, of any shape that has the result's size.

    Call it `silently`. Integers wrap round.
    """
    if values.dtype == np.float32:
        # NumPy adds pairwise only along the contiguous end, and one by one along other axes.
        is_pairwise = not axes or (axes[0] + len(axes) == values.ndim and values.flags.c_contiguous)
        wide = None if is_pairwise or values.size <= _SHORT * out.size else np.float64
    else:
        wide = np.float64 if values.dtype.kind == "f" else None
    return store(np.add.reduce(values, axes, wide, keepdims=True).reshape(out.shape), out)


def stretched_axes(shape: Shape, result: Shape) -> tuple[int, ...]:
    """The axes of `result` along which an array of `shape` is repeated when it is broadcast."""
    padded = (1,) * (len(result) - len(shape)) + shape
    return tuple(axis for axis, extent in enumerate(result) if padded[axis] != extent)
