"""The optimizer updates, against their formulas in float64."""

import numpy as np
import pytest

from ophost import ParameterError, nd
from training_pass import assert_all_close, assert_same_bits_on_any_threads, noise

COMMON = {"lr": 0.1, "wd": 0.2, "rescale_grad": 1.5, "clip_gradient": 0.8}


def clipped_first(w, g):
    return np.clip(1.5 * g, -0.8, 0.8) + 0.2 * w


def decayed_first(w, g):
    return np.clip(1.5 * g + 0.2 * w, -0.8, 0.8)


def sgd(w, g):
    return [w - 0.1 * clipped_first(w, g)]


def sgd_mom(w, g, mom):
    mom = 0.7 * mom - 0.1 * clipped_first(w, g)
    return [w + mom, mom]


def nag_mom(w, g, mom):
    moved = 0.7 * mom - 0.1 * clipped_first(w, g)
    return [w - 0.7 * mom + 1.7 * moved, moved]


def adam(w, g, mean, var):
    g = decayed_first(w, g)
    mean, var = 0.6 * mean + 0.4 * g, 0.7 * var + 0.3 * g**2
    return [w - 0.1 * mean / (np.sqrt(var) + 0.01), mean, var]


def rmsprop(w, g, n):
    g = decayed_first(w, g)
    n = 0.6 * n + 0.4 * g**2
    return [np.clip(w - 0.1 * g / np.sqrt(n + 0.01), -1, 1), n]


RULES = [
    (sgd, 0, {}),
    (sgd_mom, 1, {"momentum": 0.7}),
    (nag_mom, 1, {"momentum": 0.7}),
    (adam, 2, {"beta1": 0.6, "beta2": 0.7, "epsilon": 0.01}),
    (rmsprop, 1, {"gamma1": 0.6, "epsilon": 0.01, "clip_weights": 1}),
]


def inputs_for(size, states, dtype):
    weight, grad, *others = noise((2 + states, size), dtype)
    return [weight, grad, *map(np.abs, others)]


def step(rule, inputs, params, in_place):
    arrays = [nd.array(each, dtype=each.dtype) for each in inputs]
    update = getattr(nd, f"{rule.__name__}_update")
    out = update(*arrays, out=arrays[0] if in_place else None, **COMMON, **params)
    np.testing.assert_array_equal(arrays[0].asnumpy(), out.asnumpy() if in_place else inputs[0])
    return [each.asnumpy() for each in (out, *arrays[2:])]


@pytest.mark.parametrize("rule, states, params", RULES)
@pytest.mark.parametrize("dtype, tolerance", [("float16", 1e-3), ("float32", 1e-6), ("d", 1e-14)])
@pytest.mark.parametrize("in_place", [False, True])
def test_weight_and_states(rule, states, params, dtype, tolerance, in_place):
    for size in (0, 1, 37, 2 * 4096 + 5):
        inputs = inputs_for(size, states, dtype)
        expected = rule(*(each.astype(float) for each in inputs))
        assert_all_close(step(rule, inputs, params, in_place), expected, tolerance)


@pytest.mark.parametrize("rule, states, params", RULES)
def test_threads_do_not_change_the_bits(rule, states, params):
    inputs = inputs_for(50_001, states, np.float32)
    assert_same_bits_on_any_threads(lambda: step(rule, inputs, params, True))


@pytest.mark.parametrize("clip, expected", [(-1, [-3, np.inf]), (0, [0, 0]), (2, [-2, 2])])
def test_clipping_keeps_nan(clip, expected):
    out = nd.sgd_update(np.zeros(3), np.array([3, -np.inf, np.nan]), lr=1, clip_gradient=clip)
    np.testing.assert_array_equal(out, [*expected, np.nan])


@pytest.mark.parametrize("rule, states, params", [RULES[0], RULES[1], RULES[3]])
@pytest.mark.parametrize("dtype, tolerance", [("float16", 1e-3), ("float32", 1e-6), ("d", 1e-14)])
@pytest.mark.parametrize("height, width", [(3, 0), (9, 1), (700, 19), (5, 4099)])
def test_a_lazy_update_changes_only_the_listed_rows(
    rule, states, params, dtype, tolerance, height, width
):
    inputs = [each.reshape(height, width) for each in inputs_for(height * width, states, dtype)]
    rows = np.arange(1, height, 2)
    weight, _, *others = (nd.array(each, dtype=dtype) for each in inputs)
    grad = nd.sparse.row_sparse_array((inputs[1][rows], rows), shape=(height, width), dtype=dtype)
    getattr(nd, f"{rule.__name__}_update")(weight, grad, *others, out=weight, **COMMON, **params)
    expected = [each.astype(float) for each in (inputs[0], *inputs[2:])]
    for table, part in zip(expected, rule(*(x[rows].astype(float) for x in inputs)), strict=True):
        table[rows] = part
    assert_all_close([each.asnumpy() for each in (weight, *others)], expected, tolerance)


def test_each_call_has_its_own_numbers():
    weight, grad = nd.zeros(1), nd.ones(1)
    for lr in (1.0, 2.0, 4, "8", np.float32(16), 1.0):
        assert nd.sgd_update(weight, grad, lr=lr).asscalar() == -float(lr)
    assert nd.sgd_update(weight, grad, lr=3.0, rescale_grad=2.0).asscalar() == -6
    with pytest.raises(ParameterError, match="lr should be"):
        nd.sgd_update(weight, grad, lr="fast")
    with pytest.raises(ParameterError, match="lazy_update should be"):
        nd.sgd_update(weight, grad, lr=1.0, lazy_update=7)
