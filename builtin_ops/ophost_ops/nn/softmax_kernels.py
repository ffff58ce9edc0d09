"""The softmax of a plain array along any axis, and its gradient.

Arrays are contiguous, have one shape, do not overlap, and are all float32 or all float64.
"""

import math
from pathlib import Path

import numpy as np

from ophost import Array, CLibrary

_LIBRARIES = {
    size: CLibrary(Path(__file__).with_name(f"softmax_float{8 * size}.c")) for size in (4, 8)
}


def _run(
    source: Array,
    output: Array | None,
    out: Array,
    axis: int,
    scale: float,
    log: bool,
    lengths: Array | None,
) -> None:
    shape, size = source.shape, source.size
    if not size:
        return
    classes, inner = shape[axis], math.prod(shape[axis % len(shape) + 1 :])
    is_thin = inner < 8 and classes > 1024  # a tile of columns would be large, and mostly padding
    if inner == 1 or (lengths is None and not is_thin):
        extents = size // (classes * inner), classes, inner
        _LIBRARIES[source.itemsize].softmax(source, output, out, lengths, *extents, scale, log)
        return
    source = np.moveaxis(source, axis, -1).copy()
    output = None if output is None else np.moveaxis(output, axis, -1).copy()
    rows = np.empty_like(source)
    _run(source, output, rows, -1, scale, log, lengths)
    np.moveaxis(out, axis, -1)[...] = rows


def softmax(
    data: Array,
    out: Array,
    axis: int = -1,
    scale: float = 1.0,
    log: bool = False,
    lengths: Array | None = None,
) -> Array:
    """Fill `out` with the softmax of `data * scale`, or with its logarithm, and return it.

    `lengths` is flat, with an int64 from 0 to the number of classes for each position on the other
    axes. Classes from that one on take no part, and their result is 0.

    >>> softmax(np.zeros((1, 4)), np.empty((1, 4))).tolist()
    [[0.25, 0.25, 0.25, 0.25]]
    """
    _run(data, None, out, axis, scale, log, lengths)
    return out


def softmax_gradient(
    grad: Array,
    output: Array,
    out: Array,
    axis: int = -1,
    scale: float = 1.0,
    log: bool = False,
    lengths: Array | None = None,
) -> Array:
    """Fill `out` with the gradient of the data for which `softmax` gave `output`, and return it."""
    _run(grad, output, out, axis, scale, log, lengths)
    return out
