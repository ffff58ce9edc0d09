"""Functions that make sparse arrays. The indices of one are checked when it is first used."""

from typing import Any

import numpy as np

from ophost.array import creation
from ophost.array.creation import ShapeLike
from ophost.array.ndarray import NDArray
from ophost.array.sparse import BaseSparseNDArray, is_scipy_matrix, wrap
from ophost.array.sparse_data import KINDS, Csr, RowSparse
from ophost.errors import DataError, InputError, ShapeError
from ophost.runtime.context import CPU, Context, as_context
from ophost.runtime.dtypes import Array, Shape, as_dtype


def zeros(
    stype: str, shape: ShapeLike, ctx: Context | None = None, dtype: Any = None, **kwargs: Any
) -> Any:
    """An array of this storage type that stores nothing, float32 by default."""
    return creation.zeros(shape, ctx, dtype, stype, **kwargs)


def empty(stype: str, shape: ShapeLike, ctx: Context | None = None, dtype: Any = None) -> Any:
    """The same as `zeros`."""
    return zeros(stype, shape, ctx, dtype)


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> Any:
    """Copy a sparse NDArray or a SciPy matrix. It keeps its dtype unless one is given."""
    if not (_is_sparse(source_array) or is_scipy_matrix(source_array)):
        raise InputError(
            f"sparse.array copies a sparse array, not a {type(source_array).__name__}. "
            "Use csr_matrix, row_sparse_array or tostype."
        )
    return creation.array(source_array, ctx, dtype)


def csr_matrix(arg1: Any, shape: Any = None, ctx: Context | None = None, dtype: Any = None) -> Any:
    """A `CSRNDArray`, from any of these.

    - `(data, indices, indptr)`, or `(data, (rows, columns))` whose repeats are summed.
    - `(M, N)`, for zeros.
    - A dense or sparse array.
    - A SciPy matrix. It shares its values, if it is CSR, sorted, and has the dtype.

    The dtype is that of the values if they are an array, and otherwise float32.
    """
    if is_scipy_matrix(arg1):
        return _fitting(_from_scipy(arg1, as_context(ctx), dtype), shape)
    if not isinstance(arg1, tuple):
        return _fitting(_from_array("csr", arg1, ctx, dtype), shape)
    if len(arg1) == 3:
        data, columns, pointers = _values(arg1[0], dtype), _indices(arg1[1]), _indices(arg1[2])
        extents = _shape(shape) or (max(pointers.size - 1, 0), _extent(columns))
        return wrap(Csr(data, columns, pointers, extents), as_context(ctx))
    if len(arg1) != 2:
        raise InputError(f"csr_matrix takes a tuple of 2 or 3 items, not of {len(arg1)}")
    if isinstance(arg1[1], tuple) and len(arg1[1]) == 2:
        rows, columns = map(_indices, arg1[1])
        extents = _shape(shape) or (_extent(rows), _extent(columns))
        value = _from_coordinates(_values(arg1[0], dtype), rows, columns, extents)
        return wrap(value, as_context(ctx))
    return _fitting(zeros("csr", arg1, ctx, dtype), shape)


def row_sparse_array(
    arg1: Any, shape: Any = None, ctx: Context | None = None, dtype: Any = None
) -> Any:
    """A `RowSparseNDArray`, from `(data, indices)`, a dense or sparse array, or a shape for zeros.

    The dtype is that of the values if they are an array, and otherwise float32.
    """
    if not isinstance(arg1, tuple):
        return _fitting(_from_array("row_sparse", arg1, ctx, dtype), shape)
    if len(arg1) != 2 or all(isinstance(item, int | np.integer) for item in arg1):
        return _fitting(zeros("row_sparse", arg1, ctx, dtype), shape)
    data, rows = _values(arg1[0], dtype), _indices(arg1[1])
    extents = _shape(shape) or (_extent(rows), *data.shape[1:])
    if not data.size and not rows.size:  # an empty list cannot show the rows' shape
        data = data.reshape(0, *extents[1:])
    return wrap(RowSparse(data, rows, extents), as_context(ctx))


def _values(source: Any, dtype: Any) -> Array:
    dtype = getattr(source, "dtype", None) if dtype is None else dtype
    return creation.array(source._data if _is_sparse(source) else source, CPU, dtype)._data


def _is_sparse(source: Any) -> bool:
    return isinstance(source, BaseSparseNDArray)


def _indices(source: Any) -> Array:
    is_list = not hasattr(source, "dtype")
    given = _values(source, (np.int64 if _are_integers(source) else float) if is_list else None)
    if given.dtype.kind == "f" and not ((np.abs(given) < np.float64(2**63)).all()):
        raise DataError(f"indices should be finite numbers, but are {given}")
    return given.astype(np.int64, copy=False)


def _are_integers(source: Any) -> bool:
    return np.iterable(source) and all(isinstance(item, int | np.integer) for item in source)


def _extent(indices: Array) -> int:
    return int(indices.max(initial=-1)) + 1


def _shape(shape: Any) -> Shape | None:
    return None if shape is None else creation.as_shape(shape)


def _fitting(made: NDArray, shape: Any) -> NDArray:
    if shape is not None and made.shape != _shape(shape):
        raise ShapeError(f"shape is {shape}, but the source's is {made.shape}")
    return made


def _from_array(stype: str, source: Any, ctx: Context | None, dtype: Any) -> Any:
    if _is_sparse(source) and source.stype == stype:
        return array(source, ctx, dtype)
    return wrap(KINDS[stype].from_dense(_values(source, dtype)), as_context(ctx))


def _from_scipy(matrix: Any, ctx: Context, dtype: Any) -> NDArray:
    value = Csr.from_scipy(matrix)
    made, dtype = wrap(value, ctx), as_dtype(value.dtype if dtype is None else dtype)
    is_shared = matrix.format == "csr" and value.data is matrix.data
    if not is_shared or dtype != value.dtype:
        return made._copy(dtype=dtype)
    made._share(value, matrix)
    return made


def _from_coordinates(data: Array, rows: Array, columns: Array, shape: Shape) -> Csr:
    nothing = Csr.zeros(shape, data.dtype)
    if not (data.ndim == 1 and data.shape == rows.shape == columns.shape):
        raise ShapeError(
            f"data {data.shape}, rows {rows.shape} and columns {columns.shape} should be vectors "
            "of one length"
        )
    if not data.size:
        return nothing
    try:
        keys, places = np.unique(np.ravel_multi_index((rows, columns), shape), return_inverse=True)
    except ValueError:
        raise DataError(f"the rows and columns should all be within the shape {shape}") from None
    sums = np.zeros(len(keys), data.dtype)
    np.add.at(sums, places, data)
    return nothing.with_keys(keys, sums)
