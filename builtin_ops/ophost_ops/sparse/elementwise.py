"""Elementwise kernels. Most run the operator's dense code on the stored values alone."""

import functools
from typing import Any

import numpy as np

from ophost import Array
from ophost_ops.sparse.base import dense, sparse_kernel
from ophost_ops.tensor.base import silently

_COMPARISONS = "equal not_equal greater greater_equal lesser lesser_equal"


@sparse_kernel(
    "abs arcsin arcsinh arctan arctanh cbrt ceil degrees expm1 fix floor log1p radians relu rint "
    "round sign sin sinh sqrt square tan tanh trunc BlockGrad make_loss"
)
class KeepsZero:
    """For a function that maps 0 to 0."""

    def infer_storage_type(self, in_stype: Any) -> Any:
        return in_stype, in_stype, []

    def forward_sparse(self, data: Any, *, call: Any) -> Any:
        return data.with_data(call.dense(data.data))


@sparse_kernel("negative _copy _mul_scalar _div_scalar")
class Scales(KeepsZero):
    """For a multiplication by a constant, which is its own gradient."""

    def infer_storage_type_backward(self, ograd: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
        return ograd, inputs, outputs, ograd, []

    def backward_sparse(self, grad: Any, *needs: Any, call: Any) -> Any:
        if isinstance(grad, np.ndarray):
            return call.dense(grad)
        return self.forward_sparse(grad, call=call)


class _ByParameters(KeepsZero):
    """For a function whose run-time parameters decide whether it maps 0 to 0."""

    runtime_sets_storage = True

    def keeps_zero(self: Any) -> bool:
        raise NotImplementedError

    def infer_storage_type(self, in_stype: Any) -> Any:
        stypes = in_stype if self.keeps_zero() else dense(in_stype)
        return stypes, stypes, []


@sparse_kernel(
    "_plus_scalar _minus_scalar " + " ".join(f"_{n}_scalar" for n in _COMPARISONS.split())
)
class WithNumber(_ByParameters):
    def keeps_zero(self: Any) -> bool:
        return not self.row.function(0.0, self.scalar)


@sparse_kernel("clip")
class Clip(_ByParameters):
    def keeps_zero(self: Any) -> bool:
        return bool(self.a_min <= 0 <= self.a_max)


@sparse_kernel("_contrib_quadratic", ["csr"])
class Quadratic(_ByParameters):
    def keeps_zero(self: Any) -> bool:
        return not self.c


@sparse_kernel("zeros_like")
class ZerosLike(KeepsZero):
    def forward_sparse(self, data: Any, *, call: Any) -> Any:
        return data.zeros(data.shape, data.dtype)


def _have_one_shape(op: Any, shapes: Any) -> bool:
    return len(set(shapes)) == 1


@sparse_kernel("elemwise_add")
@sparse_kernel("broadcast_add", when=_have_one_shape)
class Add:
    """The sum is sparse if all terms are, and of one kind. No term is made dense."""

    def signed(self, terms: Any) -> Any:
        return terms

    def infer_storage_type(self, in_stype: Any) -> Any:
        return in_stype, [in_stype[0] if len(set(in_stype)) == 1 else "default"], []

    def infer_storage_type_backward(self, ograd: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
        return ograd, inputs, outputs, ograd * len(inputs), []

    @silently
    def forward_sparse(self, *terms: Any, call: Any) -> Any:
        terms = self.signed(terms)
        if len(set(map(type, terms))) == 1:
            return functools.reduce(lambda total, term: total.plus(term), terms)
        total = np.zeros(terms[0].shape, terms[0].dtype)
        for term in terms:
            if isinstance(term, np.ndarray):
                total += term
            else:
                total[term.positions()] += term.data
        return total

    def backward_sparse(self, grad: Any, *, call: Any) -> Any:
        return self.signed([grad] * len(call.in_shapes))


@sparse_kernel("add_n")
class AddMany(Add):
    def infer_storage_type(self, in_stype: Any) -> Any:
        # As in MXNet, the sum of CSR matrices is dense.
        return in_stype, ["row_sparse" if set(in_stype) == {"row_sparse"} else "default"], []


@sparse_kernel("elemwise_sub")
@sparse_kernel("broadcast_sub", when=_have_one_shape)
class Subtract(Add):
    def signed(self, terms: Any) -> Any:
        lhs, rhs = terms
        values = rhs if isinstance(rhs, np.ndarray) else rhs.data
        negated = values if values.dtype.kind == "b" else -values
        return lhs, negated if values is rhs else rhs.with_data(negated)


def _spread(array: Array, like: Any) -> Any:
    """A dense array's values at the positions that `like` stores."""
    return np.broadcast_to(array, like.shape)[like.positions()]


@sparse_kernel("elemwise_mul")
class Multiply:
    """The product is sparse if a factor is."""

    def infer_storage_type(self, in_stype: Any) -> Any:
        kinds = set(in_stype) - {"default"}
        return (in_stype, [*kinds], []) if len(kinds) == 1 else (dense(in_stype), ["default"], [])

    def forward_sparse(self, lhs: Any, rhs: Any, *, call: Any) -> Any:
        if isinstance(rhs, np.ndarray):
            return lhs.with_data(call.dense(lhs.data, _spread(rhs, lhs)))
        if isinstance(lhs, np.ndarray):
            return rhs.with_data(call.dense(_spread(lhs, rhs), rhs.data))
        keys = lhs.keys()
        # Rows are joined, as in MXNet: those that are stored decide what a lazy update changes.
        keys = keys[rhs.find(keys) >= 0] if lhs.stype == "csr" else np.union1d(keys, rhs.keys())
        return lhs.with_keys(keys, call.dense(lhs.values_at(keys), rhs.values_at(keys)))


def _stretches_only_rhs(op: Any, shapes: Any) -> bool:
    lhs, rhs = shapes
    pairs = zip(lhs[::-1], rhs[::-1], strict=False)
    return len(rhs) <= len(lhs) and all(extent in (1, full) for full, extent in pairs)


@sparse_kernel("broadcast_mul broadcast_div", ["csr"], _stretches_only_rhs)
class ScaleByDense(Multiply):
    def infer_storage_type(self, in_stype: Any) -> Any:
        stypes = in_stype if in_stype == ["csr", "default"] else dense(in_stype)
        return stypes, stypes[:1], []
