"""A convolution's two directions, each with its packed weights and its choice of method."""

import functools
import math

import numpy as np

from ophost import Array, Call, current_instruction_set
from ophost_ops.common.window import Window
from ophost_ops.nn.tiled.direct import Direct, Layer
from ophost_ops.nn.tiled.library import (
    LIBRARY,
    SHIFT,
    SPARE,
    Epilogue,
    buffer,
    neutral_terms,
    rounded_up,
    table,
)
from ophost_ops.nn.tiled.route import Route
from ophost_ops.nn.tiled.winograd import Winograd

MOST_TAPS = 343  # as in weights.h
MOST_GRIDS = 256


def suits(window: Window) -> bool:
    """False if the tables would be huge, or the padded images far larger than the data."""
    axes = zip(window.extents, window.pad, window.kernel, window.dilate, strict=True)
    padded = math.prod(n + 2 * pad + 2 * (size - 1) * gap for n, pad, size, gap in axes)
    return (
        window.taps <= MOST_TAPS
        and math.prod(window.stride) <= MOST_GRIDS
        and padded <= 8 * (math.prod(window.extents) + window.positions * window.taps) + 1024
    )


class Direction(Route):
    """From images to features, or if transposed back. Both have their channels last.

    `turns` tells that the operator's own weight has its channels last too.
    """

    def __init__(
        self, window: Window, count: int, layer: Layer, is_transposed: bool, turns: bool = False
    ) -> None:
        direct = self._direct = Direct(window, count, layer, is_transposed)
        pays = Winograd.pays(window, count, layer, is_transposed)
        winograd = self._winograd = Winograd(window, count, layer, is_transposed) if pays else None
        super().__init__(
            layer.groups * layer.filters,
            direct.padded_size,
            winograd.room_size if winograd else 0,
            direct.sweeps,
            tiling=winograd.tiling if winograd else None,
            padding=direct.padding if direct.padded_size else None,
        )
        self._packing = table(*layer), direct.slots, is_transposed
        self._packed_size = layer.groups * rounded_up(layer.filters) * layer.channels * layer.taps
        self.packing = repr(
            (layer, is_transposed, turns, direct.slots.tolist())
        )  # hashed only once

    @functools.cached_property
    def neutral_terms(self) -> Array:
        return neutral_terms(int(self.table[0]))

    def packed(self, weight: Array, index: int, call: Call) -> Array:
        def pack(packed: Array) -> Array:
            LIBRARY.pack_weights(*self._packing, weight, packed)
            return packed

        if call.will_backward:  # it is about to change
            return pack(buffer(self._packed_size, call))
        # Not from the pool, which might lend a larger block for good.
        key, size = (self.packing, current_instruction_set()), self._packed_size + SPARE
        packed: Array = call.derived(index, key, lambda: pack(np.empty(size, np.float32)))
        return packed

    def correlate(self, images: Array, features: Array, weight: Array, call: Call) -> None:
        if not (self._winograd and self._winograd.correlate(images, features, weight, call)):
            self._direct.correlate(images, features, weight, call)


class TiledConvolution:
    """Has the methods of `ColumnConvolution`, for images and features with their channels last."""

    is_last = True

    def __init__(
        self, window: Window, count: int, channels: int, filters: int, groups: int, turns: bool
    ) -> None:
        self._window, self._count, self._turns = window, count, turns
        self._sizes = groups, channels // groups, filters // groups

    @functools.cached_property
    def _forth(self) -> Direction:
        layer = Layer(*self._sizes, self._window.taps)
        return Direction(self._window, self._count, layer, False, self._turns)

    @functools.cached_property
    def _back(self) -> Direction:
        groups, channels, filters = self._sizes
        layer = Layer(groups, filters, channels, self._window.taps)
        return Direction(self._window, self._count, layer, True, self._turns)

    def _run(
        self,
        way: Direction,
        source: Array,
        weight: Array,
        bias: Array | None,
        out: Array,
        call: Call,
    ) -> None:
        terms = way.neutral_terms
        if bias is not None:
            terms = terms.copy()
            terms[SHIFT, :-SPARE] = bias
        way.run(source, way.packed(weight, 1, call), Epilogue(terms), out, call)

    def to_features(
        self, images: Array, weight: Array, bias: Array | None, features: Array, call: Call
    ) -> None:
        self._run(self._forth, images, weight, bias, features, call)

    def to_images(
        self, features: Array, weight: Array, bias: Array | None, images: Array, call: Call
    ) -> None:
        self._run(self._back, features, weight, bias, images, call)

    def to_weight(self, images: Array, features: Array, weight: Array, call: Call) -> None:
        self._forth.correlate(images, features, weight, call)
