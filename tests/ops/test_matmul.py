"""The C matrix product. Small whole numbers make every sum exact."""

import itertools

import numpy as np
import pytest

import ophost
from ophost_ops.common.matmul import matmul, product


@pytest.fixture(params=ophost.instruction_sets(), autouse=True)
def _each_instruction_set(request):
    with ophost.instruction_set(request.param):
        yield


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


def check(rows, columns, depth, dtype, orders=("CC", "FF")):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (rows, depth)), rng.integers(-4, 5, (depth, columns))
    expected = a @ b
    for (a_order, b_order), accumulate in itertools.product(orders, (False, True)):
        fenced = np.full((rows + 2, columns), 7, dtype)
        out = fenced[1:-1]
        out[:] = 3 if accumulate else np.nan
        matmul(a.astype(dtype, order=a_order), b.astype(dtype, order=b_order), out, accumulate)
        assert np.array_equal(out, expected + 3 * accumulate), (rows, columns, depth)
        assert (fenced[[0, -1]] == 7).all()


def test_every_tile_and_its_edges(dtype):
    for rows, columns in itertools.product(range(18), [*range(19), 23, 24, 25, 32, 33, 47, 48, 49]):
        check(rows, columns, 3, dtype)


def test_depths_round_a_vector_and_a_cache_block(dtype):
    for depth in [*range(19), 105, 106, 107, 319, 320, 321, 425, 426, 427, 640, 641, 1300]:
        check(9, 51, depth, dtype, ("CC", "CF", "FC", "FF"))


@pytest.mark.parametrize("rows", [383, 384, 385, 577])
def test_rows_round_a_cache_block(rows, dtype):
    check(rows, 19, 5, dtype)


def test_an_element_has_the_same_bits_wherever_its_tile_lies(dtype):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(23, 700)).astype(dtype), rng.normal(size=(700, 53)).astype(dtype)
    whole, part = np.empty((23, 53), dtype), np.empty((5, 3), dtype)
    matmul(a, b, whole)
    matmul(a[2:7], b[:, 9:12].copy(order="F"), part)
    assert np.array_equal(part, whole[2:7, 9:12])
    np.testing.assert_allclose(whole, a.astype(float) @ b, atol=2000 * np.finfo(dtype).eps)


def test_a_nan_stays_in_its_row_or_column(dtype):
    a, b, out = np.ones((7, 5), dtype), np.ones((5, 11), dtype), np.empty((7, 11), dtype)
    a[6, 4] = b[0, 10] = np.nan
    matmul(a, b, out)
    assert (out[:6, :10] == 5).all() and np.isnan(out[6]).all() and np.isnan(out[:, 10]).all()


@pytest.mark.parametrize(
    "rows, columns, depth",
    [
        (1, 131, 77),
        (2, 5, 1001),
        (25, 7, 64),
        (23, 18, 70),
        (400, 21, 9),
        (50, 600, 3),
        (9, 1, 999),
    ],
)
def test_the_product_on_the_pool(rows, columns, depth):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (2, rows, depth)), rng.integers(-4, 5, (3, 2, depth, columns))
    biases = None, rng.integers(-4, 5, columns), rng.integers(-4, 5, (2, rows, 1))

    def stored(matrices, is_turned):
        matrices = matrices.astype(np.float32)
        return matrices.mT.copy().mT if is_turned else matrices

    for a_is_turned, b_is_turned, bias in itertools.product((False, True), (False, True), biases):
        out = np.full((3, 2, rows, columns), np.nan, np.float32)
        given = None if bias is None else bias.astype(np.float32)
        product(stored(a, a_is_turned), stored(b, b_is_turned), out, given)
        assert np.array_equal(out, a @ b + (0 if bias is None else bias))


def test_operands_that_do_not_fit_are_refused():
    square = np.ones((2, 2))
    with pytest.raises(ophost.ShapeError):
        matmul(square, np.ones((3, 2)), square.copy())
    with pytest.raises(ophost.ContractError):
        matmul(square, square.astype(np.float32), square.copy())
