"""The optimizer updates, against their formulas in float64."""

import numpy as np
import pytest

from ophost import nd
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
