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
from ophost_ops.vision.boxes.geometry import (
    HALF,
    ONE,
    ZERO,
    clamp,
    corner_box,
    decode,
    larger,
    to_corners,
)
from ophost_ops.vision.boxes.ranking import best_first
from ophost_ops.vision.boxes.suppression import FIELDS, set_candidate, suppress

_REJECTED = np.float32(-1)  # the score of a box that is used only when nothing else is left
_LARGEST_INFO = 1e18  # in im_info, so that no corner can overflow

# The anchors' sizes (anchors, 2), the cells' indices (2, cells), both x first, and the stride.
_Grid = tuple[Array, Array, Any]
# rpn_pre_nms_top_n, rpn_min_size, threshold and iou_loss.
_Options = tuple[int, Any, Any, bool]


@kernel
def _place(
    deltas: Array, cells: Array, size: Any, stride: Any, end: Any, iou_loss: bool, out: Array
) -> None:
    """Along one axis, clipped corners for one anchor in each cell: rows 0 and 2 of both arrays."""
    first, second, lows, highs = deltas[0], deltas[2], out[0], out[2]
    for i in range(len(cells)):
        center = cells[i] * stride + (stride - ONE) * HALF
        if iou_loss:
            low, high = to_corners(center, size - ONE)
            low, high = low + first[i], high + second[i]
        else:
            low, high = decode(first[i], second[i], center, size, ONE)
        # NaN passes through, for `_sift` to find.
        lows[i], highs[i] = clamp(low, ZERO, end), clamp(high, ZERO, end)


@kernel
def _sift(boxes: Array, given: Array, cells: Array, inside: Any, least: Any, scores: Array) -> None:
    """Score one anchor in each cell, rejecting the boxes that are too small, outside or NaN."""
    for i in range(len(given)):
        width, height = boxes[2, i] - boxes[0, i] + ONE, boxes[3, i] - boxes[1, i] + ONE
        is_sound = (width >= least) & (height >= least)
        counts = (cells[0, i] < inside[0]) & (cells[1, i] < inside[1]) & (given[i] > -np.inf)
        scores[i] = given[i] if is_sound & counts else _REJECTED


@kernel(inline=True)
def _region(boxes: Array, index: int, least: Any) -> tuple[Any, Any, Any, Any]:
    """The corners of a box, by its index in (y, x, anchor) order. A small one is enlarged."""
    cell, anchor = divmod(np.uint64(index), np.uint64(len(boxes)))
    x1, y1 = boxes[anchor, 0, cell], boxes[anchor, 1, cell]
    x2, y2 = boxes[anchor, 2, cell], boxes[anchor, 3, cell]
    margin = least * HALF if (x2 - x1 + ONE < least) | (y2 - y1 + ONE < least) else ZERO
    # `larger` turns NaN into 0.
    x1, y1, x2, y2 = larger(x1, ZERO), larger(y1, ZERO), larger(x2, ZERO), larger(y2, ZERO)
    return x1 - margin, y1 - margin, x2 + margin, y2 + margin


@kernel
def _propose_image(
    image: int,
    cls_prob: Array,
    bbox_pred: Array,
    im_info: Array,
    out: Array,
    out_scores: Array,
    grid: _Grid,
    options: _Options,
) -> None:
    sizes, cells, stride = grid
    entrants, min_size, threshold, iou_loss = options
    anchors, count, number = len(sizes), cells.shape[1], out.dtype.type
    extent, least = (im_info[image, 1], im_info[image, 0]), min_size * im_info[image, 2]
    inside = np.trunc(extent[0] / stride), np.trunc(extent[1] / stride)

    boxes = np.empty((anchors, 4, count), out.dtype)
    scores, line = np.empty(count * anchors, out.dtype), np.empty(count, out.dtype)
    for anchor in range(anchors):
        for axis in range(2):
            deltas, corners = bbox_pred[image][4 * anchor + axis :], boxes[anchor][axis:]
            size, end = sizes[anchor, axis], extent[axis] - ONE
            _place(deltas, cells[axis], size, stride, end, iou_loss, corners)
        _sift(boxes[anchor], cls_prob[image, anchors + anchor], cells, inside, least, line)
        for cell in range(count):
            scores[np.uint64(cell * anchors + anchor)] = line[cell]

    # Without the rejected boxes, if there are enough others, the scores' range is far narrower.
    order = best_first(scores, number(_REJECTED), entrants)
    if len(order) < entrants:
        order = best_first(scores, number(-np.inf), entrants)
    candidates = np.empty((len(order), FIELDS), out.dtype)
    for rank in range(len(order)):
        x1, y1, x2, y2 = _region(boxes, order[rank], least)
        set_candidate(candidates, rank, corner_box(x1, y1, x2, y2, ONE), ZERO)

    rows = len(out) // len(im_info)
    survivors = suppress(candidates, threshold, number(1), rows)
    for place in range(rows):
        row, rank = image * rows + place, survivors[place % len(survivors)]
        out[row, 0], out_scores[row, 0] = image, scores[order[rank]]
        for column in range(4):
            out[row, column + 1] = candidates[rank, column]


@kernel
def _propose(
    cls_prob: Array,
    bbox_pred: Array,
    im_info: Array,
    out: Array,
    out_scores: Array,
    grid: _Grid,
    options: _Options,
) -> int:
    """Returns the first image whose `im_info` is unusable, having done nothing, or else -1."""
    for image in range(len(im_info)):
        for column in range(3):
            if not abs(im_info[image, column]) < _LARGEST_INFO:
                return image
    arguments = (cls_prob, bbox_pred, im_info, out, out_scores, grid, options)
    parallel_for(_propose_image, len(im_info), arguments, work=32 * bbox_pred.size)
    return -1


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
        sizes = numbers(self._anchor_sizes(), dtype)
        cells = np.indices((height, width) if images else (0, 0))[::-1].reshape(2, -1)
        grid = sizes, numbers(cells, dtype), dtype.type(self.feature_stride)
        entrants = at_most(self.rpn_pre_nms_top_n or -1, len(sizes) * cells.shape[1])
        threshold = threshold_of(self.threshold, dtype)
        return grid, (entrants, dtype.type(self.rpn_min_size), threshold, self.iou_loss)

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
        out = call.output()
        dtype, images = out.dtype, len(im_info)
        scores = call.output(1) if self.output_score else call.scratch((len(out), 1), dtype)
        if images:
            cls_prob = converted(cls_prob, dtype).reshape(images, cls_prob.shape[1], -1)
            bbox_pred = converted(bbox_pred, dtype).reshape(images, bbox_pred.shape[1], -1)
            inputs = cls_prob, bbox_pred, converted(im_info, dtype)
            if (bad := _propose(*inputs, out, scores, *call.prepared)) >= 0:
                raise DataError(
                    "im_info should hold each image's height, width and zoom, "
                    f"but row {bad} is {im_info[bad].tolist()}"
                )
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
