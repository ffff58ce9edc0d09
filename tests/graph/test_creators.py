import numpy as np
import pytest

import ophost as mx
from ophost import sym


@pytest.mark.parametrize(
    "make, values",
    [
        (lambda: sym.eye(2), np.float32([[1, 0], [0, 1]])),
        (lambda: sym.eye(2, 3, -1, dtype="int32"), np.int32([[0, 0, 0], [1, 0, 0]])),
        (lambda: sym.linspace(1, 2, 3), np.float32([1, 1.5, 2])),
        (lambda: sym.linspace(1, 0, 2, False, dtype="float64"), np.float64([1, 0.5])),
    ],
)
def test_a_saved_creator_gives_its_values(make, values):
    (result,) = sym.load_json(make().tojson()).eval(mx.cpu())
    np.testing.assert_array_equal(result.asnumpy(), values, strict=True)
