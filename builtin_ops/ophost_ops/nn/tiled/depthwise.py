"""Convolution with one filter for each channel, on images with their channels last."""

import numpy as np

from ophost import Array, Call
from ophost_ops.common.window import Window
from ophost_ops.nn.tiled.library import LIBRARY, Epilogue, table

_MOST_TAPS = 121  # as in channelwise.h


class Depthwise:
    """Has the forward methods of a `Direction`."""

    @staticmethod
    def suits(window: Window) -> bool:
        return len(window.kernel) == 2 and window.taps <= _MOST_TAPS

    def __init__(self, w: Window, count: int, channels: int) -> None:
        axes = zip(w.extents, w.kernel, w.stride, w.dilate, w.pad, w.out, strict=True)
        self._geometry = table(count, channels, *(number for axis in axes for number in axis))
        self._zeros = np.zeros(channels, np.float32)

    def packed(self, weight: Array, was_turned: bool, call: Call) -> Array:
        taps: Array = call.derived(1, "taps", lambda: weight.reshape(len(weight), -1).T.copy())
        return taps

    def run(self, source: Array, packed: Array, epilogue: Epilogue, out: Array, call: Call) -> None:
        LIBRARY.convolve_depthwise(self._geometry, source, packed, self._zeros, *epilogue, out)
