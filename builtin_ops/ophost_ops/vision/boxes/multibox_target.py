"""SSD's training targets."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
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
    vmath,
)
from ophost_ops.vision.boxes.base import (
    GradientFreeOp,
    check_axes,
    converted,
    numbers,
    threshold_of,
    working_dtype,
)
from ophost_ops.vision.boxes.box_iou import as_columns, overlaps_with
from ophost_ops.vision.boxes.geometry import ONE, ZERO, corner_box, encode, larger
from ophost_ops.vision.boxes.matching import match_greedily
from ophost_ops.vision.boxes.ranking import best_first

_BLOCK = 1024
_LEAST_OVERLAP = np.float32(1e-6)  # with which a truth can claim an anchor

# The most overlap of a negative, negatives for each positive, and the fewest negatives.
_Mining = tuple[Any, Any, int]


@kernel
def _assign(labels: Array, table: Array, threshold: Any) -> tuple[Array, Array]:
    """The truth of each anchor, or -1, and its greatest overlap with any."""
    count = table.shape[1]
    overlaps, best = np.empty((len(labels), count), table.dtype), np.zeros(count, table.dtype)
    for truth in range(len(labels)):
        label, line = labels[truth], overlaps[truth]
        box = corner_box(label[1], label[2], label[3], label[4], ZERO)
        overlaps_with(box, table, np.int64(0), line)
        for i in range(count):
            best[i] = larger(line[i], best[i])
    truths = match_greedily(overlaps, ONE, table.dtype.type(_LEAST_OVERLAP))[1]
    for i in range(count):
        if best[i] > threshold and truths[i] < 0:
            truths[i] = 0
            while overlaps[truths[i], i] < best[i]:
                truths[i] += 1
    return truths, best


@kernel
def _hardness(logits: Array) -> Array:
    """For each anchor, minus the softmax probability of the background."""
    count = logits.shape[1]
    hardness, tops = np.zeros(count, logits.dtype), np.empty(_BLOCK, logits.dtype)
    for start in range(0, count, _BLOCK):
        totals, background = hardness[start : start + _BLOCK], logits[0][start:]
        for i in range(len(totals)):
            tops[i] = background[i]
        for class_id in range(1, len(logits)):
            line = logits[class_id][start:]
            for i in range(len(totals)):
                tops[i] = larger(line[i], tops[i])
        for class_id in range(len(logits)):
            line = logits[class_id][start:]
            for i in range(len(totals)):
                totals[i] += vmath.exp(line[i] - tops[i])
        for i in range(len(totals)):
            totals[i] = -vmath.exp(background[i] - tops[i]) / totals[i]
    return hardness


@kernel
def _mine(logits: Array, truths: Array, overlaps: Array, positives: int, mining: _Mining) -> Array:
    """The anchors to train as background."""
    most_overlap, ratio, fewest = mining
    share = np.float32(positives) * ratio
    wanted = max(int(share) if share < len(truths) else len(truths), fewest)
    hardness, excluded = _hardness(logits), logits.dtype.type(-np.inf)
    for i in range(len(truths)):
        hardness[i] = hardness[i] if (truths[i] < 0) & (overlaps[i] < most_overlap) else excluded
    return best_first(hardness, excluded, wanted)  # type: ignore[no-any-return]


@kernel
def _target_image(
    image: int,
    table: Array,
    label: Array,
    cls_pred: Array,
    outputs: tuple[Array, Array, Array],
    variances: Array,
    threshold: Any,
    ignored: Any,
    mining: _Mining,
) -> None:
    offsets, mask, classes = outputs[0][image], outputs[1][image], outputs[2][image]
    labels, count = label[image], 0
    while count < len(labels) and labels[count, 0] != -1:
        count += 1
    mines = mining[1] > 0
    for i in range(len(offsets)):
        offsets[i], mask[i] = 0, 0
    for i in range(len(classes)):
        classes[i] = ignored if mines or count == 0 else ZERO
    if count == 0:
        return

    truths, overlaps = _assign(labels[:count], table, threshold)
    positives = np.int64(0)
    for i in range(len(classes)):
        if truths[i] >= 0:
            truth = labels[truths[i]]
            classes[i] = truth[0] + 1
            positives += 1
            for low in range(2):
                high = low + 2
                shift, growth = encode(
                    truth[low + 1], truth[high + 1], table[low, i], table[high, i]
                )
                offsets[4 * i + low], mask[4 * i + low] = shift / variances[low], 1
                offsets[4 * i + high], mask[4 * i + high] = growth / variances[high], 1
    if mines:
        for i in _mine(cls_pred[image], truths, overlaps, positives, mining):
            classes[i] = 0


@kernel
def _targets(
    anchor: Array,
    label: Array,
    cls_pred: Array,
    outputs: tuple[Array, Array, Array],
    variances: Array,
    threshold: Any,
    ignored: Any,
    mining: _Mining,
) -> None:
    table = as_columns(anchor[0], False)
    arguments = (table, label, cls_pred, outputs, variances, threshold, ignored, mining)
    work = 8 * outputs[2].size * (label.shape[1] + cls_pred.shape[1])
    parallel_for(_target_image, len(label), arguments, work=work)


@register("_contrib_MultiBoxTarget", aliases=["MultiBoxTarget"])
class MultiBoxTarget(GradientFreeOp):
    """Match anchors with true boxes, and give what SSD should predict for each anchor.

    `anchor` is (1, A, 4) and `cls_pred` (images, classes, A). `label` is (images, truths, 5 or
    more), with rows (class, x1, y1, x2, y2) in the anchors' units, which normally run from 0 to 1
    and are not pixels. The first row of class -1 ends an image's truths.

    Each truth first claims one anchor, greedily by IoU; then any other anchor that overlaps a
    truth enough takes its best one. The outputs are offsets (images, 4 * A), their mask, and
    classes (images, A): the truth's plus 1, or 0 for the background. With mining, only the
    anchors that look least like background get 0, and the rest get `ignore_label`, as do all
    those of an image without truths. The gradient is zero.

    >>> anchors = nd.array([[[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]])
    >>> label = nd.array([[[2, 0, 0, 0.5, 0.5]]])
    >>> nd.contrib.MultiBoxTarget(anchors, label, nd.zeros((1, 4, 2)))[2].asnumpy().tolist()
    [[3.0, 0.0]]
    """

    overlap_threshold: Annotated[
        float, Param("An anchor with a greater IoU is positive. 0 leaves only the claimed ones.")
    ] = 0.5
    ignore_label: Annotated[float, Param("The class of an anchor that is not trained.")] = -1.0
    negative_mining_ratio: Annotated[
        float, Param("Negatives to mine for each positive; -1 makes all other anchors negative.")
    ] = -1.0
    negative_mining_thresh: Annotated[float, Param("Mine only anchors of a smaller IoU.")] = 0.5
    minimum_negative_samples: Annotated[int, Param("The fewest negatives to mine.", min=0)] = 0
    variances: Annotated[
        tuple[float, float, float, float], Param("Divide the offsets (x, y, width, height).")
    ] = (0.1, 0.1, 0.2, 0.2)
    arguments = non_differentiable = ("anchor", "label", "cls_pred")
    outputs = ("loc_target", "loc_mask", "cls_target")

    def validate(self) -> None:
        if self.negative_mining_ratio > 0 and not self.negative_mining_thresh > 0:
            raise ParameterError(
                "negative_mining_thresh should be positive for mining, "
                f"but is {self.negative_mining_thresh}"
            )

    def infer_shape(self, in_shape: Any) -> Any:
        anchor, label, cls_pred = in_shape
        check_axes("anchor", anchor, 1, "anchors", 4)
        if len(label) != 3 or label[2] < 5:
            raise ShapeError(f"label should be (images, truths, 5 or more), but is {label}")
        images, count = label[0], anchor[1]
        check_axes("cls_pred", cls_pred, images, "classes", count)
        if not cls_pred[1]:
            raise ShapeError(f"cls_pred should have a background class, but is {cls_pred}")
        return in_shape, [(images, 4 * count), (images, 4 * count), (images, count)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        dtype = working_dtype(in_dtypes[0])
        threshold = self.overlap_threshold if self.overlap_threshold > 0 else np.inf
        mining = (
            threshold_of(self.negative_mining_thresh, dtype),
            threshold_of(self.negative_mining_ratio, np.dtype(np.float32)),
            min(self.minimum_negative_samples, in_shapes[0][1]),
        )
        ignored = numbers(self.ignore_label, dtype)[()]
        return numbers(self.variances, dtype), threshold_of(threshold, dtype), ignored, mining

    def forward(self, anchor: Array, label: Array, cls_pred: Array, *, call: Call) -> Any:
        outputs = call.output(), call.output(1), call.output(2)
        dtype = outputs[0].dtype
        inputs = converted(anchor, dtype), converted(label, dtype), converted(cls_pred, dtype)
        if outputs[0].size:
            _targets(*inputs, outputs, *call.prepared)
        return outputs

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        anchor, logits = np.sort(rng.random((1, 19, 4))), rng.normal(size=(2, 6, 19))
        label = np.dstack([rng.integers(0, 5, (2, 3)), np.sort(rng.random((2, 3, 4)))])
        label[1, 1:] = -1
        yield Sample("no mining", [anchor, label, logits])
        yield Sample("mining", [anchor, label, logits], {"negative_mining_ratio": 2})
        yield Sample("no truths", [anchor, label[:, :0], logits])
        yield Sample("labels lack a class", [anchor, label[..., 1:], logits], raises=ShapeError)
