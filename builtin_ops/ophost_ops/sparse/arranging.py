"""Kernels that select or join the rows of a CSR matrix, and reductions of the stored values."""

from typing import Any

import numpy as np

from ophost import Array, Csr
from ophost_ops.sparse.base import dense, sparse_kernel
from ophost_ops.tensor.arithmetic import divide_integers
from ophost_ops.tensor.base import reduced, silently, store


@sparse_kernel("slice", ["csr"], lambda op, shapes: set(op.step) <= {None, 1})
class Slice:
    def infer_storage_type(self, in_stype: Any) -> Any:
        return in_stype, in_stype, []

    def forward_sparse(self, data: Csr, *, call: Any) -> Csr:
        rows, columns = (range(n)[part] for n, part in zip(data.shape, call.prepared, strict=True))
        band = data.take(rows)
        is_kept = (band.indices >= columns.start) & (band.indices < columns.stop)
        pointers = np.concatenate([[0], np.cumsum(is_kept)])[band.indptr]
        indices = band.indices[is_kept] - columns.start
        return Csr(band.data[is_kept], indices, pointers, call.out_shapes[0])


@sparse_kernel("take", ["csr"], lambda op, shapes: op.axis in (0, -2) and len(shapes[1]) == 1)
class Take:
    def infer_storage_type(self, in_stype: Any) -> Any:
        stype = "csr" if in_stype[0] == "csr" else "default"
        return [stype, "default"], [stype], []

    def forward_sparse(self: Any, data: Csr, indices: Array, *, call: Any) -> Csr:
        return data.take(self.positions(indices, call))


@sparse_kernel("Concat", ["csr"], lambda op, shapes: op.dim in (0, -2))
class Concat:
    def infer_storage_type(self, in_stype: Any) -> Any:
        stypes = in_stype if set(in_stype) == {"csr"} else dense(in_stype)
        return stypes, stypes[:1], []

    def forward_sparse(self, *parts: Csr, call: Any) -> Csr:
        lengths = np.concatenate([[0], *(np.diff(part.indptr) for part in parts)])
        data = np.concatenate([part.data for part in parts])
        indices = np.concatenate([part.indices for part in parts])
        return Csr(data, indices, np.cumsum(lengths), call.out_shapes[0])


def _sums(data: Any, values: Array, axes: tuple[int, ...], shape: Any) -> Array:
    """The sums over these axes, in a wide dtype, of `values` at the positions of `data`."""
    positions = data.positions()
    inner = tuple(axis - len(positions) + 1 for axis in axes if axis >= len(positions))
    values = values.sum(inner, np.float64 if values.dtype.kind == "f" else np.int64)
    kept = [axis for axis in range(len(positions)) if axis not in axes]
    if not kept:
        return np.reshape(values.sum(0), shape)
    sums = np.zeros([data.shape[axis] for axis in kept] + [*values.shape[1:]], values.dtype)
    np.add.at(sums, tuple(positions[axis] for axis in kept), values)
    return sums.reshape(shape)


@sparse_kernel("sum")
class Sum:
    def infer_storage_type(self, in_stype: Any) -> Any:
        return in_stype, ["default"], []

    def total(self, data: Any, call: Any) -> Array:
        return _sums(data, data.data, call.prepared.axes, call.out_shapes[0])

    @silently
    def forward_sparse(self, data: Any, *, call: Any) -> Array:
        return store(self.total(data, call), call.output())


@sparse_kernel("mean")
class Mean(Sum):
    def total(self, data: Any, call: Any) -> Any:
        sums, terms = super().total(data, call), call.prepared.terms
        return sums / terms if sums.dtype.kind == "f" else divide_integers(sums, terms)


@sparse_kernel("norm")
class Norm(Sum):
    def total(self: Any, data: Any, call: Any) -> Any:
        axes, powers = (
            reduced(data.shape, self.axis).axes,
            np.abs(data.data, dtype=float) ** self.ord,
        )
        return _sums(data, powers, axes, call.out_shapes[0]) ** (1 / self.ord)
