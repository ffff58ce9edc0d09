"""SSD's detections."""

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
    check_axes,
    converted,
    layout_of,
    numbers,
    threshold_of,
    working_dtype,
)


@register("_contrib_MultiBoxDetection", aliases=["MultiBoxDetection"])
class MultiBoxDetection(GradientFreeOp):
    """Turn SSD's predictions into rows (class, score, x1, y1, x2, y2), the best first.

    `cls_prob` is (images, classes, A), `loc_pred` (images, 4 * A) and `anchor` (1, A, 4); the
    output is (images, A, 6). An anchor stands for its best class, and classes are numbered
    without the background. Ignore every row of class -1: a suppressed one keeps its place, and
    those past `nms_topk` hold unsorted anchors. An IoU equal to `nms_threshold` suppresses, unlike
    in `box_nms`. The gradient is zero. `background_id` is obeyed, where MXNet always takes 0.

    >>> scores, anchors = nd.array([[[0.25], [0], [0.75]]]), nd.array([[[0, 0, 0.5, 1]]])
    >>> nd.contrib.MultiBoxDetection(scores, nd.zeros((1, 4)), anchors).asnumpy().tolist()
    [[[1.0, 0.75, 0.0, 0.0, 0.5, 1.0]]]
    """

    clip: Annotated[bool, Param("Keep the corners between 0 and 1.")] = True
    threshold: Annotated[float, Param("The lowest score that counts.")] = 0.01
    background_id: Annotated[int, Param("The background's class; -1 for none.", min=-1)] = 0
    nms_threshold: Annotated[
        float, Param("The IoU that suppresses. Outside (0, 1], rows are not even sorted or cut.")
    ] = 0.5
    force_suppress: Annotated[bool, Param("Let boxes of different classes compete.")] = False
    variances: Annotated[
        tuple[float, float, float, float], Param("Multiply the offsets (x, y, width, height).")
    ] = (0.1, 0.1, 0.2, 0.2)
    nms_topk: Annotated[int, Param("How many of the best to keep; 0 or less for all.")] = -1
    arguments = non_differentiable = ("cls_prob", "loc_pred", "anchor")

    def infer_shape(self, in_shape: Any) -> Any:
        check_axes("cls_prob", in_shape[0], "images", "classes", "anchors")
        images, classes, count = in_shape[0]
        if self.background_id >= classes:
            raise ShapeError(
                f"cls_prob should have the class background_id={self.background_id}, "
                f"but has only {classes} classes"
            )
        return [in_shape[0], (images, 4 * count), (1, count, 4)], [(images, count, 6)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        dtype, topk = working_dtype(in_dtypes[0]), at_most(self.nms_topk or -1, in_shapes[0][2])
        options = self.clip, self.force_suppress, 0 < self.nms_threshold <= 1
        limits = self.threshold, self.nms_threshold
        thresholds = [threshold_of(limit, dtype, inclusive=True) for limit in limits]
        return (
            layout_of(*in_shapes[0], self.background_id, topk, *options),
            numbers([*thresholds, *self.variances], dtype),
        )

    def forward(self, cls_prob: Array, loc_pred: Array, anchor: Array, *, call: Call) -> Array:
        out = call.output()
        dtype = out.dtype
        inputs = converted(cls_prob, dtype), converted(loc_pred, dtype), converted(anchor, dtype)
        if out.size:
            LIBRARIES[dtype].detect(*inputs, out, *call.prepared)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        scores, offsets = rng.random((2, 3, 11)), rng.normal(size=(2, 44))
        inputs = [scores, offsets, np.sort(rng.random((1, 11, 4)))]
        yield Sample("two images", inputs, {"threshold": 0.4, "nms_threshold": 0.3})
        yield Sample("the best five", inputs, {"nms_topk": 5, "background_id": 2, "clip": False})
        yield Sample("unsorted", inputs, {"nms_threshold": -1})
        yield Sample("no such background", inputs, {"background_id": 3}, raises=ShapeError)
