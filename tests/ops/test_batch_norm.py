"""BatchNorm and SyncBatchNorm, against the textbook formulas in float64."""

import numpy as np
import pytest

from ophost import DTypeError, autograd, nd
from training_pass import assert_all_close, assert_same_bits_on_any_threads, noise, train

# Long and short runs of a channel; rows that are joined, cut short, or split among tiles.
LAYOUTS = [
    ((3, 5, 7, 9), 1),
    ((2, 3, 31), 1),
    ((2, 3, 32), 1),
    ((70, 2, 600), 1),
    ((2, 600, 33), 1),
    ((3, 17000), 0),
    ((9001, 3), 1),
    ((131, 1031), 1),
    ((67, 150, 7), 1),
    ((5, 9, 11, 37), -1),
    ((1, 4), 1),
]


def inputs_for(shape, axis=1, dtype=np.float32):
    gamma, beta, mean, variance = noise((4, shape[axis]), dtype)
    return [noise(shape, dtype) * 2 + 1, gamma, beta], [mean, variance**2 + 0.1]


def textbook(inputs, states, head, axis, uses_batch):
    x, g = (np.moveaxis(each, axis, -1).astype(float) for each in (inputs[0], head))
    gamma, beta, mean, variance = (each.astype(float) for each in (*inputs[1:], *states))
    others = tuple(range(x.ndim - 1))
    if uses_batch:
        states = [0.9 * mean + 0.1 * x.mean(others), 0.9 * variance + 0.1 * x.var(others)]
        mean, variance = x.mean(others), x.var(others)
    deviation = np.sqrt(variance + 1e-3)
    z = (x - mean) / deviation
    d_z = g - g.mean(others) - z * (g * z).mean(others) if uses_batch else g
    out, d_x = (np.moveaxis(each, -1, axis) for each in (z * gamma + beta, d_z * gamma / deviation))
    return [out, d_x, (g * z).sum(others), g.sum(others), *states]


@pytest.mark.parametrize("shape, axis", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("train_mode", [True, False])
def test_values_gradients_and_moving_averages(shape, axis, dtype, tolerance, train_mode):
    (inputs, states), head = inputs_for(shape, axis, dtype), noise(shape, dtype, seed=1)
    found = train(nd.BatchNorm, inputs, head, states, train_mode, axis=axis, fix_gamma=False)
    assert_all_close(found, textbook(inputs, states, head, axis, train_mode), tolerance)


@pytest.mark.parametrize("shape", [(8, 3, 500), (4000, 3)])
@pytest.mark.parametrize("dtype, mean", [(np.float32, 1e6), (np.float64, 1e9)])
def test_a_large_mean_costs_no_accuracy(shape, dtype, mean):
    (inputs, states), head = inputs_for(shape, 1, dtype), noise(shape, dtype, seed=1)
    inputs[0] += mean
    found = train(nd.contrib.SyncBatchNorm, inputs, head, states, key="k", fix_gamma=False)
    assert_all_close(found, textbook(inputs, states, head, 1, True), 1e-5)


def test_a_fixed_gamma_acts_as_one_and_is_left_alone():
    data, gamma = nd.array([[1], [5]]), nd.array([7])
    gamma.attach_grad()
    with autograd.record():
        out = nd.BatchNorm(data, gamma, nd.zeros(1), nd.zeros(1), nd.ones(1), eps=0)
    out.backward(data)
    assert out.asnumpy().tolist() == [[-1], [1]]
    assert (gamma.asscalar(), gamma.grad.asscalar()) == (7, 0)


def test_the_two_operators_show_the_variance_differently():
    inputs = np.ones((2, 1)), np.ones(1), np.zeros(1), np.array([5.0]), np.array([3.0])
    assert nd.BatchNorm(*inputs, eps=1, output_mean_var=True)[1:] == [5, 0.5]
    assert nd.contrib.SyncBatchNorm(*inputs, eps=1, output_mean_var=True, key="k")[1:] == [5, 3]


def test_an_empty_batch_leaves_the_moving_averages():
    inputs, states = inputs_for((0, 3, 4))
    *_, d_gamma, d_beta, mean, variance = train(nd.BatchNorm, inputs, None, states, fix_gamma=False)
    assert_all_close([d_gamma, d_beta, mean, variance], [np.zeros(3), np.zeros(3), *states], 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_float16_data_takes_float16_or_float32_vectors(dtype):
    inputs, states = inputs_for((6, 3), 1, dtype)
    inputs[0], head = inputs[0].astype(np.float16), noise((6, 3), np.float16, seed=1)
    found = train(nd.BatchNorm, inputs, head, states, fix_gamma=False)
    assert [each.dtype for each in found] == [np.float16] * 2 + [dtype] * 4
    assert_all_close(found, textbook(inputs, states, head, 1, True), 1e-3)
    with pytest.raises(DTypeError):
        nd.BatchNorm(inputs[0].astype(np.float64), *inputs[1:], *states)


@pytest.mark.parametrize("shape", [(70, 3, 600), (9001, 19)])
def test_threads_do_not_change_the_bits(shape):
    inputs, states = inputs_for(shape, 1, np.float64)
    assert_same_bits_on_any_threads(lambda: train(nd.BatchNorm, inputs, None, states))
