"""Drive layer.c: a convolution with packed weights, whose output has its channels last."""

import math
from pathlib import Path

import numpy as np

from ophost import Array, Call, CLibrary, DType, ShapeError, current_instruction_set
from ophost_ops.common.window import Window
from ophost_ops.quantization.levels import INT8

_library = CLibrary(Path(__file__).with_suffix(".c"))


class Layer:
    """One shape of call. `channels` and `filters` are those of one group."""

    def __init__(
        self,
        window: Window,
        images: int,
        groups: int,
        channels: int,
        filters: int,
        dtype: DType,
        is_channels_first: bool = False,
    ) -> None:
        padded = [
            extent + 2 * pad + 1 for extent, pad in zip(window.extents, window.pad, strict=True)
        ]
        row_bytes = 2 * padded[1] * groups * channels + 128
        if window.kernel[0] * window.dilate[0] * row_bytes >= 2**31 or (
            math.prod((images, padded[0], row_bytes)) >= 2**48
        ):
            raise ShapeError(f"the input is too large with pad {window.pad}")
        sizes = images, groups, channels, filters, dtype == INT8, is_channels_first
        axes = window.extents, window.kernel, window.stride, window.dilate, window.pad, window.out
        self._table = np.concatenate([sizes, *axes], dtype=np.int64)
        self._groups = groups
        self._measures: dict[str, tuple[int, tuple[int], object]] = {}

    def _measure(self, variant: str) -> tuple[int, tuple[int], object]:
        """The words of packed weights, the shape of the scratch, and the packing's key."""
        sizes = np.empty(3, np.int64)
        _library.measure(self._table, sizes)
        packed, scratch, packing = sizes.tolist()
        self._measures[variant] = packed, (scratch,), (Layer, variant, self._groups, packing)
        return self._measures[variant]

    def run(
        self,
        call: Call,
        data: Array,
        weight: Array,
        bias: Array | None,
        out: Array,
        epilogue: Array | None = None,
        factors: Array | None = None,
        residual: Array | None = None,
    ) -> None:
        """Fill `out`, which is not empty. `weight` is the call's second input."""
        variant = current_instruction_set()
        words, scratch_shape, key = self._measures.get(variant) or self._measure(variant)

        def pack() -> Array:
            packed = np.empty(words, np.uint32)
            _library.pack(self._table, weight, packed)
            return packed

        packed, scratch = call.derived(1, key, pack), call.scratch(scratch_shape, np.uint32)
        _library.convolve(
            self._table, epilogue, data, packed, bias, factors, residual, out, scratch
        )
