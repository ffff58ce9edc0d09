"""Resizing by bilinear interpolation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    Array,
    Call,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    kernel,
    register,
)
from ophost_ops.common.bilinear import clamped_neighbours
from ophost_ops.vision.sampling.maps import check_maps
from ophost_ops.vision.sampling.separable import AxisMap, SeparableOp

_LARGEST_SCALE = 2**20
# For each mode that changes parity: the remainder that it wants, and the step that gets there.
_PARITY = {
    "to_even_down": (0, -1),
    "to_even_up": (0, 1),
    "to_odd_down": (1, -1),
    "to_odd_up": (1, 1),
}


@kernel
def _find_neighbours(positions: Array, extent: int, sources: Array, weights: Array) -> None:
    for i in range(len(positions)):
        near = clamped_neighbours(positions[i], extent, True)
        sources[2 * i], weights[2 * i] = near.low, near.low_weight
        sources[2 * i + 1], weights[2 * i + 1] = near.high, near.high_weight


@register("_contrib_BilinearResize2D")
class BilinearResize2D(SeparableOp):
    """Resize each plane of (N, C, H, W) data by bilinear interpolation, with no anti-aliasing.

    `mode` chooses the new size of each side `n`:

    - "size": `int(n * scale)` if that side has a scale, or else `height` or `width`.
    - "odd_scale": the same for an even `n`, but `int((n - 1) * scale) + 1` for an odd one.
    - "like": that of the second input, whose gradient is zero.
    - "to_even_down", "to_even_up", "to_odd_down", "to_odd_up": `n`, or else 1 less or more.

    Unlike in MXNet, either scale works without the other, and without `align_corners` a new side
    of 1 samples the middle of the old one.

    >>> nd.contrib.BilinearResize2D(nd.array([[[[0, 4]]]]), height=1, width=5).asnumpy().tolist()
    [[[[0.0, 1.0, 2.0, 3.0, 4.0]]]]
    """

    height: Annotated[int, Param("The new height, unless a scale or mode gives it.", min=1)] = 1
    width: Annotated[int, Param("The new width, unless a scale or mode gives it.", min=1)] = 1
    scale_height: Annotated[
        float | None, Param("Multiplies the height.", min=0, max=_LARGEST_SCALE)
    ] = None
    scale_width: Annotated[
        float | None, Param("Multiplies the width.", min=0, max=_LARGEST_SCALE)
    ] = None
    mode: Annotated[
        Literal[
            "size", "odd_scale", "like", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
        ],
        Param("How the new size is chosen."),
    ] = "size"
    align_corners: Annotated[
        bool, Param("Match the centres of the corner pixels, or else their outer edges.")
    ] = True
    arguments = ("data", "like")
    non_differentiable = ("like",)

    def validate(self) -> None:
        if self.mode == "odd_scale" and None in (self.scale_height, self.scale_width):
            raise ParameterError('mode="odd_scale" needs both scale_height and scale_width')

    def list_arguments(self) -> list[str]:
        return ["data", "like"] if self.mode == "like" else ["data"]

    def new_extents(self, in_shapes: list[Shape]) -> tuple[int, int]:
        if self.mode == "like":
            check_maps("like", in_shapes[1])
            return in_shapes[1][2], in_shapes[1][3]
        _, _, height, width = in_shapes[0]
        return (
            self._new_extent(height, self.height, self.scale_height),
            self._new_extent(width, self.width, self.scale_width),
        )

    def _new_extent(self, old: int, given: int, scale: float | None) -> int:
        if self.mode in _PARITY:
            remainder, step = _PARITY[self.mode]
            return old if old % 2 == remainder else old + step
        if scale is None:
            return given
        odd = old % 2 if self.mode == "odd_scale" else 0
        # In float32, as in MXNet: 100 * 0.29 is 29 there, but 28.999... in float64.
        return int(np.float32(old - odd) * np.float32(scale)) + odd

    def axis_maps(self, old: Shape, new: Shape) -> list[AxisMap]:
        return [self._interpolation(*sizes) for sizes in zip(old, new, strict=True)]

    def _interpolation(self, old: int, new: int) -> AxisMap:
        targets = np.arange(new)
        if self.align_corners:
            positions = targets * (old - 1) / max(new - 1, 1)
        else:
            positions = (targets + 0.5) * old / new - 0.5
        sources, weights = np.empty(2 * new, np.int64), np.empty(2 * new)
        _find_neighbours(positions, old, sources, weights)
        used = weights > 0  # or an infinite pixel would turn its exact neighbour into NaN
        return AxisMap(old, new, targets.repeat(2)[used], sources[used], weights[used])

    def backward(self, grad: Array, *, call: Call) -> Any:
        return super().backward(grad, call=call), None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 5, 8))
        scales = {"scale_height": 2, "scale_width": 0.5}
        yield Sample("larger", [data], {"height": 11, "width": 13})
        yield Sample("smaller", [data], {"height": 4, "width": 6, "align_corners": False})
        yield Sample("odd scale", [data], scales | {"mode": "odd_scale"})
        yield Sample("one side", [data], {"mode": "to_even_up"})
        yield Sample("like", [data, np.zeros((1, 4, 7, 6))], {"mode": "like"})
        yield Sample("empty batch", [data[:0]], scales)
        yield Sample("scaled to nothing", [data], {"scale_height": 0.1}, raises=ShapeError)
        yield Sample("no scales", [data], {"mode": "odd_scale"}, raises=ParameterError)
