"""The matrix product that C kernels include as `matmul.h`, reachable from Python to test it."""

from pathlib import Path

import numpy as np

from ophost import Array, CLibrary, ShapeError

_LIBRARY = CLibrary(Path(__file__).with_name("matmul.c"))


def matmul(a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
    """Write `a @ b` into `out`, or add it, on this thread. `a` and `b` may be in either order.

    >>> out = np.ones((1, 1))
    >>> matmul(np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]]), out, accumulate=True)
    >>> out.tolist()
    [[12.0]]
    """
    if not a.ndim == b.ndim == 2 or a.shape[1] != len(b) or out.shape != (len(a), b.shape[1]):
        raise ShapeError(f"{a.shape} times {b.shape} does not give {out.shape}")
    multiply = _LIBRARY.multiply_f32 if out.dtype == np.float32 else _LIBRARY.multiply_f64
    multiply(*out.shape, len(b), *_with_steps(a), *_with_steps(b), out, accumulate)


def _with_steps(matrix: Array) -> tuple[Array, int, int]:
    rows, columns = matrix.shape
    return (matrix.T, 1, rows) if matrix.flags.fnc else (matrix, columns, 1)
