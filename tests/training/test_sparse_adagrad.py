import warnings

import numpy as np
import pytest

import ophost as mx
from ophost import nd


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("wd, wanted", [(0, [1, 0.1, 1]), (0.2, [0.81, -0.04, 0.81])])
def test_a_row_sparse_gradient_needs_no_dense_fallback(stype, wd, wanted):
    update = mx.optimizer.get_updater(mx.optimizer.AdaGrad(learning_rate=0.5, wd=wd))
    weight = nd.ones((3, 1)).tostype(stype)
    with warnings.catch_warnings(action="error"):
        for slope in (3, 4):  # the scaled steps are 3/3 and 4/5
            update(0, nd.sparse.row_sparse_array(([[slope]], [1]), shape=(3, 1)), weight)
    assert weight.stype == stype
    np.testing.assert_allclose(weight.asnumpy().ravel(), wanted, atol=1e-6)
