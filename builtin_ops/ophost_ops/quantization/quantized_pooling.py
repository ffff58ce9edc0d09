"""Pooling of 8-bit data, mostly by the float kernels on a few planes at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary, DType, ParameterError, Sample, Shape, register
from ophost_ops.nn.pooling import Pooler, PoolingWindow
from ophost_ops.quantization.levels import (
    FLOAT32,
    FLOAT64,
    INT8,
    SOURCES,
    UINT8,
    QuantizedOp,
    conversions,
    read_range,
    sample_levels,
    sample_range,
    with_range,
)

_library = CLibrary(Path(__file__).with_name("max_pooling.c"))
_PIECE_CELLS = 1 << 18  # as floats, these stay in the cache
_FLOAT32_TAPS = 4096  # a mean of more could be nearer to a half than float32 can tell


class _Pieces(NamedTuple):
    planes: int
    length: int  # the planes in each piece but the last
    poolers: dict[int, Pooler]  # by the planes in a piece
    dtype: DType


@register("_contrib_quantized_pooling")
class QuantizedPooling(QuantizedOp, PoolingWindow):
    """Max or average `Pooling` of 8-bit levels. The dtype and the range pass through.

    An average goes to the nearest level, and padding counts as level 0.

    >>> x, ends = nd.array([[[[1, 2], [4, 4]]]], dtype="int8"), (nd.array([-1]), nd.array([1]))
    >>> nd.contrib.quantized_pooling(x, *ends, kernel=(2, 2), pool_type="avg")[0].asnumpy().item()
    3
    """

    arguments = ("data", "min_data", "max_data")

    def validate(self) -> None:
        if self.pool_type not in ("max", "avg"):
            raise ParameterError(f"pool_type should be max or avg, but is {self.pool_type}")
        super().validate()

    def infer_shape(self, in_shape: Any) -> Any:
        return self.shapes([in_shape[0]], self.out_shape(in_shape[0]))

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> _Pieces | Array:
        shape = in_shapes[0]
        if self.layout == "NHWC" and self.pool_type == "max":
            w = self.window(shape)
            axes = list(zip(w.extents, w.kernel, w.stride, w.pad, w.out, strict=True))
            if all((out - 1) * stride - pad < extent for extent, _, stride, pad, out in axes):
                flip = 128 * (in_dtypes[0] == INT8)
                return np.array([shape[0], shape[3], flip, *axes[0], *axes[1]], np.int64)
        planes = shape[0] if self.channels_last else shape[0] * shape[1]
        plane = shape[1:] if self.channels_last else (1, *shape[2:])
        length = max(1, min(planes, _PIECE_CELLS // max(1, math.prod(plane))))
        is_long_mean = self.pool_type == "avg" and self.window(shape).taps > _FLOAT32_TAPS
        dtype = FLOAT64 if is_long_mean else FLOAT32
        lengths = {length, planes % length} - {0}
        return _Pieces(
            planes, length, {n: Pooler(self, (n, *plane), dtype) for n in lengths}, dtype
        )

    def forward(self, data: Array, low: Array, high: Array, *, call: Call) -> tuple[Array, ...]:
        out, ends = call.output(), read_range(low, high, "data")
        if not isinstance(call.prepared, _Pieces):
            _library.max_pool(call.prepared, data, out)
        elif out.size:
            self._pool(data, out, call)
        return with_range(call, out, *ends)

    def _pool(self, data: Array, out: Array, call: Call) -> None:
        planes, length, poolers, dtype = call.prepared
        data, out, is_signed = data.reshape(planes, -1), out.reshape(planes, -1), data.dtype == INT8
        wide = call.scratch((length, data.shape[1]), dtype)
        pooled = call.scratch((length, out.shape[1]), dtype)
        for first in range(0, planes, length):
            source, target = data[first : first + length], out[first : first + length]
            if dtype == FLOAT32:
                conversions.dequantize(source, is_signed, wide, source.size, 0, 1)
            else:
                wide[: len(source)] = source
            pooler = poolers[len(source)]
            (pooler.max if self.pool_type == "max" else pooler.sum)(wide, pooled)
            lowest = -128 if is_signed else 0
            conversions.quantize(pooled, SOURCES[dtype], target, lowest, target.size, 0, 1)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        window, ends = {"kernel": (3, 2), "stride": (2, 3), "pad": (1, 0)}, sample_range(-1, 2)
        signed, unsigned = (sample_levels(rng, dtype, 2, 3, 7, 19) for dtype in (INT8, UINT8))
        yield Sample("max", [signed, *ends], window)
        yield Sample("avg", [unsigned, *ends], window | {"pool_type": "avg"})
        yield Sample("sum", [signed, *ends], window | {"pool_type": "sum"}, raises=ParameterError)
