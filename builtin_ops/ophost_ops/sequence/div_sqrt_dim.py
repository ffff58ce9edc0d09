"""The scaling of attention scores."""

import math
from collections.abc import Iterator

import numpy as np

from ophost import Array, ArrayOp, Call, Sample, kernel, parallel_for, register

_BLOCK = 8192


@kernel
def _divide_block(block: int, data: Array, divisor: float, out: Array) -> None:
    x, y = data[block * _BLOCK : (block + 1) * _BLOCK], out[block * _BLOCK :]
    for i in range(len(x)):
        y[i] = x[i] / divisor


@kernel
def _divide(data: Array, divisor: float, out: Array) -> None:
    parallel_for(_divide_block, -(-data.size // _BLOCK), (data, divisor, out), work=data.size)


def _divide_by_root(data: Array, out: Array) -> Array:
    root = math.sqrt(data.shape[-1])
    _divide(data.ravel(), np.float32(root) if data.dtype == np.float32 else root, out.ravel())
    return out


@register("_contrib_div_sqrt_dim")
class DivSqrtDim(ArrayOp):
    """Divide by the square root of the last axis's length. Integer results are truncated.

    >>> nd.contrib.div_sqrt_dim(nd.array([[2, 4, 6, 7]])).asnumpy().tolist()
    [[1.0, 2.0, 3.0, 3.5]]
    """

    same_shape = True
    widens_float16 = True
    writes_everything = True

    def forward(self, data: Array, *, call: Call) -> Array:
        return _divide_by_root(data, call.output())

    def backward(self, grad: Array, *, call: Call) -> Array:
        return _divide_by_root(grad, call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("3-D", [rng.normal(size=(2, 3, 5))])
        yield Sample("several blocks", [rng.normal(size=2 * _BLOCK + 3)])
        yield Sample("integers", [np.arange(-4, 5)])
