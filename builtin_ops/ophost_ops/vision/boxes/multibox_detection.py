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
    kernel,
    parallel_for,
    register,
)
from ophost_ops.vision.boxes.base import (
    GradientFreeOp,
    at_most,
    check_axes,
    converted,
    numbers,
    threshold_of,
    working_dtype,
)
from ophost_ops.vision.boxes.geometry import ONE, ZERO, clamp, corner_box, decode, larger, to_center
from ophost_ops.vision.boxes.ranking import best_first
from ophost_ops.vision.boxes.suppression import FIELDS, set_candidate, suppress

_BLOCK = 2048

# background_id, nms_topk, clip, force_suppress, and whether to sort and suppress at all.
_Options = tuple[int, int, bool, bool, bool]


@kernel
def _best_classes(probabilities: Array, background: int, floor: Any) -> tuple[Array, Array]:
    """Each anchor's highest score, or else `floor`, and its class, not counting the background."""
    count = probabilities.shape[1]
    scores, classes = np.empty(count, probabilities.dtype), np.zeros(count, probabilities.dtype)
    for start in range(0, count, _BLOCK):
        best, chosen = scores[start : start + _BLOCK], classes[start:]
        for i in range(len(best)):
            best[i] = floor
        class_id = scores.dtype.type(0)
        for channel in range(len(probabilities)):
            if channel == background:
                continue
            line = probabilities[channel][start:]
            for i in range(len(best)):
                # Classes only rise, so this is a choice, but one that needs no masked store.
                chosen[i] = larger(class_id if line[i] > best[i] else ZERO, chosen[i])
                best[i] = larger(line[i], best[i])
            class_id += ONE
    return scores, classes


@kernel
def _above(scores: Array, floor: Any) -> Array:
    indices, count = np.empty(len(scores), np.int64), 0
    for i in range(len(scores)):
        indices[count] = i
        count += scores[i] > floor
    return indices[:count]


@kernel
def _detect_image(
    image: int,
    cls_prob: Array,
    loc_pred: Array,
    anchor: Array,
    out: Array,
    variances: Array,
    floor: Any,
    overlap: Any,
    options: _Options,
) -> None:
    background, topk, clip, force, suppresses = options
    scores, classes = _best_classes(cls_prob[image], background, floor)
    order = best_first(scores, floor, topk) if suppresses else _above(scores, floor)

    # Past the cut, MXNet leaves the rows that it had before sorting, and saved results have them.
    unsorted = _above(scores, floor) if suppresses and len(order) == topk else order

    offsets, rows = loc_pred[image], out[image]
    candidates = np.empty((len(order), FIELDS), out.dtype)
    for rank in range(len(unsorted)):
        i = order[rank] if rank < len(order) else unsorted[rank]
        rows[rank, 0], rows[rank, 1] = -ONE if suppresses else classes[i], scores[i]
        for axis in range(2):
            center, size = to_center(anchor[0, i, axis], anchor[0, i, axis + 2])
            shift = offsets[4 * i + axis] * variances[axis]
            growth = offsets[4 * i + axis + 2] * variances[axis + 2]
            low, high = decode(shift, growth, center, size, ZERO)
            if clip:
                low, high = clamp(low, ZERO, ONE), clamp(high, ZERO, ONE)
            rows[rank, axis + 2], rows[rank, axis + 4] = low, high
    for rank in range(len(order)):
        box = corner_box(rows[rank, 2], rows[rank, 3], rows[rank, 4], rows[rank, 5], ZERO)
        set_candidate(candidates, rank, box, ZERO if force else classes[order[rank]])
    if suppresses:
        for rank in suppress(candidates, overlap, out.dtype.type(0), len(order)):
            rows[rank, 0] = classes[order[rank]]
    rest = rows[len(unsorted) :].reshape(-1)
    for i in range(len(rest)):
        rest[i] = -1


@kernel
def _detect(
    cls_prob: Array,
    loc_pred: Array,
    anchor: Array,
    out: Array,
    variances: Array,
    floor: Any,
    overlap: Any,
    options: _Options,
) -> None:
    arguments = (cls_prob, loc_pred, anchor, out, variances, floor, overlap, options)
    parallel_for(_detect_image, len(out), arguments, work=cls_prob.size + 16 * out.size)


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
        return (
            numbers(self.variances, dtype),
            threshold_of(self.threshold, dtype, inclusive=True),
            threshold_of(self.nms_threshold, dtype, inclusive=True),
            (self.background_id, topk, self.clip, self.force_suppress, 0 < self.nms_threshold <= 1),
        )

    def forward(self, cls_prob: Array, loc_pred: Array, anchor: Array, *, call: Call) -> Array:
        out = call.output()
        dtype = out.dtype
        inputs = converted(cls_prob, dtype), converted(loc_pred, dtype), converted(anchor, dtype)
        if out.size:
            _detect(*inputs, out, *call.prepared)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        scores, offsets = rng.random((2, 3, 11)), rng.normal(size=(2, 44))
        inputs = [scores, offsets, np.sort(rng.random((1, 11, 4)))]
        yield Sample("two images", inputs, {"threshold": 0.4, "nms_threshold": 0.3})
        yield Sample("the best five", inputs, {"nms_topk": 5, "background_id": 2, "clip": False})
        yield Sample("unsorted", inputs, {"nms_threshold": -1})
        yield Sample("no such background", inputs, {"background_id": 3}, raises=ShapeError)
