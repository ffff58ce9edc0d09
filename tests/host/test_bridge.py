"""The interface on which the bridges to other libraries are built."""

import inspect
import pickle
import random
import sys
from types import ModuleType

import numpy as np
import pytest

import ophost
from ophost import bridge, sym

pytestmark = pytest.mark.usefixtures("host")


def prepare(op_name, *args, **keywords):
    recipe, inputs = bridge.arrange(op_name, args, keywords, (np.ndarray,))
    return recipe.prepare(tuple((x.shape, x.dtype) for x in inputs)), inputs


def gradients(prepared, inputs, out_grads):
    wanted = prepared.differentiable
    outputs, state = prepared.forward(inputs, True, wanted)
    return prepared.backward(state, out_grads, prepared.needed(inputs, outputs), wanted, True)


def register_noisy(draw):
    class Noisy(ophost.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            aux[0][:] = aux[0].asnumpy() + 1
            self.factor = draw() * aux[0].asnumpy()
            self.assign(out_data[0], req[0], in_data[0].asnumpy() * self.factor)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_grad[0].asnumpy() * self.factor)

    @ophost.register("noisy")
    class NoisyProp(ophost.CustomOpProp):
        def list_auxiliary_states(self):
            return ["count"]

        def create_operator(self, ctx, shapes, dtypes):
            return Noisy()


def test_a_mirror_has_the_operators_with_their_signatures(monkeypatch):
    monkeypatch.setattr(sys, "modules", {**sys.modules, "mirrored": ModuleType("mirrored")})
    bridge.mirror("mirrored", lambda *call: call, ["training"])
    ops = sys.modules["mirrored"]
    assert ops.contrib.quadratic(1, a=2) == ("_contrib_quadratic", (1,), {"a": 2})
    assert ops.Custom(1, op_type="x") == ("Custom", (1,), {"op_type": "x"})
    assert {"data", "a", "training"} <= inspect.signature(ops.contrib.quadratic).parameters.keys()


def test_every_spelling_of_a_call_gives_one_recipe_which_survives_as_text():
    x, w = np.ones((2, 3)), np.ones((4, 3))
    params = {"num_hidden": 4, "no_bias": True}
    first, _ = bridge.arrange("FullyConnected", (x, w), params, (np.ndarray,))
    second, inputs = bridge.arrange(
        "FullyConnected", (), {"weight": w, "data": x, **params}, (np.ndarray,)
    )
    assert inputs[0] is x and inputs[1] is w
    assert first == second == bridge.Recipe.from_text(first.text)
    assert pickle.loads(pickle.dumps(first)) == first
    with pytest.raises(ophost.FileFormatError):
        bridge.Recipe.from_text("[1]")


def test_results_share_memory_with_nothing():
    x, grad = np.ones((200, 200)), np.ones((200, 200))
    flatten, inputs = prepare("Flatten", x)
    assert not np.shares_memory(flatten.forward(inputs, False)[0][0], x)
    first, second = gradients(*prepare("elemwise_add", x, x), [grad])
    first += 1
    assert (second == 1).all() and (grad == 1).all()


def test_inputs_may_be_strided_or_have_no_axis():
    (grad,) = gradients(*prepare("square", np.array(3.0)), [np.ones(1)])
    assert grad.shape == () and grad == 6
    (grad,) = gradients(*prepare("square", np.arange(4.0)[::-2]), [np.broadcast_to(1.0, 2)])
    assert grad.tolist() == [6, 2]


def test_arrays_other_than_those_prepared_for_are_refused():
    square, inputs = prepare("square", np.ones(3))
    with pytest.raises(ophost.ShapeError, match="data should be float64 of shape"):
        square.forward([np.ones(2)], False)
    with pytest.raises(ophost.ShapeError, match="square"):
        gradients(square, inputs, [np.ones(2)])


@pytest.mark.parametrize(
    "draw", [np.random.rand, random.random, lambda: ophost.random.uniform(shape=1).asscalar()]
)
def test_replay_repeats_the_draws_and_leaves_the_states(draw):
    register_noisy(draw)
    noisy, (x, count) = prepare("Custom", np.ones(2), np.zeros(4)[::2], op_type="noisy")
    before = count.copy()
    with bridge.Seeded(7) as scope:
        (y,), _ = noisy.forward([x, count], True)
    grads = noisy.replay([x, before], [np.ones(2)], [True, False], True, 7, bridge.checksum([y]))
    assert scope.drew and grads[0].tolist() == y.tolist() and grads[1] is None
    assert count.tolist() == [1, 1] and before.tolist() == [0, 0]


def test_replay_refuses_an_operator_that_does_not_repeat():
    register_noisy(np.random.default_rng(0).random)
    noisy, (x, count) = prepare("Custom", np.ones(2), np.zeros(2), op_type="noisy")
    outputs, _ = noisy.forward([x, count.copy()], True)
    with pytest.raises(ophost.GradientError, match="other results"):
        noisy.replay([x, count], [np.ones(2)], [True, False], True, 7, bridge.checksum(outputs))


def test_a_symbol_runs_as_one_operator():
    net = sym.exp(sym.FullyConnected(sym.var("data"), num_hidden=1, no_bias=True, name="fc"))
    recipe = bridge.Recipe.from_text(bridge.SymbolRecipe(net).text)
    layout = recipe.complete({"data": ((1, 2), "float64")})
    assert recipe.weights == ["fc_weight"] and layout["fc_weight"] == ((1, 2), np.float64)
    prepared = recipe.prepare(tuple(layout[name] for name in recipe.arguments))
    assert prepared.out_shapes == [(1, 1)]
    inputs = [np.array([[1.0, 2.0]]), np.zeros((1, 2))]
    (y,), state = prepared.forward(inputs, False, [False, True])
    y += 5  # the caller's own, though backward reads the same values
    grads = prepared.backward(state, [np.ones((1, 1))], [], [False, True], False)
    assert grads[0] is None and grads[1].tolist() == [[1, 2]]
