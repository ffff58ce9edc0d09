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
from ophost_ops.nn.tiled.winograd import Winograd

_MOST_TAPS = 343  # as in weights.h
_MOST_GRIDS = 256


def suits(window: Window) -> bool:
    """False if the tables would be huge, or the padded images far larger than the data."""
    axes = zip(window.extents, window.pad, window.kernel, window.dilate, strict=True)
    padded = math.prod(n + 2 * pad + 2 * (size - 1) * gap for n, pad, size, gap in axes)
    return (
        window.taps <= _MOST_TAPS
        and math.prod(window.stride) <= _MOST_GRIDS
        and padded <= 8 * (math.prod(window.extents) + window.positions * window.taps) + 1024
    )


class Direction:
    """From images to features, or if transposed back. Both have their channels last."""

    def __init__(self, window: Window, count: int, layer: Layer, is_transposed: bool) -> None:
        self._direct = Direct(window, count, layer, is_transposed)
        pays = Winograd.pays(window, count, layer, is_transposed)
        self._winograd = Winograd(window, count, layer, is_transposed) if pays else None
        self._packing = table(*layer), self._direct.slots, is_transposed
        self._packed_size = layer.groups * rounded_up(layer.filters) * layer.channels * layer.taps
        self._key = "packed", layer, is_transposed, self._direct.slots.tobytes()

    def packed(self, weight: Array, was_turned: bool, call: Call) -> Array:
        """The packed form of the call's second input, which may have had its channels last."""

        def pack(packed: Array) -> Array:
            LIBRARY.pack_weights(*self._packing, weight, packed)
            return packed

        if call.will_backward:  # it is about to change
            return pack(buffer(self._packed_size, call))
        # Not from the pool, which might lend a larger block for good.
        key, size = (self._key, was_turned, current_instruction_set()), self._packed_size + SPARE
        packed: Array = call.derived(1, key, lambda: pack(np.empty(size, np.float32)))
        return packed

    def run(self, source: Array, packed: Array, epilogue: Epilogue, out: Array, call: Call) -> None:
        if not (self._winograd and self._winograd.run(source, packed, epilogue, out, call)):
            self._direct.run(source, packed, epilogue, out, call)

    def correlate(self, images: Array, features: Array, weight: Array, call: Call) -> None:
        if not (self._winograd and self._winograd.correlate(images, features, weight, call)):
            self._direct.correlate(images, features, weight, call)


class TiledConvolution:
    """Has the methods of `ColumnConvolution`, for images and features with their channels last.

    `turns` tells that the operator's own weight has its channels last too.
    """

    is_last = True

    def __init__(
        self, window: Window, count: int, channels: int, filters: int, groups: int, turns: bool
    ) -> None:
        self._window, self._count, self._turns = window, count, turns
        self._sizes = groups, channels // groups, filters // groups

    @functools.cached_property
    def _forth(self) -> Direction:
        return Direction(self._window, self._count, Layer(*self._sizes, self._window.taps), False)

    @functools.cached_property
    def _back(self) -> Direction:
        groups, channels, filters = self._sizes
        layer = Layer(groups, filters, channels, self._window.taps)
        return Direction(self._window, self._count, layer, True)

    def _run(
        self,
        way: Direction,
        source: Array,
        weight: Array,
        bias: Array | None,
        out: Array,
        call: Call,
    ) -> None:
        terms = neutral_terms(out.shape[-1])
        if bias is not None:
            terms[SHIFT, :-SPARE] = bias
        way.run(source, way.packed(weight, self._turns, call), Epilogue(terms), out, call)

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
