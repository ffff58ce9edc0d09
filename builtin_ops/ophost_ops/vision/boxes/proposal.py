"""The regions that Faster R-CNN's first stage proposes."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    Call,
    DataError,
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
    at_most,
    check_axes,
    converted,
    layout_of,
    numbers,
    threshold_of,
    working_dtype,
)

_LARGEST_INFO = 1e18  # in im_info, so that no corner can overflow


@register("_contrib_MultiProposal", aliases=["MultiProposal"])
class MultiProposal(GradientFreeOp):
    """The best regions (image, x1, y1, x2, y2) of each image, from a region proposal network.

    With A anchors in a cell, one for each ratio and scale, `cls_prob` is (images, 2 * A, H, W)
    and its second half holds the scores. `bbox_pred` is (images, 4 * A, H, W). `im_info` has a
    row (height, width, zoom) for each image. Corners are inclusive pixels, clipped to the image.

    A box gets the score -1 if its cell lies outside the image, if it or its score is NaN, or if it
    is too small, in which case it is also enlarged. The best boxes are then suppressed, and the
    survivors repeat until each image has `rpn_post_nms_top_n` rows. Corners are always finite.
    The gradient is zero.

    >>> scores, deltas = nd.array([[[[0, 0]], [[0.2, 0.9]]]]), nd.zeros((1, 4, 1, 2))
    >>> regions = nd.contrib.MultiProposal(
    ...     scores, deltas, nd.array([[16, 32, 1]]), scales=[1], ratios=[1], rpn_post_nms_top_n=3
    ... )
    >>> regions.asnumpy().astype(int).tolist()
    [[0, 16, 0, 31, 15], [0, 0, 0, 15, 15], [0, 16, 0, 31, 15]]
    """

    rpn_pre_nms_top_n: Annotated[
        int, Param("How many of the best enter suppression; 0 or less for all.")
    ] = 6000
    rpn_post_nms_top_n: Annotated[int, Param("The rows for each image.", min=1)] = 300
    threshold: Annotated[float, Param("A box falls to one with a greater IoU.")] = 0.7
    rpn_min_size: Annotated[int, Param("The least width and height, before the zoom.")] = 16
    scales: Annotated[tuple[float, ...], Param("The anchors' sizes, in strides.", min=0)] = (
        4.0,
        8.0,
        16.0,
        32.0,
    )
    ratios: Annotated[tuple[float, ...], Param("Their ratios of height to width.", min=0)] = (
        0.5,
        1.0,
        2.0,
    )
    feature_stride: Annotated[int, Param("The pixels from one cell to the next.", min=1)] = 16
    output_score: Annotated[bool, Param("Also return the scores, as (rows, 1).")] = False
    iou_loss: Annotated[bool, Param("Add the deltas to the corners instead of decoding.")] = False
    arguments = non_differentiable = ("cls_prob", "bbox_pred", "im_info")

    @property
    def outputs(self) -> Sequence[str]:
        return ("output", "score") if self.output_score else ("output",)

    def validate(self) -> None:
        if not self.scales or not self.ratios or 0 in self.scales + self.ratios:
            raise ParameterError(
                "scales and ratios should each be one or more positive numbers, "
                f"but are {self.scales} and {self.ratios}"
            )

    def infer_shape(self, in_shape: Any) -> Any:
        cls_prob, anchors = in_shape[0], len(self.scales) * len(self.ratios)
        check_axes("cls_prob", cls_prob, "images", "channels", "height", "width")
        images, _, height, width = cls_prob
        if not height * width:
            raise ShapeError(f"cls_prob should have a cell to propose from, but is {cls_prob}")
        inputs = [(images, each * anchors, height, width) for each in (2, 4)] + [(images, 3)]
        rows = images * self.rpn_post_nms_top_n
        return inputs, [(rows, 5), (rows, 1)][: len(self.outputs)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        (images, _, height, width), dtype = in_shapes[0], working_dtype(in_dtypes[0])
        sizes = self._anchor_sizes()
        places = np.indices((height, width) if images else (0, 0))[::-1].reshape(2, -1)
        cells = places.shape[1]
        entrants = at_most(self.rpn_pre_nms_top_n or -1, len(sizes) * cells)
        rows, threshold = self.rpn_post_nms_top_n, threshold_of(self.threshold, dtype)
        return (
            np.ascontiguousarray(places, dtype),
            layout_of(images, len(sizes), cells, entrants, rows, self.iou_loss),
            numbers([self.feature_stride, self.rpn_min_size, threshold, *sizes.flat], dtype),
        )

    def _anchor_sizes(self) -> Array:
        """Widths and heights, ratio by ratio. In float32, for halves to round as in MXNet."""
        with np.errstate(all="ignore"):
            ratios, scales = np.array(self.ratios, np.float32), np.array(self.scales, np.float32)
            widths = np.floor(
                np.sqrt(np.floor(np.float32(self.feature_stride) ** 2 / ratios)) + 0.5
            )
            heights = np.floor(widths * ratios + 0.5)
            sizes: Array = np.stack([widths, heights], axis=1)[:, None] * scales[:, None]
        return sizes.reshape(-1, 2)

    def forward(self, cls_prob: Array, bbox_pred: Array, im_info: Array, *, call: Call) -> Any:
        out, scores = call.output(), call.output(1) if self.output_score else None
        dtype = out.dtype
        inputs = converted(cls_prob, dtype), converted(bbox_pred, dtype), converted(im_info, dtype)
        for image, info in enumerate(inputs[2].tolist()):
            if not all(abs(value) < _LARGEST_INFO for value in info):
                raise DataError(
                    "im_info should hold each image's height, width and zoom, "
                    f"but row {image} is {im_info[image].tolist()}"
                )
        if out.size:
            LIBRARIES[dtype].propose(*inputs, out, scores, *call.prepared)
        return (out, scores) if self.output_score else out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield from _samples(rng, images=2)


@register("_contrib_Proposal", aliases=["Proposal"])
class Proposal(MultiProposal):
    """`MultiProposal` for a single image: its best regions, as rows (0, x1, y1, x2, y2).

    >>> scores, deltas = nd.ones((1, 2, 1, 1)), nd.zeros((1, 4, 1, 1))
    >>> regions = nd.contrib.Proposal(
    ...     scores, deltas, nd.array([[16, 16, 1]]), scales=[1], ratios=[1], rpn_post_nms_top_n=1
    ... )
    >>> regions.asnumpy().tolist()
    [[0.0, 0.0, 0.0, 15.0, 15.0]]
    """

    def infer_shape(self, in_shape: Any) -> Any:
        inferred = super().infer_shape(in_shape)
        if in_shape[0][0] > 1:
            raise ShapeError(
                f"cls_prob should hold one image, but is {in_shape[0]}. Use MultiProposal."
            )
        return inferred

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield from _samples(rng, images=1)
        batch = next(_samples(rng, images=2))
        yield Sample("two images", batch.inputs, batch.params, raises=ShapeError)


def _samples(rng: np.random.Generator, images: int) -> Iterator[Sample]:
    maps = [rng.random((images, 12, 3, 5)), rng.normal(size=(images, 24, 3, 5)) / 4]
    info = np.tile([44.0, 70.0, 0.5], (images, 1))
    params = {"scales": (1, 2), "rpn_post_nms_top_n": 7}
    yield Sample("regions", [*maps, info], params)
    yield Sample("scores", [*maps, info], params | {"output_score": True, "rpn_pre_nms_top_n": 4})
    yield Sample("corner deltas", [*maps, info], params | {"iou_loss": True})
    yield Sample("other anchors", [*maps, info], raises=ShapeError)
    yield Sample("no size", [*maps, info * np.nan], params, raises=DataError)
