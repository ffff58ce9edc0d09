"""The names of `mxnet.base` that programs use."""

import numpy as np

from ophost.errors import OphostError as MXNetError

__all__ = ["MXNetError", "integer_types", "mx_real_t", "numeric_types", "string_types"]

mx_real_t = np.float32
string_types = (str,)
integer_types = (int, np.integer)
numeric_types = (float, int, np.generic)
