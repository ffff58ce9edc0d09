"""The batched transpose that operators share."""

import itertools

import numpy as np
import pytest

import ophost
from ophost_ops.common.transpose import transpose_matrices


@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_every_tail_and_tile_edge(variant, dtype):
    extents = (0, 1, 3, 4, 5, 8, 15, 16, 17, 64, 67, 131)
    with ophost.instruction_set(variant):
        for rows, columns in [*itertools.product(extents, extents), (3, 9001), (9001, 3)]:
            source = np.arange(3 * rows * columns, dtype=dtype).reshape(3, rows, columns)
            out = transpose_matrices(source, np.full((3, columns, rows), -1, dtype))
            np.testing.assert_array_equal(out, source.swapaxes(1, 2))


@pytest.mark.parametrize("out", [np.empty(5), np.empty(6, np.float32), np.empty(12)[::2]])
def test_an_unfit_destination_is_refused(out):
    with pytest.raises(ophost.ContractError):
        transpose_matrices(np.zeros((1, 2, 3)), out)
