"""The arithmetic of single boxes, on scalars and tuples alone, so that any device can compile it.

A `Box` is (x1, y1, x2, y2, area). `pad` is added to every difference of two corners: it is 1 where
corners are inclusive pixels, and otherwise 0. Operations come in MXNet's order and are never
fused, because the last bit of an overlap decides a tie with a threshold.
"""

from typing import Any

import numpy as np

from ophost import kernel, vmath

Box = tuple[Any, Any, Any, Any, Any]

# float32, so that they widen no result.
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


@kernel(inline=True)
def larger(a: Any, b: Any) -> Any:
    """`b` if either is NaN. Unlike `max`, this is one vector instruction."""
    return a if a > b else b


@kernel(inline=True)
def smaller(a: Any, b: Any) -> Any:
    """`b` if either is NaN."""
    return a if a < b else b


@kernel(inline=True)
def clamp(value: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    return larger(low, smaller(high, value))


@kernel(inline=True)
def to_center(low: Any, high: Any) -> tuple[Any, Any]:
    """The centre and the size of a box along one axis."""
    return (low + high) * HALF, high - low


@kernel(inline=True)
def to_corners(center: Any, size: Any) -> tuple[Any, Any]:
    return center - size * HALF, center + size * HALF


@kernel(inline=True)
def area(width: Any, height: Any) -> Any:
    return larger(ZERO, width) * larger(ZERO, height)


@kernel(inline=True)
def corner_box(x1: Any, y1: Any, x2: Any, y2: Any, pad: Any) -> Box:
    return x1, y1, x2, y2, area(x2 - x1 + pad, y2 - y1 + pad)


@kernel(inline=True)
def box_from(a: Any, b: Any, c: Any, d: Any, is_center: bool) -> Box:
    """The box that four numbers describe, in either format."""
    if not is_center:
        return corner_box(a, b, c, d, ZERO)  # type: ignore[no-any-return]
    (x1, x2), (y1, y2) = to_corners(a, c), to_corners(b, d)
    return x1, y1, x2, y2, area(c, d)


@kernel(inline=True)
def iou(a: Box, b: Box, pad: Any) -> Any:
    """Intersection over union. It is NaN if neither box has an area."""
    width = smaller(a[2], b[2]) - larger(a[0], b[0]) + pad
    height = smaller(a[3], b[3]) - larger(a[1], b[1]) + pad
    shared = area(width, height)
    return shared / (a[4] + b[4] - shared)


@kernel(inline=True)
def encode(low: Any, high: Any, anchor_low: Any, anchor_high: Any) -> tuple[Any, Any]:
    """Along one axis, the shift and the log of the growth that take an anchor to a box."""
    center, size = to_center(low, high)
    anchor_center, anchor_size = to_center(anchor_low, anchor_high)
    return (center - anchor_center) / anchor_size, vmath.log(size / anchor_size)


@kernel(inline=True)
def decode(shift: Any, growth: Any, center: Any, size: Any, pad: Any) -> Any:
    """The inverse of `encode`: two corners, given the anchor's centre and size."""
    return to_corners(shift * size + center, vmath.exp(growth) * size - pad)
