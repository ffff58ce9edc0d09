"""Greedy non-maximum suppression, for box_nms, MultiBoxDetection and Proposal.

Each candidate is tested against the boxes kept before it. Those are filed in a grid by their
centres, since two boxes that overlap much have centres close together, so only a few cells are
searched. A cell is a chain of blocks, each of which holds its boxes as columns and is tested at
once, without a branch. The grid decides only which pairs are tested, never the result.
"""

import math
from typing import Any

import numpy as np

from ophost import Array, kernel
from ophost_ops.vision.boxes.geometry import Box, iou, larger, smaller

#: The length of a candidate's row: the members of a `Box`, then its class.
FIELDS = 6
_AREA, _CLASS = 4, 5
_LANES = 16
_BOXES_PER_CELL = 32  # if all that may be kept are kept
# Lets the search allow for rounding in areas, as long as each is within half of this margin.
_MARGIN = 0.02
_TINY_AREA = 1e-30

# The origin, the cells in a unit of length, the count of cells, and the largest size of a box.
_Axis = tuple[float, float, int, float]


@kernel(inline=True)
def set_candidate(candidates: Array, row: int, box: Box, class_id: Any) -> None:
    """Fill a row of the table that `suppress` takes."""
    candidates[row, 0], candidates[row, 1], candidates[row, 2] = box[0], box[1], box[2]
    candidates[row, 3], candidates[row, _AREA], candidates[row, _CLASS] = box[3], box[4], class_id


@kernel(inline=True)
def _span(candidates: Array, row: int, axis: int, pad: Any) -> tuple[Any, Any]:
    """A candidate's centre and size along one axis, in float64."""
    low, high = candidates[row, axis], candidates[row, axis + 2]
    return 0.5 * low + 0.5 * high, np.float64(high - low + pad)


@kernel(inline=True)
def _can_overlap(candidates: Array, row: int, pad: Any) -> Any:
    width, height = _span(candidates, row, 0, pad)[1], _span(candidates, row, 1, pad)[1]
    return (width > 0) & (height > 0) & (candidates[row, _AREA] < np.inf)


@kernel(inline=True)
def _reach(size: float, largest: float, spread: float) -> Any:
    """How far from a box's centre that of one which suppresses it can be."""
    return smaller(size * spread, (size + largest) * (0.5 + _MARGIN))


@kernel(inline=True)
def _spread(threshold: Any) -> Any:
    """The greatest distance between centres, in sizes of either box, at this overlap."""
    # The overlap of two boxes is at most that of their shadows on an axis. At an overlap of t,
    # the farthest shadow is 1 / t times as long, and shares one end.
    overlap = smaller(np.float64(threshold), 1.0) * (1 - 2 * _MARGIN)
    return (1 - overlap) / (2 * abs(overlap))


@kernel
def _plan_axis(candidates: Array, axis: int, pad: Any, spread: float, most_cells: int) -> _Axis:
    """Divide an axis into cells about as long as the stretch searched for an average box."""
    first, last, largest, total, count = np.inf, -np.inf, 0.0, 0.0, 0
    for row in range(len(candidates) if most_cells > 1 else 0):
        if _can_overlap(candidates, row, pad):
            center, size = _span(candidates, row, axis, pad)
            area = size * _span(candidates, row, 1 - axis, pad)[1]
            if not candidates[row, _AREA] > larger(area * (1 - _MARGIN / 2), _TINY_AREA):
                return 0.0, 0.0, 1, 0.0  # rounding has distorted this box, so no bound holds
            first, last = smaller(first, center), larger(last, center)
            largest, total, count = larger(largest, size), total + size, count + 1
    wanted = (last - first) / (2 * _reach(total / max(count, 1), largest, spread))
    cells = int(smaller(larger(wanted + 0.5, 1.0), most_cells))
    return first, cells / (last - first), cells, largest


@kernel(inline=True)
def _cell(position: float, axis: _Axis) -> int:
    origin, density, cells, _ = axis
    return int(smaller(larger((position - origin) * density, 0.0), cells - 1.0))


@kernel(inline=True)
def _nearby(center: float, size: float, axis: _Axis, spread: float) -> tuple[int, int]:
    """The start and the stop of the cells to search."""
    reach = _reach(size, axis[3], spread) + abs(center) * 1e-15
    return _cell(center - reach, axis), _cell(center + reach, axis) + 1


@kernel
def _chain_suppresses(
    blocks: Array, older: Array, block: int, box: Box, class_id: Any, threshold: Any, pad: Any
) -> bool:
    while block >= 0:
        hits = np.int32(0)
        for lane in range(_LANES):
            kept = (
                blocks[block, 0, lane],
                blocks[block, 1, lane],
                blocks[block, 2, lane],
                blocks[block, 3, lane],
                blocks[block, _AREA, lane],
            )
            hit = (iou(kept, box, pad) > threshold) & (blocks[block, _CLASS, lane] == class_id)
            hits = np.int32(hits | np.int32(hit))
        if hits:
            return True
        block = older[block]
    return False


@kernel
def suppress(candidates: Array, threshold: Any, pad: Any, limit: int) -> Array:
    """The first `limit` rows that no earlier survivor of their class overlaps by over `threshold`.

    `candidates` is (count, `FIELDS`), best first. `threshold` and `pad` have its dtype.
    """
    limit = min(limit, len(candidates))
    # Below zero, even boxes that are far apart, or empty, suppress each other.
    is_local = threshold >= 0
    most_cells = max(int(math.sqrt(limit / _BOXES_PER_CELL)), 1) if is_local else 1
    spread = _spread(threshold)
    x_axis = _plan_axis(candidates, np.int64(0), pad, spread, most_cells)
    y_axis = _plan_axis(candidates, np.int64(1), pad, spread, most_cells)
    columns, cells = x_axis[2], x_axis[2] * y_axis[2]

    blocks = np.empty((limit // _LANES + cells, FIELDS, _LANES), candidates.dtype)
    older = np.empty(len(blocks), np.int64)
    newest, sizes = np.empty(cells, np.int64), np.empty(cells, np.int64)
    for cell in range(cells):
        newest[cell], sizes[cell] = -1, 0
    survivors, count, opened = np.empty(limit, np.int64), 0, 0

    for row in range(len(candidates)):
        if count == limit:
            break
        if is_local and not _can_overlap(candidates, row, pad):
            survivors[count], count = row, count + 1
            continue
        box = (
            candidates[row, 0],
            candidates[row, 1],
            candidates[row, 2],
            candidates[row, 3],
            candidates[row, _AREA],
        )
        test = (box, candidates[row, _CLASS], threshold, pad)
        (x, width), (y, height) = _span(candidates, row, 0, pad), _span(candidates, row, 1, pad)
        home = _cell(y, y_axis) * columns + _cell(x, x_axis)
        # Most boxes that fall do so to one in their own cell.
        if _chain_suppresses(blocks, older, newest[home], *test):
            continue
        left, right = _nearby(x, width, x_axis, spread)
        top, bottom = _nearby(y, height, y_axis, spread)
        fallen = False
        for line in range(top, bottom):
            for cell in range(line * columns + left, line * columns + right):
                if cell != home and not fallen:
                    fallen = _chain_suppresses(blocks, older, newest[cell], *test)
        if fallen:
            continue

        survivors[count], count = row, count + 1
        lane = sizes[home] % _LANES
        if lane == 0:
            older[opened], newest[home] = newest[home], opened
            for field in range(FIELDS):
                for unused in range(_LANES):
                    blocks[opened, field, unused] = np.nan  # which suppresses nothing
            opened += 1
        for field in range(FIELDS):
            blocks[newest[home], field, lane] = candidates[row, field]
        sizes[home] += 1
    return survivors[:count]
