"""When Winograd's method pays, and the sizes of its blocks. winograd.h has the method."""

import math

from ophost import Array, Call
from ophost_ops.common.counts import ceil_div
from ophost_ops.common.window import Window
from ophost_ops.nn.tiled.direct import Layer
from ophost_ops.nn.tiled.library import (
    LIBRARY,
    SPARE,
    WIDEST_PANEL,
    buffer,
    even_block,
    rooms,
    rounded_up,
    table,
)

_POINTS = 36
_TILE_BLOCK, _CHANNEL_BLOCK = 54, 128
_GRADIENT_FLOATS, _GRADIENT_CHANNELS = 2**21, 48


def _tile_count(count: int, extents: tuple[int, ...]) -> int:
    return count * math.prod(ceil_div(extent, 4) for extent in extents)


def _plane(tiles: int, channels: int) -> int:
    """At least `plane_size` of winograd.h."""
    return tiles * channels + 2 * SPARE


class Winograd:
    """One direction of a convolution."""

    @staticmethod
    def pays(window: Window, count: int, layer: Layer, is_transposed: bool) -> bool:
        if (window.kernel, window.stride, window.dilate) != ((3, 3), (1, 1), (1, 1)):
            return False
        # Costs in multiply-adds. They are the same for every machine, and so is the choice.
        target = window.extents if is_transposed else window.out
        tiles, filters = _tile_count(count, target), rounded_up(layer.filters, 8)
        direct = count * math.prod(target) * 9 * layer.channels * filters
        products = (
            (tiles + 3 * ceil_div(tiles, _TILE_BLOCK)) * _POINTS * (layer.channels + 4) * filters
        )
        transforms = tiles * 330 * (rounded_up(layer.channels, 8) + filters)
        return layer.groups == 1 and products + transforms + 200_000 < direct

    def __init__(self, window: Window, count: int, layer: Layer, is_transposed: bool) -> None:
        source, target = (window.extents, window.out)[:: -1 if is_transposed else 1]
        pad = [2 - margin if is_transposed else margin for margin in window.pad]
        self._geometry = (*layer, count, *source, *target, *pad)
        self._layer, self._tiles = layer, _tile_count(count, target)

        channel_block = even_block(layer.channels, _CHANNEL_BLOCK, SPARE)
        # Threads that share a block each transform it, which matters if it has few panels.
        is_split = self._tiles > (_TILE_BLOCK if layer.filters > 2 * SPARE else _TILE_BLOCK // 3)
        blocks = 2 * ceil_div(self._tiles, 2 * _TILE_BLOCK) if is_split else 1
        tile_block = ceil_div(self._tiles, blocks)
        self.tiling = table(*self._geometry, tile_block, channel_block)
        planes = ceil_div(layer.channels, channel_block) * _POINTS
        inputs = planes * _plane(tile_block, channel_block)
        width = min(rounded_up(layer.filters), WIDEST_PANEL)
        self.room_size = (
            inputs + 6 * _plane(channel_block, width) + _POINTS * _plane(tile_block, width)
        )

    def correlate(self, images: Array, features: Array, weight: Array, call: Call) -> bool:
        """The weight's gradient. The direction is that from images to features.

        False if it met a NaN or infinity.
        """
        _, channels, filters, _ = self._layer
        most = max(_GRADIENT_FLOATS // (_POINTS * (channels + filters)), 128)
        tiles = even_block(self._tiles, most)
        block, width = even_block(channels, _GRADIENT_CHANNELS, SPARE), LIBRARY.panel_width()
        blocks, panels = ceil_div(channels, block), ceil_div(filters, width)
        inputs = buffer(blocks * _POINTS * _plane(tiles, block), call)
        grads = buffer(panels * _POINTS * _plane(tiles, width), call)
        space = rooms((_POINTS + 9) * _plane(block, width), blocks * panels, call)
        tiling = table(*self._geometry, tiles, block)
        return bool(
            LIBRARY.correlate_tiles(tiling, images, features, weight, inputs, grads, *space)
        )
