"""The table with which layer.c does what the separate operators after a product would do."""

import functools
import struct
from typing import NamedTuple

import numpy as np

from ophost import Array, DataError, DType
from ophost_ops.quantization.levels import INT8, TOP_LEVEL, is_range
from ophost_ops.quantization.product import LARGEST_SUM
from ophost_ops.quantization.quantized_add import sum_factors

_LARGEST_SCALE = 1e20  # any sum but 0 saturates long before


class Narrowing(NamedTuple):
    """A calibrated `requantize`, and perhaps a ReLU."""

    dtype: DType
    reach: float
    rectifies: bool

    def range(self) -> tuple[float, float]:
        return -self.reach if self.dtype == INT8 else 0.0, self.reach


@functools.lru_cache(maxsize=1024)
def epilogue_of(
    level: float,
    product: Narrowing,
    total: Narrowing | None = None,
    residual_dtype: DType = INT8,
    residual_reach: float = 0.0,
) -> Array:
    """`level` is that of the product's `Scaling`. `total` follows adding the residual."""
    words = [*_words(_scale(level * LARGEST_SUM, product), product)]
    if total is None:
        words += [0.0, 0.0, 0.0, 0, 0, 0]
    else:
        reaches = _as_float32(product.reach), residual_reach
        factors = sum_factors((product.dtype, residual_dtype), reaches)
        words += [*_words(_scale(sum(reaches), total), total), *factors]
        words.append(128 * (residual_dtype == INT8))
    return np.frombuffer(struct.pack("6f3i", *words), np.int32)


def _as_float32(reach: float) -> float:
    """Ranges pass between the separate operators as float32."""
    if not is_range(0, reach):
        raise DataError(f"a range should fit in float32, but reaches {reach}")
    return float(np.float32(reach))


def _scale(sums_reach: float, narrowing: Narrowing) -> float:
    reach, unit = _as_float32(narrowing.reach), _as_float32(sums_reach) / LARGEST_SUM
    return TOP_LEVEL[narrowing.dtype] * unit / reach if reach else 0.0


def _words(scale: float, narrowing: Narrowing) -> tuple[float, float, float]:
    """The `Narrowing` of int8_narrow.h. Like quantize.c, it rounds the scale up."""
    exact, top = min(2 * scale, _LARGEST_SCALE), 2.0 * TOP_LEVEL[narrowing.dtype]
    rounded = np.float32(exact)
    if float(rounded) < exact:
        rounded = np.nextafter(rounded, np.float32(np.inf))
    is_signed = narrowing.dtype == INT8 and not narrowing.rectifies
    return float(rounded), -top if is_signed else 0.0, top
