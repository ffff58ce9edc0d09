"""From real numbers to 8-bit levels and back, and from int32 sums to 8-bit levels."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np

from ophost import (
    Array,
    Call,
    DataError,
    DType,
    DTypeError,
    Param,
    ParameterError,
    Sample,
    ShapeError,
    register,
)
from ophost_ops.quantization.levels import (
    BYTES,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    SOURCES,
    TOP_LEVEL,
    UINT8,
    QuantizedOp,
    conversions,
    is_range,
    level_of,
    magnitude,
    read_range,
    sample_levels,
    sample_range,
    with_range,
)

_REALS = (np.dtype("float16"), FLOAT32, FLOAT64)
CalibratedLow = Annotated[float | None, Param("The least value that is expected.")]
CalibratedHigh = Annotated[float | None, Param("The greatest value that is expected.")]
_NUMBERED_OUTPUTS = ("output0", "output1", "output2")


def _own_range(data: Array) -> tuple[float, float]:
    ends = np.empty(2)
    conversions.find_range(data, SOURCES[data.dtype], data.size, ends)
    low, high = ends.tolist()
    return low, high


def to_levels(
    call: Call, data: Array, low: float, high: float, unit: float = 1
) -> tuple[Array, ...]:
    """The levels of `data * unit` in a range, and the range that they end up with."""
    out = call.output()
    is_signed = out.dtype == INT8
    if is_signed:
        high = magnitude(low, high)
        low = -high
    outputs = with_range(call, out, low, high)
    # Levels are measured against the range that the caller gets, which is rounded to float32.
    zero, high = 0.0 if is_signed else outputs[1].item(), outputs[2].item()
    scale = TOP_LEVEL[out.dtype] * unit / (high - zero) if high > zero else 0.0
    if scale and not 1e-30 < scale < 1e30:  # float32 arithmetic could overflow
        data = data.astype(FLOAT64)
    lowest = -TOP_LEVEL[INT8] if is_signed else 0
    conversions.quantize(data, SOURCES[data.dtype], out, lowest, data.size, zero, scale)
    return outputs


@register("_contrib_quantize")
class Quantize(QuantizedOp):
    """Turn real numbers into 8-bit levels. Returns the levels and the two ends of their range.

    uint8 maps `[min_range, max_range]` to 0..255. int8 is symmetric: with R the larger magnitude
    of the two, it maps `[-R, R]` to -127..127. Halves round away from zero, and values beyond the
    range saturate. NaN gives level 0, as does everything in a range of no width. MXNet's MKLDNN
    builds scale by 127.5 and emit -128; this never does.

    >>> x, low, high = nd.array([-2, 0, 0.5, 2]), nd.array([-1]), nd.array([1])
    >>> nd.contrib.quantize(x, low, high, out_type="int8")[0].asnumpy().tolist()
    [-127, 0, 64, 127]
    """

    out_type: Annotated[Literal["int8", "uint8"], Param("The dtype of the levels.")] = "uint8"
    arguments = ("data", "min_range", "max_range")
    outputs = _NUMBERED_OUTPUTS
    dtypes = _REALS
    widens_float16 = True

    def output_dtype(self, data: DType) -> DType:
        return np.dtype(self.out_type)

    def forward(self, data: Array, low: Array, high: Array, *, call: Call) -> tuple[Array, ...]:
        return to_levels(call, data, *read_range(low, high, "range"))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, ends = rng.normal(size=(3, 5, 7)).astype(np.float32), sample_range(-1, 2)
        yield Sample("uint8", [data, *ends])
        yield Sample("int8", [data, *ends], {"out_type": "int8"})
        yield Sample("float16", [data.astype(np.float16), *ends])
        yield Sample("reversed range", [data, *ends[::-1]], raises=DataError)
        yield Sample("long range", [data, np.zeros(2), ends[1]], raises=ShapeError)
        yield Sample("integers", [np.arange(3), *ends], raises=DTypeError)


class Calibrated(QuantizedOp):
    """Subclasses declare the two fields themselves, at their place in MXNet's order."""

    if TYPE_CHECKING:
        min_calib_range: float | None
        max_calib_range: float | None

    def validate(self) -> None:
        low, high = self.min_calib_range, self.max_calib_range
        if (low, high) != (None, None) and (low is None or high is None or not is_range(low, high)):
            raise ParameterError(
                "min_calib_range and max_calib_range should both be None, or be finite and in "
                f"order, but are {low} and {high}"
            )

    def calibration(self) -> tuple[float, float] | None:
        low, high = self.min_calib_range, self.max_calib_range
        return None if low is None or high is None else (low, high)


class _Narrowing(Calibrated):
    out_type: Annotated[
        Literal["auto", "int8", "uint8"],
        Param("The dtype of the levels. auto is uint8 if min_calib_range >= 0, and else int8."),
    ] = "int8"
    min_calib_range: CalibratedLow = None
    max_calib_range: CalibratedHigh = None
    outputs = _NUMBERED_OUTPUTS

    def output_dtype(self, data: DType) -> DType:
        if self.out_type != "auto":
            return np.dtype(self.out_type)
        return UINT8 if self.min_calib_range is not None and self.min_calib_range >= 0 else INT8


@register("_contrib_quantize_v2")
class QuantizeV2(_Narrowing):
    """`quantize` in the calibrated range, or else in that of the data's finite values.

    Without calibration the range is that of the whole batch. Data that are 8-bit already pass
    through, whatever `out_type` is, with the calibrated range or one in which a level is worth 1.

    >>> [y.asnumpy().tolist() for y in nd.contrib.quantize_v2(nd.array([-1, 0.5, 2]))]
    [[-64, 32, 127], [-2.0], [2.0]]
    """

    dtypes = _REALS + BYTES
    widens_float16 = True

    def output_dtype(self, data: DType) -> DType:
        return data if data in BYTES else super().output_dtype(data)

    def forward(self, data: Array, *, call: Call) -> tuple[Array, ...]:
        if data.dtype.kind == "f":
            return to_levels(call, data, *(self.calibration() or _own_range(data)))
        levels = (-127, 127) if data.dtype == INT8 else (0, 255)
        return with_range(call, data, *(self.calibration() or levels))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(3, 5, 7)).astype(np.float32)
        calibrated = {"out_type": "auto", "min_calib_range": 0, "max_calib_range": 1.5}
        yield Sample("own range", [data])
        yield Sample("calibrated", [data], calibrated)
        yield Sample("quantized already", [sample_levels(rng, UINT8, 3, 5)])
        yield Sample("half a range", [data], {"min_calib_range": 0}, raises=ParameterError)


@register("_contrib_requantize")
class Requantize(_Narrowing):
    """Turn the int32 sums of a quantized product into 8-bit levels.

    An int32 is worth `R / (2**31 - 1)`, where R is the larger magnitude of the given range. The
    new range reaches the larger magnitude of the calibration, or else of the whole batch's values:
    on both sides of 0 for int8, and from 0 for uint8.

    >>> sums = nd.array([2**31 - 1, -5], dtype="int32")
    >>> [y.asnumpy().tolist() for y in nd.contrib.requantize(sums, nd.array([-1]), nd.array([1]))]
    [[127, 0], [-1.0], [1.0]]
    """

    arguments = ("data", "min_range", "max_range")
    dtypes = (INT32,)

    def forward(self, data: Array, low: Array, high: Array, *, call: Call) -> tuple[Array, ...]:
        unit, calibration = level_of(INT32, low, high, "range"), self.calibration()
        reach = magnitude(*calibration) if calibration else magnitude(*_own_range(data)) * unit
        return to_levels(call, data, 0, reach, unit)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        inputs = [sample_levels(rng, INT32, 3, 5, 7), *sample_range(-4, 4)]
        calibrated = {"out_type": "uint8", "min_calib_range": 0, "max_calib_range": 3}
        yield Sample("own range", inputs)
        yield Sample("calibrated", inputs, calibrated)
        yield Sample("floats", [np.zeros(3), *inputs[1:]], raises=DTypeError)


@register("_contrib_dequantize")
class Dequantize(QuantizedOp):
    """The float32 values that 8-bit levels stand for: the inverse of `quantize`.

    >>> levels = nd.array([0, 51, 255], dtype="uint8")
    >>> nd.contrib.dequantize(levels, nd.array([1]), nd.array([6])).asnumpy().tolist()
    [1.0, 2.0, 6.0]
    """

    out_type: Annotated[Literal["float32"], Param("The dtype of the values.")] = "float32"
    arguments = ("data", "min_range", "max_range")
    outputs = ("output",)

    def output_dtype(self, data: DType) -> DType:
        return FLOAT32

    def forward(self, data: Array, low: Array, high: Array, *, call: Call) -> Array:
        out, is_signed = call.output(), data.dtype == INT8
        zero, top = read_range(low, high, "range")
        if is_signed:
            zero, top = 0, magnitude(zero, top)
        level = (top - zero) / TOP_LEVEL[data.dtype]
        conversions.dequantize(data, is_signed, out, data.size, zero, level)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        for dtype in BYTES:
            yield Sample(dtype.name, [sample_levels(rng, dtype, 3, 5, 7), *sample_range(-1, 2)])
        yield Sample("floats", [np.zeros(3), *sample_range(-1, 2)], raises=DTypeError)
