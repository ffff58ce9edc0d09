"""Labels and lengths, which MXNet's callers pass in arrays of any dtype."""

import numpy as np

from ophost import Array, DataError


def whole_numbers(name: str, vector: Array, least: int, most: int) -> Array:
    """The vector truncated to indices, or a `DataError` that names the first one out of range.

    >>> whole_numbers("label", np.array([0, 2.5]), 0, 2).tolist()
    [0, 2]
    """
    wide = np.trunc(vector, dtype=np.float64)
    fits = (wide >= least) & (wide <= most)
    if np.count_nonzero(fits) < fits.size:  # on few elements, far quicker than `all`
        at = int(fits.argmin())
        raise DataError(f"{name}[{at}] should be from {least} to {most}, but is {vector[at]}")
    return np.asarray(wide, np.intp)
