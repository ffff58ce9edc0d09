"""The border rules of the bilinear sampler."""

import numpy as np
import pytest

from ophost_ops.common import bilinear

ROW = [10, 20, 40]
COORDINATES = [-1.25, -1, -0.5, 0, 0.5, 1, 2, 2.5, 2.75, 3, 3.25]
CLAMPED_SLOPES = [0, 0, 0, 10, 10, 20, 0, 0, 0, 0, 0]
RULES = {
    "roi_align_neighbours": ([0, 10, 10, 10, 15, 20, 40, 40, 40, 40, 0], CLAMPED_SLOPES),
    "half_pixel_neighbours": ([0, 0, 10, 10, 15, 20, 40, 40, 0, 0, 0], CLAMPED_SLOPES),
    "half_open_neighbours": ([0, 0, 0, 10, 15, 20, 40, 40, 40, 0, 0], CLAMPED_SLOPES),
    "zero_padded_neighbours": (
        [0, 0, 5, 10, 15, 20, 40, 20, 10, 0, 0],
        [0, 0, 10, 10, 10, 20, -40, -40, -40, 0, 0],
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_values_and_slopes(rule):
    found = [getattr(bilinear, rule)(np.float32(x), len(ROW)) for x in COORDINATES]
    values = [ROW[n.low] * n.low_weight + ROW[n.high] * n.high_weight for n in found]
    slopes = [ROW[n.low] * n.low_slope + ROW[n.high] * n.high_slope for n in found]
    assert (values, slopes) == RULES[rule]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("extent", [1, 3, 2**24 + 4])
def test_indices_are_valid_for_any_coordinate(rule, extent):
    for x in (np.nan, np.inf, -np.inf, 3e38, -3e38, extent - 1, extent):
        found = getattr(bilinear, rule)(np.float32(x), extent)
        assert 0 <= found.low <= found.high < extent
        if not abs(x) <= extent:
            assert not found.inside
            assert found[3:] == (0, 0, 0, 0)
