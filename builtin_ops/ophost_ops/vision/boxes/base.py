"""What the box operators share outside their kernels: dtypes, thresholds and shape checks."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from ophost import Array, ArrayOp, CLibrary, DType, Shape, ShapeError

BoxFormat = Literal["corner", "center"]
FORMATS = "'corner' is (x1, y1, x2, y2), and 'center' is (x, y, width, height)."
LIBRARIES = {
    np.dtype(name): CLibrary(Path(__file__).with_name(f"boxes_{name}.c"))
    for name in ("float32", "float64")
}


class GradientFreeOp(ArrayOp):
    """An operator whose inputs may each have any dtype, and get zero gradients.

    It computes in the dtype of the input named by `dtype_like`, or in float32 if that is no float.
    """

    widens_float16 = True
    writes_everything = True

    def infer_type(self, in_type: Any) -> Any:
        leader = np.dtype(in_type[self.arguments.index(self.dtype_like or self.arguments[0])])
        dtype = leader if leader.kind == "f" else np.dtype(np.float32)
        inputs = [dtype if own is None else own for own in in_type]
        return inputs, [dtype] * len(self.outputs), []


def working_dtype(dtype: DType) -> DType:
    """The dtype in which kernels compute, given that of the leading input."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def converted(array: Array, dtype: DType) -> Array:
    """An input in another dtype. It stays read-only, so that a kernel is compiled only once."""
    if array.dtype == dtype:
        return array
    copy = numbers(array, dtype)
    copy.setflags(write=False)
    return copy


def numbers(values: Any, dtype: DType) -> Array:
    """The values as an array, in which those that are too large are infinite."""
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def layout_of(*members: int) -> Array:
    """The members of one of the C kernels' layouts, in the order that its header declares."""
    # A column or a class may be any integer, and past these bounds they all mean the same.
    return np.array([min(max(member, -(2**63)), 2**63 - 1) for member in members], np.int64)


def threshold_of(value: float, dtype: DType, *, inclusive: bool = False) -> Any:
    """The number that `>` tests against. If `inclusive`, the value itself passes that test.

    It is rounded to float32 whatever the dtype, so that ties fall as in MXNet.
    """
    rounded = dtype.type(numbers(value, np.dtype(np.float32)))
    with np.errstate(all="ignore"):
        return np.nextafter(rounded, dtype.type(-np.inf)) if inclusive else rounded


def at_most(limit: int, count: int) -> int:
    """How many of `count` things a limit allows, where a negative one allows all."""
    return count if limit < 0 else min(limit, count)


def check_axes(name: str, shape: Shape, *axes: str | int) -> None:
    """Raise unless the shape has these axes: a word stands for any extent."""
    if len(shape) != len(axes) or any(
        isinstance(axis, int) and axis != extent for axis, extent in zip(axes, shape, strict=True)
    ):
        raise ShapeError(f"{name} should be ({', '.join(map(str, axes))}), but is {shape}")
