"""The overlap of every box of one set with every box of another."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, Param, Sample, ShapeError, kernel, parallel_for, register
from ophost_ops.vision.boxes.base import FORMATS, BoxFormat, GradientFreeOp, converted
from ophost_ops.vision.boxes.geometry import ZERO, Box, box_from, iou, larger

_TILE_ROWS, _TILE_COLUMNS = 32, 1024  # a tile's columns stay in the first cache
_NARROW = 24  # rows of the output shorter than this fill too few vectors
_NARROW_ROWS = 256


@kernel(inline=True)
def _box_at(boxes: Array, row: int, is_center: bool) -> Any:
    return box_from(boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3], is_center)


@kernel
def _as_columns(boxes: Array, is_center: bool) -> Array:
    """Boxes (count, 4) as the table (5, count) that `_overlaps_with` takes."""
    table = np.empty((5, len(boxes)), boxes.dtype)
    for i in range(len(boxes)):
        table[0, i], table[1, i], table[2, i], table[3, i], table[4, i] = _box_at(
            boxes, i, is_center
        )
    return table


@kernel
def _overlaps_with(box: Box, table: Array, start: int, out: Array) -> None:
    """Fill `out` with the IoU of a box and each of the table's from `start` on. NaN becomes 0."""
    first = np.uint64(start)
    for i in range(len(out)):
        j = first + np.uint64(i)
        other = table[0, j], table[1, j], table[2, j], table[3, j], table[4, j]
        out[i] = larger(iou(box, other, ZERO), ZERO)


@kernel
def _wide_tile(tile: int, lhs: Array, table: Array, out: Array, is_center: bool) -> None:
    across = -(-out.shape[1] // _TILE_COLUMNS)
    top, left = tile // across * _TILE_ROWS, tile % across * _TILE_COLUMNS
    for row in range(top, min(top + _TILE_ROWS, len(lhs))):
        _overlaps_with(
            _box_at(lhs, row, is_center), table, left, out[row][left : left + _TILE_COLUMNS]
        )


@kernel
def _narrow_tile(tile: int, lhs: Array, rhs: Array, out: Array, is_center: bool) -> None:
    top = tile * _NARROW_ROWS
    table, rows = _as_columns(lhs[top : top + _NARROW_ROWS], is_center), out[top:]
    overlaps = np.empty(table.shape[1], out.dtype)
    for column in range(len(rhs)):
        _overlaps_with(_box_at(rhs, column, is_center), table, np.int64(0), overlaps)
        for row in range(len(overlaps)):
            rows[row, column] = overlaps[row]


@kernel
def _all_pairs(lhs: Array, rhs: Array, out: Array, is_center: bool) -> None:
    work = 2 * out.size
    if len(rhs) < _NARROW:
        tiles = -(-len(lhs) // _NARROW_ROWS)
        parallel_for(_narrow_tile, tiles, (lhs, rhs, out, is_center), work=work)
    else:
        tiles = -(-len(lhs) // _TILE_ROWS) * -(-len(rhs) // _TILE_COLUMNS)
        table = _as_columns(rhs, is_center)
        parallel_for(_wide_tile, tiles, (lhs, table, out, is_center), work=work)


@register("_contrib_box_iou")
class BoxIou(GradientFreeOp):
    """The intersection over union of each box of `lhs` with each box of `rhs`.

    The output has the leading axes of `lhs`, then those of `rhs`. A width is `x2 - x1`, with no 1
    added. A box that has no area, or is not finite, overlaps nothing. The gradient is zero.

    >>> nd.contrib.box_iou(nd.array([[0, 0, 2, 2]]), nd.array([[0, 0, 2, 1]])).asnumpy().tolist()
    [[0.5]]
    """

    format: Annotated[BoxFormat, Param(f"How both inputs describe a box: {FORMATS}")] = "corner"
    arguments = non_differentiable = ("lhs", "rhs")

    def infer_shape(self, in_shape: Any) -> Any:
        for name, shape in zip(self.arguments, in_shape, strict=True):
            if len(shape) < 2 or shape[-1] != 4:
                raise ShapeError(f"{name} should be (..., boxes, 4), but is {shape}")
        lhs, rhs = in_shape
        return in_shape, [(*lhs[:-1], *rhs[:-1])], []

    def forward(self, lhs: Array, rhs: Array, *, call: Call) -> Array:
        out = call.output()
        if out.size:
            lhs = converted(lhs, out.dtype).reshape(-1, 4)
            rhs = converted(rhs, out.dtype).reshape(-1, 4)
            _all_pairs(lhs, rhs, out.reshape(len(lhs), len(rhs)), self.format == "center")
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        lhs, rhs = rng.random((2, 3, 4)), rng.random((29, 4))
        yield Sample("centres", [lhs, rhs], {"format": "center"})
        yield Sample("corners", [np.sort(rhs), np.sort(lhs)])
        yield Sample("integers", [np.array([[0, 0, 2, 2]]), np.sort(rhs)])
        yield Sample("three columns", [lhs, rhs[:, :3]], raises=ShapeError)
