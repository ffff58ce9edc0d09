"""The matrix product that C kernels include as `matmul.h`, for Python."""

import functools
from pathlib import Path

import numpy as np

from ophost import Array, CLibrary, Shape, ShapeError

_LIBRARY = CLibrary(Path(__file__).with_name("matmul.c"))
_FLOAT32 = np.dtype(np.float32)
_SMALLEST_POOLED = 8192  # multiply-adds. Below this BLAS uses no threads, and is quicker to call
_LARGEST_POOLED = 2**30  # for one product. Above this BLAS is quicker


def product(a: Array, b: Array, out: Array, bias: Array | None = None) -> Array:
    """Write `a @ b + bias` into `out`, and return that. All broadcast to its 2 to 4 axes.

    float32 runs on the pool, since the threads of BLAS would go on competing with the pool's.

    >>> product(np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]]), np.empty((1, 1)), np.ones(1))
    array([[12.]])
    """
    work = out.size * a.shape[-1]
    if (
        out.dtype == _FLOAT32
        and work >= _SMALLEST_POOLED
        and (work < _LARGEST_POOLED or out.ndim > 2)
    ):
        left, right = _in_memory_order(a), _in_memory_order(b)
        if left is not None and right is not None and out.flags.c_contiguous:
            table = _table(
                (a.shape, a.strides),
                (b.shape, b.strides),
                (out.shape, out.strides),
                ((), ()) if bias is None else (bias.shape, bias.strides),
            )
            _LIBRARY.multiply_on_pool(table, left, right, bias, out)
            return out
    with np.errstate(all="ignore"):
        np.matmul(a, b, out)
        if bias is not None:
            out += bias
    return out


def dense_product(data: Array, weight: Array, bias: Array | None, out: Array) -> Array:
    """`product` of the rows of `data` with `weight.T`, for C-contiguous arrays of any rank.

    It makes no views, which for a small layer would take as long as the product.
    """
    columns, depth = weight.shape
    rows = out.size // columns
    if out.dtype == _FLOAT32 and _SMALLEST_POOLED <= out.size * depth < _LARGEST_POOLED:
        table = _dense_table(rows, columns, depth, bias is not None)
        _LIBRARY.multiply_on_pool(table, data, weight, bias, out)
    else:
        product(data.reshape(rows, depth), weight.T, out.reshape(rows, columns), bias)
    return out


@functools.lru_cache(maxsize=1024)
def _dense_table(rows: int, columns: int, depth: int, has_bias: bool) -> Array:
    return _table(
        ((rows, depth), (4 * depth, 4)),
        ((depth, columns), (4, 4 * depth)),
        ((rows, columns), (4 * columns, 4)),
        ((columns,), (4,)) if has_bias else ((), ()),
    )


def _in_memory_order(matrices: Array) -> Array | None:
    if matrices.flags.c_contiguous:
        return matrices
    turned = matrices.mT
    return turned if turned.flags.c_contiguous else None


@functools.lru_cache(maxsize=1024)
def _table(*operands: tuple[Shape, Shape]) -> Array:
    """`Product` of matmul.c, from the shape and strides of A, B, C and the bias."""
    shapes = [(1,) * (4 - len(shape)) + shape for shape, _ in operands]
    (*batch, rows, columns), depth = shapes[2], shapes[0][3]
    fits = shapes[0][2] == rows and shapes[1][2:] == (depth, columns)
    spread = (*shapes[0][:2], 1, 1), (*shapes[1][:2], 1, 1), shapes[2], shapes[3]
    if not fits or np.broadcast_shapes(*spread) != shapes[2]:
        raise ShapeError(f"{shapes[0]} times {shapes[1]} does not give {shapes[2]}")
    table = [*batch, rows, columns, depth]
    for shape, (_, strides) in zip(shapes, operands, strict=True):
        strides = (0,) * (4 - len(strides)) + strides
        table += [stride // 4 * (extent > 1) for extent, stride in zip(shape, strides, strict=True)]
    return np.array(table, np.int64)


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
