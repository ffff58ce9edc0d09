"""Convolution with one filter for each channel, on images with their channels last."""

import numpy as np

from ophost import Array, Call
from ophost_ops.common.window import Window
from ophost_ops.nn.tiled.library import SPARE, aligned, rounded_up, table
from ophost_ops.nn.tiled.route import Route

_MOST_TAPS, _TAP_FLOATS = 121, 32  # as in channelwise.h


class Depthwise(Route):
    @staticmethod
    def suits(window: Window) -> bool:
        return len(window.kernel) == 2 and window.taps <= _MOST_TAPS

    def __init__(self, w: Window, count: int, channels: int) -> None:
        axes = zip(w.extents, w.kernel, w.stride, w.dilate, w.pad, w.out, strict=True)
        geometry = table(count, channels, *(number for axis in axes for number in axis))
        super().__init__(channels, padded_size=channels, depthwise=geometry)  # one pixel of zeros

    def packed(self, weight: Array, index: int, call: Call) -> Array:
        def pack() -> Array:
            channels = rounded_up(len(weight), _TAP_FLOATS)
            padded = np.zeros((channels, weight[0].size), np.float32)
            padded[: len(weight)] = weight.reshape(len(weight), -1)
            blocks = padded.reshape(-1, _TAP_FLOATS, weight[0].size).mT
            taps = aligned(np.empty(blocks.size + SPARE, np.float32))[: blocks.size]
            taps.reshape(blocks.shape)[...] = blocks
            return taps

        taps: Array = call.derived(index, "taps", pack)
        return taps
