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
    register,
)
from ophost_ops.vision.boxes.base import (
    LIBRARIES,
    GradientFreeOp,
    check_axes,
    converted,
    layout_of,
    numbers,
    threshold_of,
    working_dtype,
)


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
        (_, truths, width), (images, classes, count) = in_shapes[1:]
        fewest = min(self.minimum_negative_samples, count)
        settings = (
            threshold_of(threshold, dtype),
            self.ignore_label,
            threshold_of(self.negative_mining_thresh, dtype),
            threshold_of(self.negative_mining_ratio, dtype),
            *self.variances,
        )
        return layout_of(images, count, truths, width, classes, fewest), numbers(settings, dtype)

    def forward(self, anchor: Array, label: Array, cls_pred: Array, *, call: Call) -> Any:
        outputs = call.output(), call.output(1), call.output(2)
        dtype = outputs[0].dtype
        inputs = converted(anchor, dtype), converted(label, dtype), converted(cls_pred, dtype)
        if outputs[0].size:
            LIBRARIES[dtype].targets(*inputs, *outputs, *call.prepared)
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
