"""SSD's anchors."""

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
)
from ophost_ops.vision.boxes.base import GradientFreeOp, numbers, working_dtype
from ophost_ops.vision.boxes.geometry import ONE, ZERO, clamp


@kernel
def _anchor_line(line: int, out: Array, pattern: Array, heights: Array, clip: bool) -> None:
    """`pattern` holds a line of anchors at height 0, and a mark on each y among its numbers."""
    corners, is_y, height = pattern[0], pattern[1], heights[line]
    result = out[line * len(corners) :]
    for i in range(len(corners)):
        value = corners[i] + is_y[i] * height
        result[i] = clamp(value, ZERO, ONE) if clip else value


@kernel
def _anchors(out: Array, pattern: Array, heights: Array, clip: bool) -> None:
    arguments = (out.reshape(-1), pattern, heights, clip)
    parallel_for(_anchor_line, len(heights), arguments, work=out.size // 2)


@register("_contrib_MultiBoxPrior", aliases=["MultiBoxPrior"])
class MultiBoxPrior(GradientFreeOp):
    """Anchors for each cell of a feature map, as corners in an image that runs from 0 to 1.

    Only the height H and the width W of `data` (images, channels, H, W) count. A cell gets every
    size with the first ratio, then the first size with each other ratio, so the output is
    (1, H * W * (sizes + ratios - 1), 4). An anchor is `size * sqrt(ratio) * H / W` wide and
    `size / sqrt(ratio)` high. The gradient is zero.

    >>> nd.contrib.MultiBoxPrior(nd.zeros((1, 3, 1, 2)), sizes=[0.5]).asnumpy().tolist()
    [[[0.125, 0.25, 0.375, 0.75], [0.625, 0.25, 0.875, 0.75]]]
    """

    sizes: Annotated[tuple[float, ...], Param("Sizes, as shares of the image's height.")] = (1.0,)
    ratios: Annotated[tuple[float, ...], Param("Ratios of width to height.", min=0)] = (1.0,)
    clip: Annotated[bool, Param("Keep the corners between 0 and 1.")] = False
    steps: Annotated[
        tuple[float, float], Param("The distance (y, x) between cells; -1 for (1 / H, 1 / W).")
    ] = (-1.0, -1.0)
    offsets: Annotated[
        tuple[float, float], Param("Where (y, x) in its cell a centre lies.", min=0, max=1)
    ] = (0.5, 0.5)
    non_differentiable = ("data",)

    def validate(self) -> None:
        if not self.sizes or not self.ratios:
            raise ParameterError(
                f"sizes and ratios should each have a value, but are {self.sizes} and {self.ratios}"
            )
        if not self.steps[0] * self.steps[1] >= 0:
            raise ParameterError(f"steps should both be positive or both -1, but are {self.steps}")

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if len(data) < 4:
            raise ShapeError(f"data should be (images, channels, height, width), but is {data}")
        return [data], [(1, data[2] * data[3] * (len(self.sizes) + len(self.ratios) - 1), 4)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        (height, width), dtype = in_shapes[0][2:4], working_dtype(in_dtypes[0])
        if not height * width:
            return None
        step_y, step_x = self.steps if min(self.steps) > 0 else (1 / height, 1 / width)
        sizes = np.array([*self.sizes, *self.sizes[:1] * (len(self.ratios) - 1)])
        roots = np.sqrt([*self.ratios[:1] * len(self.sizes), *self.ratios[1:]])
        is_y = np.array([False, True, False, True])
        with np.errstate(all="ignore"):
            halves = np.stack([sizes * roots * height / width, sizes / roots], axis=1) / 2
            xs = (np.arange(width) + self.offsets[1]) * step_x
            ys = (np.arange(height) + self.offsets[0]) * step_y
            line = np.hstack([-halves, halves]) + np.where(is_y, 0, xs[:, None, None])
        pattern = [line.ravel(), np.tile(is_y, line.size // 4)]
        return numbers(pattern, dtype), numbers(ys, dtype), self.clip

    def forward(self, data: Array, *, call: Call) -> Array:
        out = call.output()
        if out.size:
            _anchors(out, *call.prepared)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 1, 3, 5))
        yield Sample("four a cell", [data], {"sizes": (0.5, 0.2), "ratios": (1, 2, 0.5)})
        yield Sample("clipped", [data], {"clip": True, "steps": (0.3, 0.1), "offsets": (0, 1)})
        yield Sample("no cells", [data[..., :0]])
        yield Sample("no sizes", [data], {"sizes": ()}, raises=ParameterError)
        yield Sample("no map", [data[0]], raises=ShapeError)
