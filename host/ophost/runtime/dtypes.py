"""The element types that arrays may have."""

from typing import Any

import numpy as np
from numpy.typing import NDArray as _TypedArray

from ophost.errors import DTypeError

Array = _TypedArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

# In the order of MXNet's type codes.
DTYPES: tuple[DType, ...] = tuple(
    np.dtype(name)
    for name in (
        *("float32", "float64", "float16", "uint8", "int32", "int8", "int64"),
        *("bool", "int16", "uint16", "uint32", "uint64"),
    )
)
TYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
FLOAT32, FLOAT64, FLOAT16 = FLOATS = DTYPES[:3]


def as_dtype(value: Any) -> DType:
    """The supported dtype that a name, a NumPy type or an MXNet type code stands for."""
    if type(value) is int and 0 <= value < len(DTYPES):
        return DTYPES[value]
    try:
        if value is not None:  # which NumPy would read as float64
            return DTYPES[TYPE_CODES[np.dtype(value).newbyteorder("=")]]
    except (TypeError, KeyError, SyntaxError, ValueError):
        pass
    raise DTypeError(f"the dtype should be one of {', '.join(map(str, DTYPES))}, but is {value!r}")
