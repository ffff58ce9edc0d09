"""Auxiliary states, training mode and random numbers."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ophost_jax import ops

import ophost
from ophost import nd

ONES = np.ones(64, np.float32)


@pytest.fixture(params=["Dropout", "noisy", "composite"])
def noise(request):
    ophost.composite("composite")(lambda data: nd.Dropout(nd.Dropout(data)))
    return lambda x, key: ops.Custom(x, op_type=request.param, is_train=True, rng_key=key)


def test_a_state_is_returned_and_the_given_one_is_intact(run):
    count = jnp.array([2.0])
    for is_train, expected in ((True, 3), (False, 2), (None, 2)):
        y, (new,) = run(lambda x, c, t=is_train: ops.counting(x, c, is_train=t))(ONES, count)
        assert (y[0], new[0], count[0]) == (expected, expected, 2)


def test_states_thread_through_scan_and_advance_once_under_grad(run):
    def loss(x):
        def step(carry, _):
            y, (count,) = ops.counting(*carry, is_train=True)
            return (y, count), None

        (y, count), _ = jax.lax.scan(step, (x, jnp.zeros(1)), length=4)
        return y.sum(), count

    grad, count = run(jax.grad(loss, has_aux=True))(ONES)
    assert (grad[0], count[0]) == (24, 4)


def test_is_train_is_static():
    with pytest.raises(ophost.ParameterError, match="static_argnames"):
        jax.jit(lambda x, flag: ops.relu(x, is_train=flag))(ONES, True)


def test_dropout_needs_no_key_outside_training(run):
    assert_array_equal(run(ops.Dropout)(ONES), ONES)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, int, lambda n: -n])
def test_the_key_alone_decides_the_draw(noise, make):
    first, again, other = jax.jit(lambda a, b: [noise(ONES, k) for k in (a, a, b)])(
        make(1), make(2)
    )
    assert_array_equal(first, again)
    assert_array_equal(first, noise(ONES, make(1)))
    assert (first != other).any()


def test_backward_sees_the_draw_of_its_forward(noise, run):
    def both(key):
        y, backward = jax.vjp(lambda x: noise(x, key), ONES)
        return y, backward(ONES)[0]

    y, grad = run(jax.vmap(both))(jax.random.split(jax.random.key(0), 3))
    assert_array_equal(y, grad)
    assert (y[0] != y[1]).any()
    assert_array_equal(*run(both)(5))


def test_a_sampler_draws_anew_for_each_key_of_a_loop():
    keys = jax.random.split(jax.random.key(0), 20)
    draws = jax.lax.map(lambda key: ops.random.uniform(shape=1, rng_key=key), keys)
    assert len(np.unique(draws)) == 20


def test_a_draw_without_a_key_is_refused(noise, run, raises):
    with raises(ophost.ParameterError, "rng_key"):
        run(lambda x: noise(x, None))(ONES).block_until_ready()
    with pytest.raises(ophost.ParameterError, match="rng_key"):
        run(lambda: ops.random.normal(shape=3))()


def test_another_threads_draws_are_not_the_operators(run):
    @ophost.register("interrupted")
    class Interrupted(ophost.ArrayOp):
        def forward(self, data):
            other = threading.Thread(target=np.random.rand)
            other.start()
            other.join()
            return data

    assert_array_equal(run(ops.interrupted)(ONES), ONES)


def test_training_without_a_key_does_not_reseed_a_thread_that_draws(run):
    drawn = []

    @ophost.composite
    def overlapped(data):
        other = threading.Thread(target=lambda: drawn and drawn.append(np.random.rand()))
        other.start()
        other.join()
        return data * 2

    step = run(jax.grad(lambda x: (ops.overlapped(x) ** 2).sum()))
    step(ONES).block_until_ready()
    np.random.seed(1)
    drawn.append(np.random.rand())
    step(ONES).block_until_ready()
    assert drawn == np.random.RandomState(1).rand(3).tolist()


def test_the_callers_streams_are_left_alone(noise, run):
    draws = []
    for calls in (0, 1):
        np.random.seed(1)
        ophost.random.seed(1)
        if calls:
            run(noise)(ONES, 3).block_until_ready()
        draws.append((np.random.rand(), nd.random.uniform(shape=1).asscalar()))
    assert draws[0] == draws[1]


def test_a_forward_that_cannot_be_repeated_gets_no_gradient(run, raises):
    own = np.random.default_rng(0)
    ophost.composite("wild")(lambda data: data * own.random())
    with raises(ophost.GradientError, "other results"):
        run(jax.grad(lambda x: ops.wild(x).sum()))(ONES).block_until_ready()


@pytest.mark.parametrize("key", [1.5, "a", True, ONES, jax.random.split(jax.random.key(0))])
def test_a_bad_key_is_refused(key):
    with pytest.raises(ophost.ParameterError, match="rng_key should be one key"):
        ops.Dropout(ONES, rng_key=key)
