"""What the 8-bit operators share: integer levels, and the range of values that they stand for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ophost import Array, ArrayOp, Call, CLibrary, DataError, DType, DTypeError

INT8, UINT8, INT32 = np.dtype("int8"), np.dtype("uint8"), np.dtype("int32")
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
BYTES = (INT8, UINT8)
#: The level that stands for the end of a range.
TOP_LEVEL: dict[DType, int] = {INT8: 127, UINT8: 255, INT32: 2**31 - 1}
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

conversions = CLibrary(Path(__file__).with_name("quantize.c"))
#: How `conversions` is told the dtype of what it quantizes.
SOURCES: dict[DType, int] = {FLOAT32: 0, FLOAT64: 1, INT32: 2, INT8: 3, UINT8: 4}


def is_range(low: float, high: float) -> bool:
    """Whether the ends are in order, and finite as float32."""
    return -LARGEST_FLOAT32 <= low <= high <= LARGEST_FLOAT32


def checked_range(low: float, high: float, name: str) -> tuple[float, float]:
    if not is_range(low, high):
        raise DataError(
            f"min_{name} and max_{name} should be finite and in order, but are {low, high}"
        )
    return low, high


def read_range(low: Array, high: Array, name: str) -> tuple[float, float]:
    """The values of the inputs `min_<name>` and `max_<name>`."""
    return checked_range(float(low.item()), float(high.item()), name)


def magnitude(low: float, high: float) -> float:
    return max(abs(low), abs(high))


def level_of(dtype: DType, low: Array, high: Array, name: str) -> float:
    """What one level is worth, when level 0 stands for 0."""
    return magnitude(*read_range(low, high, name)) / TOP_LEVEL[dtype]


def with_range(call: Call, levels: Array, low: float, high: float) -> tuple[Array, Array, Array]:
    """The three outputs of an operator that gives levels."""
    if not is_range(low, high):
        raise DataError(f"the output's range should fit in float32, but is {low, high}")
    lows, highs = call.output(1), call.output(2)
    lows[0], highs[0] = low, high
    return levels, lows, highs


def sample_range(low: float, high: float) -> list[Array]:
    return [np.array([low], np.float32), np.array([high], np.float32)]


def sample_levels(rng: np.random.Generator, dtype: DType, *shape: int) -> Array:
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def shared_dtype(dtypes: Sequence[DType | None]) -> DType | None:
    """The 8-bit dtype that holds the signs of all these, once a graph knows enough of them."""
    if any(dtype is None for dtype in dtypes):
        return None
    return INT8 if INT8 in dtypes else UINT8


class QuantizedOp(ArrayOp):
    """An operator on `data` and ranges, that gives levels and their range. It has no gradient."""

    outputs: Sequence[str] = ("output", "min_output", "max_output")
    dtypes: ClassVar[tuple[DType, ...]] = BYTES
    writes_everything = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.non_differentiable = tuple(name.lstrip("*") for name in cls.arguments)

    def output_dtype(self, data: DType) -> DType:
        return data

    def infer_shape(self, in_shape: Any) -> Any:
        return self.shapes([in_shape[0]], in_shape[0])

    def shapes(self, inputs: list[Any], output: Any) -> Any:
        """What `infer_shape` returns, given all shapes but those of the ranges."""
        ranges = len(self.list_arguments()) - len(inputs)
        return inputs + [(1,)] * ranges, [output] + [(1,)] * (len(self.outputs) - 1), []

    def infer_type(self, in_type: Any) -> Any:
        inputs: list[Any] = [self.checked_dtype(in_type[0], "data")]
        for name, given in zip(self.list_arguments()[1:], in_type[1:], strict=True):
            if name in ("weight", "bias"):
                inputs.append(INT8)
            elif self.is_end(name):
                inputs.append(FLOAT32 if given is None else given)
            else:
                inputs.append(None if given is None else self.checked_dtype(given, name))
        return inputs, [self.output_dtype(inputs[0])] + [FLOAT32] * (len(self.outputs) - 1), []

    def is_end(self, name: str) -> bool:
        """Whether an input is one end of a range."""
        return not {"min", "max"}.isdisjoint(name.split("_"))

    def checked_dtype(self, given: Any, name: str) -> DType:
        dtype: DType = np.dtype(given)
        if dtype not in self.dtypes:
            allowed = " or ".join(each.name for each in self.dtypes)
            raise DTypeError(f"{name} should be {allowed}, but is {dtype}")
        return dtype
