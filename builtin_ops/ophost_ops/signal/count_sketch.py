"""A projection that adds each column of the data, with a sign, to one column of the output."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    BoundsError,
    Call,
    DType,
    Param,
    Sample,
    ShapeError,
    kernel,
    parallel_for,
    register,
)
from ophost_ops.signal.rows import row_length


@kernel
def _read_hash(h: Array, s: Array, out_dim: int, buckets: Array, signs: Array) -> int:
    """Convert `h` and `s`. Returns the first column whose `h` is out of range, or -1."""
    for j in range(len(buckets)):
        if not 0 <= h[0, j] < out_dim:
            return j
        buckets[j], signs[j] = h[0, j], s[0, j]
    return -1


@kernel
def _scatter_row(row: int, data: Array, buckets: Array, signs: Array, out: Array) -> None:
    x, y = data[row], out[row]
    # Zeroed here, not by the host, so that the row is still in cache for the sums.
    for k in range(len(y)):
        y[k] = 0
    for j in range(len(x)):
        y[buckets[j]] += signs[j] * x[j]


@kernel
def _scatter(data: Array, buckets: Array, signs: Array, out: Array) -> None:
    parallel_for(
        _scatter_row, len(data), (data, buckets, signs, out), work=out.size + 4 * data.size
    )


@kernel
def _gather_row(row: int, grad: Array, buckets: Array, signs: Array, out: Array) -> None:
    x, y = grad[row], out[row]
    for j in range(len(y)):
        y[j] = signs[j] * x[buckets[j]]


@kernel
def _gather(grad: Array, buckets: Array, signs: Array, out: Array) -> None:
    parallel_for(_gather_row, len(grad), (grad, buckets, signs, out), work=4 * out.size)


def _as_rows(array: Array) -> Array:
    *leading, length = array.shape
    return array if len(leading) == 1 else array.reshape(math.prod(leading), length)


@register("_contrib_count_sketch")
class CountSketch(ArrayOp):
    """Sketch the last axis of 2-D or 4-D data: `out[..., h[j]] += s[j] * data[..., j]`.

    `h` and `s` are `(1, width)`, of any dtype, and get no gradient. `h` is truncated to integers;
    a value outside `[0, out_dim)` is an error. `s` usually holds 1 and -1, but may be any weights.

    >>> data, h, s = nd.array([[1, 2, 4]]), nd.array([[2, 0, 2]]), nd.array([[1, 1, -1]])
    >>> nd.contrib.count_sketch(data, h, s, out_dim=3).asnumpy().tolist()
    [[2.0, 0.0, -3.0]]
    """

    out_dim: Annotated[int, Param("The length of a row of the output.", min=1, max=2**31 - 1)]
    processing_batch_size: Annotated[
        int, Param("Accepted for MXNet's sake; it changes nothing.")
    ] = 32
    arguments = ("data", "h", "s")
    non_differentiable = ("h", "s")
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        table = (1, row_length(data))
        return [data, table, table], [(*data[:-1], self.out_dim)], []

    def forward(self, data: Array, h: Array, s: Array, *, call: Call) -> Array:
        out = call.output()
        _scatter(_as_rows(data), *self._hash(h, s, data.dtype), _as_rows(out))
        return out

    def backward(self, grad: Array, h: Array, s: Array, *, call: Call) -> Any:
        out = call.gradient()
        _gather(_as_rows(grad), *self._hash(h, s, grad.dtype), _as_rows(out))
        return out, None, None

    def _hash(self, h: Array, s: Array, dtype: DType) -> tuple[Array, Array]:
        # Unsigned, which spares the kernels numba's test for a negative index.
        buckets, signs = np.empty(h.size, np.uint32), np.empty(h.size, dtype)
        if (bad := _read_hash(h, s, self.out_dim, buckets, signs)) >= 0:
            raise BoundsError(
                f"h should be at least 0 and below out_dim={self.out_dim}, "
                f"but h[0, {bad}] is {h[0, bad]}"
            )
        return buckets, signs

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        h, s = np.array([[4, 0, 4, 6, 1]]), np.array([[1, -1, -1, 1, 0.5]])
        data, params = rng.normal(size=(3, 5)), {"out_dim": 7}
        yield Sample("matrix", [data, h, s], params)
        yield Sample("4-D", [rng.normal(size=(2, 3, 4, 5)), h.astype(np.float32), s], params)
        yield Sample("h too large", [data, h, s], {"out_dim": 6}, raises=BoundsError)
        yield Sample("h too short", [data, h[:, :4], s], params, raises=ShapeError)
