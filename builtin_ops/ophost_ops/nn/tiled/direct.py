"""The geometry of the direct method, in either direction.

Going from features back to images, the pixels with the same remainders over the strides form a
grid. Each grid is an ordinary convolution of the features with some of the taps.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ophost import Array, Call, Shape
from ophost_ops.common.counts import ceil_div
from ophost_ops.common.window import Window
from ophost_ops.nn.tiled.library import (
    LIBRARY,
    SPARE,
    WIDEST_PANEL,
    even_block,
    rooms,
    table,
)

_ENOUGH_TASKS = 16
_ROWS, _RUN = 192, 192  # a task's taps times channels, and its pixels at a time


class Layer(NamedTuple):
    """`channels` are summed over and `filters` come out, each counted within one group."""

    groups: int
    channels: int
    filters: int
    taps: int


class _Grid(NamedTuple):
    """Along one axis, output `start + q * step` reads `q * stride + shift` for each tap."""

    start: int
    step: int
    extent: int
    stride: int
    taps: list[tuple[int, int]]  # (shift, tap), in order


def _grids(window: Window, axis: int, is_transposed: bool) -> Iterator[_Grid]:
    extent, stride, pad = window.extents[axis], window.stride[axis], window.pad[axis]
    reaches = [(tap * window.dilate[axis] - pad, tap) for tap in range(window.kernel[axis])]
    if not is_transposed:
        yield _Grid(0, 1, window.out[axis], stride, reaches)
        return
    for start in range(min(stride, extent)):
        taps = [((start - r) // stride, tap) for r, tap in reaches if (start - r) % stride == 0]
        yield _Grid(start, stride, ceil_div(extent - start, stride), 1, taps[::-1])


def _steps(extents: Shape, channels: int) -> list[int]:
    """Those of the image, z, y and x."""
    return [math.prod(extents[axis:]) * channels for axis in range(4)]


class Direct:
    """The sweeps over padded images that make up one direction of a convolution."""

    def __init__(self, window: Window, count: int, layer: Layer, is_transposed: bool) -> None:
        window, self._layer = window.as_3d(), layer
        source, target = (window.extents, window.out)[:: -1 if is_transposed else 1]
        axes = [list(_grids(window, axis, is_transposed)) for axis in range(3)]
        before, padded = [], []
        for extent, choices in zip(source, axes, strict=True):
            shifts = [(shift, g) for g in choices for shift, _ in g.taps]
            before.append(max([0, *(-shift for shift, _ in shifts)]))
            ends = (shift + (g.extent - 1) * g.stride + 1 for shift, g in shifts)
            padded.append(before[-1] + max([extent, *ends]))
        channels = layer.groups * layer.channels
        self.padding = table(count, channels, *source, *before, *padded)
        #: 0 if the images need no padding.
        self.padded_size = count * math.prod(padded) * channels * (tuple(padded) != source)
        self._pixels = count * math.prod(target)

        in_steps = _steps(tuple(padded), channels)
        out_steps = _steps(target, layer.groups * layer.filters)
        order: list[int] = []
        self.sweeps = []
        for grids in itertools.product(*axes):
            first_tap, offsets = len(order), []
            for (z, i), (y, j), (x, k) in itertools.product(*(g.taps for g in grids)):
                order.append((i * window.kernel[1] + j) * window.kernel[2] + k)
                place = z + before[0], y + before[1], x + before[2]
                offsets.append(sum(map(int.__mul__, place, in_steps[1:])))
            # The taps of a line are one segment if they are side by side in memory.
            line = len(grids[2].taps)
            is_joined = (
                line and offsets and offsets[line - 1] - offsets[0] == (line - 1) * layer.channels
            )
            joined = line if is_joined else 1
            self.sweeps.append(
                table(
                    *layer,
                    *(count, *(g.extent for g in grids)),
                    *map(int.__mul__, (1, *(g.stride for g in grids)), in_steps),
                    *map(int.__mul__, (1, *(g.step for g in grids)), out_steps),
                    sum(map(int.__mul__, (g.start for g in grids), out_steps[1:])),
                    *(first_tap, len(offsets) // joined, joined * layer.channels),
                    *offsets[::joined],
                )
            )
        unused = sorted(set(range(layer.taps)) - set(order))
        #: Where each tap of the weight is among the packed ones.
        self.slots = np.argsort([*order, *unused]).astype(np.int64)

    @functools.cached_property
    def _split(self) -> tuple[Array, int, int, int]:
        """`Split` of direct.h, its number of parts, the size of a room, and the number of tasks."""
        groups, channels, filters, taps = self._layer
        most = max(_ROWS // taps // SPARE * SPARE, min(SPARE // 2, _ROWS // taps), 1)
        channel_block = channels if channels * taps <= _ROWS else even_block(channels, most)
        filter_block = even_block(filters, 2 * WIDEST_PANEL, SPARE)
        tasks = groups * ceil_div(channels, channel_block) * ceil_div(filters, filter_block)
        count = min(ceil_div(_ENOUGH_TASKS, tasks), ceil_div(self._pixels, 2 * _RUN))
        run = even_block(ceil_div(self._pixels, count), _RUN)
        rows = channel_block * taps
        size = rows * filter_block + max(run, WIDEST_PANEL) * (rows + SPARE)
        return table(count, channel_block, filter_block, run), count, size, tasks * count

    def correlate(self, images: Array, features: Array, weight: Array, call: Call) -> None:
        """The weight's gradient. The direction is that from images to features."""
        split, count, size, tasks = self._split
        if self.padded_size:
            images, unpadded = call.scratch((self.padded_size,), np.float32), images
            LIBRARY.pad_images(self.padding, unpadded, images)
        parts = call.scratch((count, *weight.shape), np.float32) if count > 1 else weight
        space = rooms(size, tasks, call)
        LIBRARY.correlate(self.sweeps[0], split, images, images.size, features, parts, *space)
        if count > 1:
            with np.errstate(all="ignore"):
                np.add.reduce(parts, axis=0, out=weight)
