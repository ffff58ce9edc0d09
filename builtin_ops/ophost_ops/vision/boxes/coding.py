"""Boxes as offsets from anchors, and back."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    BoundsError,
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
    FORMATS,
    BoxFormat,
    GradientFreeOp,
    check_axes,
    converted,
    numbers,
    working_dtype,
)
from ophost_ops.vision.boxes.geometry import ZERO, decode, encode, smaller, to_center

_BLOCK = 1024


@kernel
def _encode_block(
    task: int,
    samples: Array,
    matches: Array,
    anchors: Array,
    refs: Array,
    means: Array,
    stds: Array,
    out: Array,
    mask: Array,
) -> None:
    image, start = task % len(out), task // len(out) * _BLOCK
    for i in range(start, min(start + _BLOCK, out.shape[1])):
        is_positive = samples[image, i] > 0.5
        for column in range(4):
            out[image, i, column], mask[image, i, column] = 0, is_positive
        if is_positive:
            ref, anchor = refs[image, int(matches[image, i])], anchors[image, i]
            for low in range(2):
                high = low + 2
                shift, growth = encode(ref[low], ref[high], anchor[low], anchor[high])
                out[image, i, low] = (shift - means[low]) / stds[low]
                out[image, i, high] = (growth - means[high]) / stds[high]


@kernel
def _encode(
    samples: Array,
    matches: Array,
    anchors: Array,
    refs: Array,
    means: Array,
    stds: Array,
    out: Array,
    mask: Array,
) -> int:
    """Returns the flat index of the first bad match, having done nothing, or else -1."""
    flat_samples, flat_matches = samples.reshape(-1), matches.reshape(-1)
    for i in range(len(flat_matches)):
        match = flat_matches[i]
        if (match >= refs.shape[1]) | ((flat_samples[i] > 0.5) & (not match >= 0)):
            return i
    arguments = (samples, matches, anchors, refs, means, stds, out, mask)
    parallel_for(_encode_block, len(out) * -(-out.shape[1] // _BLOCK), arguments, work=4 * out.size)
    return -1


@register("_contrib_box_encode")
class BoxEncode(GradientFreeOp):
    """Regression targets: how each positive anchor must move and grow to become its match.

    `samples` and `matches` are (images, anchors); `anchors` (images, anchors, 4) and `refs`
    (images, boxes, 4) are corners. Where a sample is above 0.5, the first output is `(centre
    difference / anchor size, log of the size ratio)`, less `means`, over `stds`, and the second is
    1. Elsewhere both are 0, and the match may be negative; any other match outside `refs` is an
    error. The gradient is zero.

    >>> anchors, refs = nd.array([[[0, 0, 2, 2]]]), nd.array([[[1, 0, 3, 2]]])
    >>> chosen = nd.array([[1]]), nd.array([[0]])
    >>> targets, _ = nd.contrib.box_encode(*chosen, anchors, refs, nd.zeros(4), nd.ones(4))
    >>> targets.asnumpy().tolist()
    [[[0.5, 0.0, 0.0, 0.0]]]
    """

    arguments = non_differentiable = ("samples", "matches", "anchors", "refs", "means", "stds")
    outputs = ("output0", "output1")
    dtype_like = "anchors"

    def infer_shape(self, in_shape: Any) -> Any:
        anchors, refs = in_shape[2:4]
        check_axes("anchors", anchors, "images", "anchors", 4)
        check_axes("refs", refs, anchors[0], "boxes", 4)
        return [anchors[:2], anchors[:2], anchors, refs, (4,), (4,)], [anchors, anchors], []

    def forward(self, *inputs: Array, call: Call) -> Any:
        out, mask = call.output(), call.output(1)
        bad = _encode(*[converted(array, out.dtype) for array in inputs], out, mask)
        if bad >= 0:
            matches, refs = inputs[1], inputs[3]
            raise BoundsError(
                f"matches should index the {refs.shape[1]} boxes of refs, "
                f"but is {matches.flat[bad]} at {divmod(bad, matches.shape[1])}"
            )
        return out, mask

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        samples, matches = rng.integers(-1, 2, (2, 7)), rng.integers(0, 3, (2, 7))
        boxes = [np.sort(rng.random((2, count, 4))) for count in (7, 3)]
        scaling = [rng.normal(size=4), rng.uniform(0.1, 1, 4)]
        yield Sample("two images", [samples, matches, *boxes, *scaling])
        yield Sample("no such box", [samples, matches + 3, *boxes, *scaling], raises=BoundsError)
        yield Sample("few matches", [samples, matches[:, :5], *boxes, *scaling], raises=ShapeError)


@kernel
def _decode_block(
    task: int, data: Array, anchors: Array, out: Array, scaling: Array, is_center: bool
) -> None:
    image, start = task % len(out), task // len(out) * 4 * _BLOCK
    offsets, result = data[image][start : start + 4 * _BLOCK], out[image][start:]
    priors = anchors[image % len(anchors)][start:]
    std_x, std_y, std_w, std_h, cap = scaling[0], scaling[1], scaling[2], scaling[3], scaling[4]
    for box in range(len(offsets) // 4):
        i = 4 * box
        x, y, width, height = priors[i], priors[i + 1], priors[i + 2], priors[i + 3]
        if not is_center:
            (x, width), (y, height) = to_center(x, width), to_center(y, height)
        dx, dw = offsets[i] * std_x, smaller(cap, offsets[i + 2] * std_w)
        dy, dh = offsets[i + 1] * std_y, smaller(cap, offsets[i + 3] * std_h)
        (x1, x2), (y1, y2) = decode(dx, dw, x, width, ZERO), decode(dy, dh, y, height, ZERO)
        result[i], result[i + 1], result[i + 2], result[i + 3] = x1, y1, x2, y2


@kernel
def _decode(data: Array, anchors: Array, out: Array, scaling: Array, is_center: bool) -> None:
    images, length = len(out), 4 * out.shape[1]
    flat = data.reshape(images, length), anchors.reshape(len(anchors), length)
    arguments = (*flat, out.reshape(images, length), scaling, is_center)
    parallel_for(_decode_block, images * -(-out.shape[1] // _BLOCK), arguments, work=4 * out.size)


@register("_contrib_box_decode")
class BoxDecode(GradientFreeOp):
    """The corners of anchors that have been moved and grown by predicted offsets.

    `data` is (images, anchors, 4): shifts in units of the anchor's size, then logs of growth.
    `anchors` is (1, anchors, 4), or has a set for each image. The gradient is zero.

    >>> offsets, anchors = nd.array([[[0.5, 0, 0, 0]]]), nd.array([[[1, 1, 2, 2]]])
    >>> nd.contrib.box_decode(offsets, anchors).asnumpy().tolist()
    [[[1.0, 0.0, 3.0, 2.0]]]
    """

    std0: Annotated[float, Param("Multiplies the shift along x.")] = 1.0
    std1: Annotated[float, Param("Multiplies the shift along y.")] = 1.0
    std2: Annotated[float, Param("Multiplies the log of the growth in width.")] = 1.0
    std3: Annotated[float, Param("Multiplies the log of the growth in height.")] = 1.0
    clip: Annotated[float, Param("If positive, caps both logs once they are multiplied.")] = -1.0
    format: Annotated[BoxFormat, Param(f"How the anchors are given: {FORMATS}")] = "center"
    arguments = non_differentiable = ("data", "anchors")

    def infer_shape(self, in_shape: Any) -> Any:
        data, anchors = in_shape
        check_axes("data", data, "images", "anchors", 4)
        return [data, data if anchors == data else (1, *data[1:])], [data], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        cap = self.clip if self.clip > 0 else np.inf
        scaling = [self.std0, self.std1, self.std2, self.std3, cap]
        return numbers(scaling, working_dtype(in_dtypes[0]))

    def forward(self, data: Array, anchors: Array, *, call: Call) -> Array:
        out = call.output()
        data, anchors = converted(data, out.dtype), converted(anchors, out.dtype)
        _decode(data, anchors, out, call.prepared, self.format == "center")
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, anchors = rng.normal(size=(2, 7, 4)), np.sort(rng.random((1, 7, 4)))
        yield Sample("centres", [data, anchors], {"std0": 0.1, "std3": 0.2})
        yield Sample("capped corners", [data, anchors], {"format": "corner", "clip": 0.5})
        yield Sample("too few anchors", [data, anchors[:, :5]], raises=ShapeError)
