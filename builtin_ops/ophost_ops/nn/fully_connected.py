"""The dense layer."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, DType, Param, Sample, Shape, ShapeError, register
from ophost_ops.common.matmul import dense_product, product
from ophost_ops.nn.biased import BiasedLayer


@register("FullyConnected")
class FullyConnected(BiasedLayer):
    """`data @ weight.T + bias`, with a row of `weight` for each output.

    >>> weight, bias = nd.array([[1, 1], [1, -1], [0, 2]]), nd.array([0, 10, 20])
    >>> nd.FullyConnected(nd.array([[3, 4]]), weight, bias, num_hidden=3).asnumpy().tolist()
    [[7.0, 9.0, 28.0]]
    """

    num_hidden: Annotated[int, Param("The number of outputs.", min=1)]
    no_bias: Annotated[bool, Param("Leave out the input `bias`.")] = False
    flatten: Annotated[
        bool, Param("Merge all axes but the first. Otherwise the layer acts on the last axis.")
    ] = True

    def _split(self, data: Shape) -> tuple[Shape, int]:
        """The axes that the output keeps, and the number of features."""
        kept = 1 if self.flatten else len(data) - 1
        return data[:kept], math.prod(data[kept:])

    def infer_shape(self, in_shape: Any) -> Any:
        leading, features = self._split(in_shape[0])
        width = self.num_hidden
        return self.inferred(in_shape[0], (width, features), width, (*leading, width))

    def refine_shapes(self, in_shape: list[Any], out_shape: list[Any]) -> Any:
        """The leading axes pass through either way, as an unrolled cell's state needs."""
        data, out = in_shape[0], out_shape[0]
        rest: list[Any] = [None] * (len(in_shape) - 1)
        if data is None:
            return None
        kept = 1 if self.flatten else len(data) - 1
        leading = out[:-1] if out and len(out) == kept + 1 else data[:kept]
        if None not in data[kept:]:
            rest[0] = (self.num_hidden, math.prod(data[kept:]))
        return [(*leading, *data[kept:]), *rest], [(*data[:kept], self.num_hidden)]

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Shape:
        leading, features = self._split(in_shapes[0])
        return math.prod(leading), features

    def forward(self, data: Array, weight: Array, bias: Array | None, *, call: Call) -> Array:
        return dense_product(data, weight, bias, call.output())

    @np.errstate(all="ignore")
    def backward(self, grad: Array, data: Array, weight: Array, *, call: Call) -> Any:
        grad = grad.reshape(-1, self.num_hidden)
        d_data = d_weight = d_bias = None
        if call.wants(0):
            d_data = call.gradient(0)
            product(grad, weight, d_data.reshape(call.prepared))
        if call.wants(1):
            d_weight = product(grad.T, data.reshape(call.prepared), call.gradient(1))
        if not self.no_bias and call.wants(2):
            d_bias = np.add.reduce(grad, axis=0, out=call.gradient(2))
        return d_data, d_weight, d_bias

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, bias, five = rng.normal(size=(2, 3, 4)), rng.normal(size=5), {"num_hidden": 5}
        wide, narrow = rng.normal(size=(5, 12)), rng.normal(size=(5, 4))
        yield Sample("flattened", [data, wide, bias], five)
        yield Sample("last axis", [data, narrow, bias], five | {"flatten": False})
        yield Sample("no bias", [data, wide], five | {"no_bias": True})
        yield Sample("no features", [data[:, :0], wide[:, :0], bias], five)
        yield Sample("wrong weight", [data, narrow, bias], five, raises=ShapeError)
