"""Non-maximum suppression of rows that each hold a score and a box."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    kernel,
    parallel_for,
    register,
)
from ophost_ops.vision.boxes.base import FORMATS, BoxFormat, at_most, threshold_of
from ophost_ops.vision.boxes.geometry import HALF, ZERO, box_from, to_center, to_corners
from ophost_ops.vision.boxes.ranking import best_first
from ophost_ops.vision.boxes.suppression import FIELDS, set_candidate, suppress

# The columns of the first coordinate, the score and the class.
_Columns = tuple[int, int, int]
# topk, background_id, force_suppress, and whether the input and the output are centres.
_Options = tuple[int, int, bool, bool, bool]
_NO_SOURCES = np.empty((0, 0), np.int64)  # given when backward will not run


@kernel
def _nms_image(
    image: int,
    data: Array,
    out: Array,
    sources: Array,
    columns: _Columns,
    options: _Options,
    thresholds: Array,
) -> None:
    at, score_at, class_at = columns
    topk, background, force, from_center, to_centers = options
    overlap, floor = thresholds[0], thresholds[1]
    rows, result = data[image], out[image]

    scores = np.empty(len(rows), data.dtype)
    for i in range(len(rows)):
        is_background = class_at >= 0 and rows[i, class_at] == background
        scores[i] = floor if is_background else rows[i, score_at]
    order = best_first(scores, floor, topk)

    candidates = np.empty((len(order), FIELDS), data.dtype)
    for rank in range(len(order)):
        i = order[rank]
        box = box_from(rows[i, at], rows[i, at + 1], rows[i, at + 2], rows[i, at + 3], from_center)
        class_id = ZERO if force or class_at < 0 else np.trunc(rows[i, class_at])
        set_candidate(candidates, rank, box, class_id)
    survivors = suppress(candidates, overlap, data.dtype.type(0), len(order))

    for place in range(len(survivors)):
        i = order[survivors[place]]
        for column in range(rows.shape[1]):
            result[place, column] = rows[i, column]
        if from_center != to_centers:
            for axis in range(at, at + 2):
                a, b = rows[i, axis], rows[i, axis + 2]
                changed = to_corners(a, b) if from_center else to_center(a, b)
                result[place, axis], result[place, axis + 2] = changed
    for place in range(sources.shape[1]):
        sources[image, place] = order[survivors[place]] if place < len(survivors) else -1
    rest = result[len(survivors) :].reshape(-1)
    for i in range(len(rest)):
        rest[i] = -1


@kernel
def _nms(
    data: Array, out: Array, sources: Array, columns: _Columns, options: _Options, thresholds: Array
) -> None:
    arguments = (data, out, sources, columns, options, thresholds)
    parallel_for(_nms_image, len(data), arguments, work=32 * data.size)


@kernel
def _return_image(
    image: int, grad: Array, sources: Array, out: Array, at: int, options: _Options
) -> None:
    from_center, to_centers = options[3], options[4]
    flat = out[image].reshape(-1)
    for i in range(len(flat)):
        flat[i] = 0
    for place in range(grad.shape[1]):
        row = sources[image, place]
        if row < 0:
            break
        for column in range(grad.shape[2]):
            out[image, row, column] = grad[image, place, column]
        if from_center != to_centers:
            for axis in range(at, at + 2):
                a, b = grad[image, place, axis], grad[image, place, axis + 2]
                changed = (a + b, (b - a) * HALF) if from_center else (a * HALF - b, a * HALF + b)
                out[image, row, axis], out[image, row, axis + 2] = changed


@kernel
def _return_rows(grad: Array, sources: Array, out: Array, at: int, options: _Options) -> None:
    parallel_for(_return_image, len(grad), (grad, sources, out, at, options), work=grad.size)


@register("_contrib_box_nms", aliases=["_contrib_box_non_maximum_suppression"])
class BoxNms(ArrayOp):
    """Drop each box that overlaps a better one which is kept.

    `data` is (..., boxes, columns), and its leading axes never affect each other. The survivors
    come first, by falling score, with all their columns; the other rows are all -1. The earlier
    of equal scores wins, a NaN score is dropped, and an overlap equal to `overlap_thresh` is
    allowed. Gradients return to the rows that the survivors came from.

    Unlike in MXNet, a change of format reaches every survivor and the gradient, and `topk=0`
    keeps nothing.

    >>> rows = nd.array([[0, 5, 0, 0, 4, 4], [0, 9, 0, 0, 4, 3], [0, 7, 5, 5, 6, 6]])
    >>> nd.contrib.box_nms(rows).asnumpy().astype(int).tolist()
    [[0, 9, 0, 0, 4, 3], [0, 7, 5, 5, 6, 6], [-1, -1, -1, -1, -1, -1]]
    """

    overlap_thresh: Annotated[float, Param("A box falls to one with a greater IoU.")] = 0.5
    valid_thresh: Annotated[float, Param("Only scores above this count.")] = 0.0
    topk: Annotated[int, Param("How many of the best enter suppression; -1 for all.")] = -1
    coord_start: Annotated[int, Param("The first of the box's four columns.", min=0)] = 2
    score_index: Annotated[int, Param("The column of the score.", min=0)] = 1
    id_index: Annotated[int, Param("The column of the class; -1 if there is none.")] = -1
    background_id: Annotated[int, Param("Rows of this class are dropped.")] = -1
    force_suppress: Annotated[bool, Param("Let boxes of different classes compete.")] = False
    in_format: Annotated[BoxFormat, Param(f"The input's boxes: {FORMATS}")] = "corner"
    out_format: Annotated[BoxFormat, Param("The same for the output's boxes.")] = "corner"
    outputs = ("output0",)
    hidden_outputs = ("sources",)
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def validate(self) -> None:
        box = range(self.coord_start, self.coord_start + 4)
        if self.score_index in box or self.id_index in box or self.id_index == self.score_index:
            raise ParameterError(
                f"the box, the score and the class should have columns of their own, but have "
                f"{box[0]} to {box[-1]}, {self.score_index} and {self.id_index}"
            )

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        needed = max(self.coord_start + 4, self.score_index + 1, self.id_index + 1)
        if len(data) < 2 or data[-1] < needed:
            raise ShapeError(
                f"data should be (..., boxes, columns), with at least {needed} columns for "
                f"coord_start, score_index and id_index, but is {data}"
            )
        return [data], [data, (math.prod(data[:-2]), data[-2])], []

    def infer_type(self, in_type: Any) -> Any:
        inputs, outputs, states = super().infer_type(in_type)
        return inputs, [outputs[0], np.dtype(np.int64)], states

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        (*leading, count, width), dtype = in_shapes[0], in_dtypes[0]
        columns = (self.coord_start, self.score_index, self.id_index)
        centers = (self.in_format == "center", self.out_format == "center")
        options = (at_most(self.topk, count), self.background_id, self.force_suppress, *centers)
        limits = (self.overlap_thresh, self.valid_thresh)
        thresholds = np.array([threshold_of(limit, dtype) for limit in limits])
        return (math.prod(leading), count, width), columns, options, thresholds

    def forward(self, data: Array, *, call: Call) -> Any:
        shape, columns, options, thresholds = call.prepared
        out, sources = call.output(), call.output(1) if call.will_backward else _NO_SOURCES
        if out.size:
            _nms(data.reshape(shape), out.reshape(shape), sources, columns, options, thresholds)
        return out, sources if call.will_backward else None

    def backward(self, grad: Array, sources: Array, *, call: Call) -> Array:
        shape, _, options, _ = call.prepared
        out = call.gradient()
        if out.size:
            _return_rows(
                grad.reshape(shape), sources, out.reshape(shape), self.coord_start, options
            )
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        rows = rng.uniform(0.1, 0.5, (2, 9, 7))
        rows[..., 4:6] += 0.5
        rows[..., 1] = rng.permutation(18).reshape(2, 9) / 16 - 0.1
        yield Sample("two images", [rows])
        yield Sample("to centres", [rows[0]], {"out_format": "center", "topk": 5})
        yield Sample("from centres", [rows[None]], {"in_format": "center", "id_index": 0})
        yield Sample("no boxes", [rows[:, :0]])
        yield Sample("short rows", [rows[..., :5]], raises=ShapeError)
        yield Sample("score inside the box", [rows], {"score_index": 3}, raises=ParameterError)
