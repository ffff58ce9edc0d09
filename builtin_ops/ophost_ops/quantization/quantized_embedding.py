"""Lookup of rows in a table of 8-bit levels."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, DType, Param, Sample, ShapeError, register
from ophost_ops.quantization.levels import (
    FLOAT32,
    INT8,
    QuantizedOp,
    read_range,
    sample_levels,
    sample_range,
    with_range,
)
from ophost_ops.tensor.indices import clipped


@register("_contrib_quantized_embedding")
class QuantizedEmbedding(QuantizedOp):
    """`Embedding` in an int8 table, whose range passes through. The ids are not quantized.

    >>> table, ends = nd.array([[5], [7]], dtype="int8"), (nd.array([-1]), nd.array([1]))
    >>> out = nd.contrib.quantized_embedding(nd.array([1]), table, *ends, input_dim=2, output_dim=1)
    >>> out[0].asnumpy().tolist()
    [[7]]
    """

    input_dim: Annotated[int, Param("The number of rows in the table.", min=1)]
    output_dim: Annotated[int, Param("The length of each row.", min=1)]
    dtype: Annotated[np.dtype[Any], Param("Changes nothing.")] = FLOAT32
    sparse_grad: Annotated[bool, Param("Changes nothing.")] = False
    arguments = ("data", "weight", "min_weight", "max_weight")

    def checked_dtype(self, given: Any, name: str) -> DType:
        return FLOAT32 if given is None else np.dtype(given)

    def output_dtype(self, data: DType) -> DType:
        return INT8

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        return self.shapes([data, (self.input_dim, self.output_dim)], (*data, self.output_dim))

    def forward(
        self, data: Array, weight: Array, low: Array, high: Array, *, call: Call
    ) -> tuple[Array, ...]:
        rows = clipped(data, self.input_dim).reshape(data.shape)
        out = np.take(weight, rows, axis=0, out=call.output(), mode="clip")
        return with_range(call, out, *read_range(low, high, "weight"))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        table, dims = sample_levels(rng, INT8, 5, 4), {"input_dim": 5, "output_dim": 4}
        ids, ends = np.array([[-2, 1.5, 9], [np.nan, 3, 3]]), sample_range(-1, 1)
        yield Sample("ids out of range", [ids, table, *ends], dims)
        yield Sample("wrong table", [ids, table.T, *ends], dims, raises=ShapeError)
