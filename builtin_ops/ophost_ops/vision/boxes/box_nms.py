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
    register,
)
from ophost_ops.vision.boxes.base import (
    FORMATS,
    LIBRARIES,
    BoxFormat,
    at_most,
    layout_of,
    threshold_of,
    working_dtype,
)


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
        (*leading, count, width), dtype = in_shapes[0], working_dtype(in_dtypes[0])
        layout = layout_of(
            *(math.prod(leading), count, width),
            *(self.coord_start, self.score_index, self.id_index),
            *(at_most(self.topk, count), self.background_id, self.force_suppress),
            *(self.in_format == "center", self.out_format == "center"),
        )
        limits = (self.overlap_thresh, self.valid_thresh)
        return LIBRARIES[dtype], layout, [float(threshold_of(limit, dtype)) for limit in limits]

    def forward(self, data: Array, *, call: Call) -> Any:
        library, layout, thresholds = call.prepared
        out, sources = call.output(), call.output(1) if call.will_backward else None
        if out.size:
            library.nms(data, out, sources, None, layout, *thresholds)
        return out, sources

    def backward(self, grad: Array, sources: Array, *, call: Call) -> Array:
        library, layout, _ = call.prepared
        out = call.gradient()
        if out.size:
            library.nms_gradient(grad, out, sources, layout)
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
