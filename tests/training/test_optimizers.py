"""Optimizers, their saved states, and schedules."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ophost as mx
from ophost import lr_scheduler, nd, optimizer

SETTINGS = {"learning_rate": 0.1, "wd": 0.1, "rescale_grad": 0.5, "clip_gradient": 1}


def stepped(updater, weight, steps):
    for step in steps:
        updater(0, nd.array([3, step - 1, step / 4], dtype=weight.dtype), weight)
    return weight.asnumpy()


# The answers are those of MXNet 1.9.1.
@pytest.mark.parametrize(
    "name, own, expected",
    [
        ("sgd", {}, [0.67356, -1.96652, 0.4416]),
        ("sgd", {"momentum": 0.9}, [0.1729, -1.77797, 0.38633]),
        ("nag", {}, [0.67356, -1.96652, 0.4416]),
        ("adam", {}, [0.7, -1.81018, 0.21768]),
        ("rmsprop", {}, [0.27305, -1.80055, -0.3782]),
        ("rmsprop", {"centered": True, "clip_weights": 1.5}, [-1.15613, -0.76673, -1.5]),
        ("adagrad", {}, [0.74858, -1.91864, 0.30157]),
        ("adadelta", {}, [0.62053, -1.32838, 0.29314]),
    ],
)
def test_four_steps_with_a_save_in_between(name, own, expected):
    def updater():
        schedule = lr_scheduler.FactorScheduler(2, 0.5)
        return optimizer.get_updater(
            optimizer.create(name, lr_scheduler=schedule, **SETTINGS | own)
        )

    weight, first, second = nd.array([1, -2, 0.5]), updater(), updater()
    stepped(first, weight, [0, 1])
    second.set_states(first.get_states())
    assert_allclose(stepped(second, weight, [2, 3]), expected, atol=2e-5)


def test_a_registered_optimizer_may_keep_any_plain_state():
    @optimizer.register
    class Sign(optimizer.Optimizer):
        def create_state(self, index, weight):
            return {"steps": [0], "kept": (np.float64(2), np.array(3), weight.copy(), None)}

        def update(self, index, weight, grad, state):
            self._update_count(index)
            state["steps"][0] += 1
            weight -= self._get_lr(index) * grad.sign()

    first = optimizer.Updater(optimizer.create("sign", learning_rate=2, param_idx2name={0: "w"}))
    first.optimizer.set_lr_mult({"w": 0.5})
    assert stepped(first, nd.zeros(3), [0]).tolist() == [-1, 1, 0]
    second = optimizer.Updater(Sign())
    second.set_states(first.get_states(dump_optimizer=True))
    number, array, copy, nothing = second.states[0]["kept"]
    assert (second.states[0]["steps"], number, array.shape, nothing) == ([1], 2, (), None)
    assert copy.shape == (3,) and second.optimizer.learning_rate == 2


def test_multi_precision_keeps_steps_too_small_for_float16():
    weight = nd.ones(3, dtype="float16")
    updater = optimizer.Updater(optimizer.SGD(learning_rate=1e-4 / 3, multi_precision=True))
    assert stepped(updater, weight, [0] * 20)[0] == np.float16(0.998)


def test_states_that_are_not_this_optimizers_are_refused(tmp_path):
    updater = optimizer.Updater(optimizer.Adam())
    stepped(updater, nd.ones(3), [0])
    nd.save(tmp_path / "weights", {"w": nd.ones(3)})
    for states, message in [
        (pickle.dumps({}), "a pickle"),
        ((tmp_path / "weights").read_bytes(), "not an optimizer's"),
        (updater.get_states()[:-30], "cannot load"),
        (updater.get_states().replace(b'"array": 1', b'"array": 9'), "not an optimizer's"),
        (optimizer.Updater(optimizer.SGD()).get_states(), "states of SGD"),
    ]:
        with pytest.raises(mx.FileFormatError, match=message):
            updater.set_states(states)
    assert updater.optimizer.num_update == 1
    with pytest.raises(mx.ParameterError, match="Did you mean 'adam'"):
        optimizer.create("adamw")


@pytest.mark.parametrize(
    "schedule, rates",
    [
        (
            lr_scheduler.FactorScheduler(2, 0.5, 0.2, 1, warmup_steps=2, warmup_begin_lr=0.1),
            [0.1, 0.55, 1, 0.5, 0.5, 0.25, 0.25, 0.2],
        ),
        (lr_scheduler.MultiFactorScheduler([2, 5], 0.5, 1), [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        (lr_scheduler.PolyScheduler(6, 1, warmup_steps=2), [0, 0.5, 1, 9 / 16, 0.25, 1 / 16, 0, 0]),
        (lr_scheduler.CosineScheduler(3, 1), [1, 0.75, 0.25, 0, 0, 0, 0, 0]),
    ],
)
def test_a_schedule_depends_only_on_the_count(schedule, rates):
    found = [schedule(count) for count in range(8)]
    assert_allclose(found, rates, atol=1e-12)
    assert_array_equal([schedule(count) for count in reversed(range(8))], found[::-1])
