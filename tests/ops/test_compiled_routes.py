"""The C behind selection, indices, counts and the rarer functions, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import special, stats

import ophost
from ophost import BoundsError, DataError, instruction_set, instruction_sets, nd
from training_pass import assert_same_bits_on_any_threads, noise, train

REALS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=instruction_sets(), autouse=True)
def variant(request):
    with instruction_set(request.param):
        yield


@REALS
def test_erfinv_from_end_to_end(dtype):
    near_one = 1 - np.geomspace(np.finfo(dtype).epsneg, 1, 5000)
    data = np.concatenate([near_one, -near_one, np.geomspace(1e-30, 1, 5000)]).astype(dtype)
    expected = special.erfinv(data.astype(np.float64))
    np.testing.assert_allclose(nd.erfinv(data), expected, rtol=8 * np.finfo(dtype).eps)


@REALS
def test_mod_is_exact_at_any_quotient(dtype):
    a, b = noise((2, 30000), dtype) * np.geomspace(1, 1e20, 30000, dtype=dtype) ** dtype([[1], [0]])
    a[::3] = np.round(a[::3]) * b[::3]  # where the quotient may round up to a whole number
    np.testing.assert_array_equal(nd.broadcast_mod(a, b), a % b)


@REALS
@pytest.mark.parametrize("ascending", [False, True])
@pytest.mark.parametrize("k", [1, 2, 3, 7, 13, 70, 301])
def test_topk_with_ties_and_nan(k, ascending, dtype):
    data = np.round(noise((41, 301), dtype) * 9)
    data[::2, ::3], data[1, 2:], data[3, :9], data[5] = np.nan, np.nan, np.inf, -np.inf
    expected = np.argsort(data if ascending else -data, kind="stable")[:, :k]
    np.testing.assert_array_equal(nd.topk(data, k=k, is_ascend=ascending), expected)
    np.testing.assert_array_equal(nd.topk(data.T, axis=0, k=k, is_ascend=ascending), expected.T)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_one_hot(dtype):
    indices = np.append(noise((20001,)) * 3, [np.nan, np.inf, -np.inf, -1, -0.5, 5])
    expected = np.where(np.trunc(indices)[:, None] == np.arange(5), 3, -2).astype(dtype)
    found = nd.one_hot(indices, depth=5, on_value=3, off_value=-2, dtype=dtype)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_the_ends_of_gather_nd():
    data = np.arange(6.0).reshape(2, 3)
    assert nd.gather_nd(data, np.array([[-2.5, 1.5], [-0.5, -3]])).tolist() == [0, 3]
    for index in (-4, 3, np.nan, np.inf):
        with pytest.raises(BoundsError):
            nd.gather_nd(data, np.array([[0, 0], [0, index]]))


@pytest.mark.parametrize("rate", [0.3, 9.9, 10, 37.5, 100, 1e4, 1e9])
def test_poisson_counts_fit_their_distribution(rate):
    ophost.random.seed(1)
    counts = nd.random.poisson(rate, shape=200000, dtype="float64").asnumpy()
    edges = np.unique(stats.poisson.ppf(np.linspace(0.001, 0.999, 40), rate))
    seen = np.bincount(np.searchsorted(edges, counts))
    shares = np.diff(stats.poisson.cdf(edges, rate), prepend=0, append=1)
    assert stats.chisquare(seen, shares * counts.size).pvalue > 1e-3


def test_each_poisson_rate_has_its_own_counts():
    rates = np.array([0, 3, 500, 1e30])

    def draw():
        ophost.random.seed(2)
        return [nd.sample_poisson(rates, shape=9001)]

    np.testing.assert_allclose(draw()[0].mean(1), rates, rtol=0.03)
    assert_same_bits_on_any_threads(draw)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_multinomial_over_several_chunks(dtype):
    weights = np.zeros((2, 53), dtype)
    weights[0, [0, 15, 16, 52]], weights[1, [33, 47]] = (1, 2, 3, 4), (5, 15)
    ophost.random.seed(3)
    for row, drawn in zip(weights, nd.random.multinomial(weights, 40000), strict=True):
        shares = np.bincount(drawn, minlength=53) / len(drawn)
        np.testing.assert_allclose(shares, row / row.sum(), rtol=0.06)
    for bad in (-1, np.nan, np.inf):
        weights[1, 20] = bad
        with pytest.raises(DataError):
            nd.random.multinomial(weights)


@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
@pytest.mark.parametrize("name, batch", [("dot", ()), ("batch_dot", (2, 3))])
def test_pooled_products(name, batch, turn_a, turn_b):
    shapes = [(37, 29)[:: 1 - 2 * turn_a], (29, 41)[:: 1 - 2 * turn_b], (37, 41)]
    *inputs, head = (np.round(noise(batch + shape) * 3) for shape in shapes)
    turns = {"transpose_a": turn_a, "transpose_b": turn_b}
    expected = train(getattr(nd, name), inputs, head, **turns)
    found = train(getattr(nd, name), [x.astype("f4") for x in inputs], head.astype("f4"), **turns)
    for each, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(each, other)
