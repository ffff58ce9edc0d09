"""Greedy matching of rows with columns."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    Call,
    DType,
    Param,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.vision.boxes.base import (
    LIBRARIES,
    GradientFreeOp,
    at_most,
    converted,
    threshold_of,
    working_dtype,
)


@register("_contrib_bipartite_matching")
class BipartiteMatching(GradientFreeOp):
    """Pair rows with columns greedily, the best score first.

    `data` is (..., rows, columns). The outputs are the column of each row and the row of each
    column, or -1, in the data's float type. The earlier of equal scores wins, and NaN is never
    matched. The gradient is zero. `topk` is obeyed, where MXNet makes one pair too many.

    >>> scores = nd.array([[5, 6], [1, 2], [3, 4]])
    >>> [each.asnumpy().tolist() for each in nd.contrib.bipartite_matching(scores, threshold=0)]
    [[1.0, -1.0, 0.0], [2.0, 0.0]]
    """

    is_ascend: Annotated[bool, Param("Take low scores to be the better ones.")] = False
    threshold: Annotated[float, Param("Only scores strictly better than this are matched.")]
    topk: Annotated[int, Param("The most pairs to make; 0 or less for no limit.")] = -1
    non_differentiable = ("data",)
    outputs = ("output0", "output1")

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if len(data) < 2:
            raise ShapeError(f"data should be (..., rows, columns), but is {data}")
        return [data], [data[:-1], (*data[:-2], data[-1])], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        (*leading, rows, columns), dtype = in_shapes[0], working_dtype(in_dtypes[0])
        sign = -1.0 if self.is_ascend else 1.0
        floor, topk = (
            sign * float(threshold_of(self.threshold, dtype)),
            at_most(self.topk or -1, rows),
        )
        return math.prod(leading), rows, columns, topk, sign, floor

    def forward(self, data: Array, *, call: Call) -> Any:
        row_out, column_out = call.output(), call.output(1)
        if row_out.size or column_out.size:
            dtype = row_out.dtype
            LIBRARIES[dtype].match(converted(data, dtype), row_out, column_out, *call.prepared)
        return row_out, column_out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        scores = rng.random((2, 5, 3))
        yield Sample("two images", [scores], {"threshold": 0.4})
        yield Sample("distances", [scores[0].T], {"threshold": 0.9, "is_ascend": True, "topk": 2})
        yield Sample("no columns", [scores[..., :0]], {"threshold": 0})
        yield Sample("a vector", [scores[0, 0]], {"threshold": 0}, raises=ShapeError)
