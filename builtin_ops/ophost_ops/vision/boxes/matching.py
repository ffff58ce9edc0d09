"""Greedy matching of rows with columns, for bipartite_matching and MultiBoxTarget."""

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
    kernel,
    parallel_for,
    register,
)
from ophost_ops.vision.boxes.base import (
    GradientFreeOp,
    at_most,
    converted,
    threshold_of,
    working_dtype,
)
from ophost_ops.vision.boxes.ranking import best_first


@kernel
def _favourite(line: Array, stride: int, partners: Array, sign: Any, floor: Any) -> int:
    """The first of the best free places along a row or a column, or -1."""
    best, choice = floor, -1
    for i in range(len(partners)):
        score = line[np.uint64(i * stride)] * sign
        if score > best and partners[i] < 0:
            best, choice = score, i
    return choice


@kernel
def match_greedily(scores: Array, sign: Any, floor: Any) -> tuple[Array, Array]:
    """The column of each row and the row of each column, or -1.

    The result is that of taking pairs by falling `sign * score` while that is above `floor`, the
    earlier of equals first. Nothing is sorted, though. A row and a column that are each other's
    favourites must end up together, and going from favourite to favourite soon finds such a pair,
    so each row and column is scanned only a few times.
    """
    rows, columns = scores.shape
    flat, strides = scores.reshape(-1), (columns, np.int64(1))
    everyone = np.empty(rows + columns, np.int64)
    for i in range(len(everyone)):
        everyone[i] = -1
    partners = (everyone[:rows], everyone[rows:])
    # The path alternates between the sides, and starts on the shorter one.
    first_side = 0 if rows <= columns else 1
    path = np.empty(2 * min(rows, columns) + 1, np.int64)
    for start in range(min(rows, columns)):
        path[0], length = start, int(partners[first_side][start] < 0)
        while length:
            here, side = path[length - 1], (first_side + length - 1) % 2
            line = flat[here * strides[side] :]
            choice = _favourite(line, strides[1 - side], partners[1 - side], sign, floor)
            if choice < 0:
                length -= 1
            elif length > 1 and choice == path[length - 2]:
                partners[side][here], partners[1 - side][choice] = choice, here
                length -= 2
            else:
                path[length] = choice
                length += 1
    return partners


@kernel
def _match_image(
    image: int, data: Array, row_out: Array, column_out: Array, sign: Any, floor: Any, topk: int
) -> None:
    chosen = match_greedily(data[image], sign, floor)[0]
    scores = np.empty(len(chosen), data.dtype)
    for row in range(len(chosen)):
        scores[row] = data[image, row, chosen[row]] * sign if chosen[row] >= 0 else floor
        row_out[image, row] = -1
    for column in range(column_out.shape[1]):
        column_out[image, column] = -1
    for row in best_first(scores, floor, topk):
        row_out[image, row], column_out[image, chosen[row]] = chosen[row], row


@kernel
def _match(
    data: Array, row_out: Array, column_out: Array, sign: Any, floor: Any, topk: int
) -> None:
    arguments = (data, row_out, column_out, sign, floor, topk)
    parallel_for(_match_image, len(data), arguments, work=8 * data.size)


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
        sign = dtype.type(-1 if self.is_ascend else 1)
        options = sign, sign * threshold_of(self.threshold, dtype), at_most(self.topk or -1, rows)
        return math.prod(leading), rows, columns, options

    def forward(self, data: Array, *, call: Call) -> Any:
        images, rows, columns, options = call.prepared
        row_out, column_out = call.output(), call.output(1)
        if rows or columns:
            data = converted(data, row_out.dtype).reshape(images, rows, columns)
            _match(
                data, row_out.reshape(images, rows), column_out.reshape(images, columns), *options
            )
        return row_out, column_out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        scores = rng.random((2, 5, 3))
        yield Sample("two images", [scores], {"threshold": 0.4})
        yield Sample("distances", [scores[0].T], {"threshold": 0.9, "is_ascend": True, "topk": 2})
        yield Sample("no columns", [scores[..., :0]], {"threshold": 0})
        yield Sample("a vector", [scores[0, 0]], {"threshold": 0}, raises=ShapeError)
