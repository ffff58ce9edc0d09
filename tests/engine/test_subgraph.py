"""A graph as one operator."""

import numpy as np
import pytest

import ophost
from ophost import autograd, nd, sym
from ophost.testing import check_op
from support import classic, listed, square_forward, variable

WEIGHTS = {"fc_weight": [[1, 2], [-3, 1]], "fc_bias": [1, 0]}


def layer():
    return sym.relu(sym.FullyConnected(sym.var("data"), num_hidden=2, name="fc"))


def test_a_graph_runs_eagerly_and_under_autograd():
    block = ophost.subgraph("block", layer())
    x, weight, bias = variable([[1, 1]]), *map(variable, WEIGHTS.values())
    assert listed(nd.block(data=x, fc_bias=bias, fc_weight=weight)) == [[4, 0]]
    with autograd.record():
        y = block(block(x, weight, bias), weight, bias)
    y.backward()
    assert listed(y) == [[5, 0]]
    assert [listed(each.grad) for each in (x, weight, bias)] == [[[1, 2]], [[5, 1], [0, 0]], [2, 0]]


def test_inside_another_graph_its_weights_are_inferred_and_trained():
    block = ophost.subgraph("block", layer())
    graph = block(sym.var("x") * 2, name="inner") + 1
    assert graph.infer_shape(x=(5, 3))[:2] == ([(5, 3), (2, 3), (2,)], [(5, 2)])
    executor = sym.load_json(graph.tojson()).simple_bind(ophost.cpu(), x=(1, 2))
    executor.copy_params_from({f"inner_{name}": nd.array(w) for name, w in WEIGHTS.items()})
    assert listed(executor.forward(True, x=nd.ones((1, 2)))[0]) == [[8, 1]]
    executor.backward()
    assert listed(executor.grad_dict["x"]) == [[2, 4]]
    assert listed(executor.grad_dict["inner_fc_weight"]) == [[2, 2], [0, 0]]


def test_an_executor_brings_its_weights_which_stay_shared():
    executor = layer().simple_bind(ophost.cpu(), data=(7, 2))
    executor.copy_params_from({name: nd.array(w) for name, w in WEIGHTS.items()})
    block = ophost.subgraph("block", executor)
    assert block(np.ones((1, 2), np.float32)).tolist() == [[4, 0]]
    executor.arg_dict["fc_bias"][:] = 10
    assert listed(block(sym.var("x")).eval(x=nd.ones((1, 2)))[0]) == [[13, 8]]


def test_the_gradient_of_a_bound_array_is_not_lost_silently():
    block = ophost.subgraph("block", sym.var("x") * sym.var("w"), {"arg:w": variable([2])})
    with autograd.record(), pytest.raises(ophost.GradientError, match="bound array w"):
        block(nd.ones(1))


def test_only_the_wanted_gradients_are_computed():
    classic("no_gradient", square_forward)
    block = ophost.subgraph("block", sym.no_gradient(sym.var("a")) * sym.var("b"))
    b = variable([1])
    with autograd.record():
        y = block(nd.array([3]), b)
    y.backward()
    assert listed(b.grad) == [9]


def test_states_are_updated_in_training():
    def forward(self, is_train, req, in_data, out_data, aux):
        aux[0] += is_train

    classic("counter", forward, list_auxiliary_states=lambda self: ["count"])
    graph = sym.counter(sym.counter(sym.var("x"), name="bound"), name="given")
    bound, given = nd.zeros(1), nd.zeros(1)
    block = ophost.subgraph("block", graph, {"aux:bound_count": bound})
    block(nd.ones(1), given)
    with autograd.train_mode():
        block(nd.ones(1), given)
    assert (listed(bound), listed(given)) == ([1], [1])


def test_several_outputs_and_nested_graphs_pass_the_checker():
    a, b = sym.var("a"), sym.var("b")
    first, second, third = ophost.subgraph("inner", sym.Group([a * b, a, a + b]))(a, b)
    ophost.subgraph("outer", sym.Group([first * third, second]))
    check_op("outer", ophost.Sample("pair", [np.array([1.0, 2.0]), np.array([0.5, -3.0])]))


def test_bad_definitions_and_calls_are_refused():
    with pytest.raises(ophost.InputError, match="a name"):
        ophost.subgraph(layer(), "block")
    with pytest.raises(ophost.OphostError, match="fc_wieght"):
        ophost.subgraph("block", layer(), {"fc_wieght": nd.ones(1)})
    block = ophost.subgraph("block", layer(), {name: nd.array(w) for name, w in WEIGHTS.items()})
    with pytest.raises(ophost.ShapeError, match="weight"):
        block(nd.ones((1, 3)))
