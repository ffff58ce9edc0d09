import numpy as np

from ophost import nd
from ophost.testing import check_op


def test_contract():
    check_op("focal_loss")


def test_known_answer():
    # Two equal logits give p = 1/2, so the loss is (1/2)**2 * log(2).
    loss = nd.focal_loss(np.zeros((1, 2)), np.array([1]))
    np.testing.assert_allclose(loss, [np.log(2) / 4])
