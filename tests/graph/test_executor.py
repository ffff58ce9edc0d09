"""Binding, running, new shapes, and the guards against wrong answers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ophost
from ophost import cpu, nd, sym
from support import listed

A, B = sym.var("a"), sym.var("b")
WEIGHTS = {"fc_weight": np.array([[1, 2], [0, 0]], "f"), "fc_bias": np.zeros(2, "f")}


def dense():
    return sym.FullyConnected(A, num_hidden=2, name="fc")


def loaded(net=None, **options):
    executor = (dense() if net is None else net).simple_bind(cpu(), a=(1, 2), **options)
    executor.copy_params_from(WEIGHTS)
    return executor


def product(grad_req="write"):
    arrays, grads = [nd.array([2]), nd.array([3])], [nd.array([100]), nd.array([100])]
    return (A * B).bind(cpu(), arrays, grads, grad_req), grads


@pytest.mark.parametrize(
    "grad_req, expected",
    [
        ("write", [30, 20]),
        ("add", [160, 140]),
        ("null", [100, 100]),
        (["add", "write"], [160, 20]),
        ({"b": "add"}, [100, 140]),
    ],
)
@pytest.mark.parametrize("is_train", [True, False])
def test_grad_req(grad_req, expected, is_train):
    executor, grads = product(grad_req)
    for _ in range(2):
        executor.forward(is_train)
        executor.backward(nd.array([10]))
    assert [grad.asscalar() for grad in grads] == expected


def test_an_argument_without_a_gradient_gets_zeros():
    grads = {"a": nd.ones(1), "b": nd.ones(1)}
    executor = sym.Group([A, A, sym.BlockGrad(B)]).bind(cpu(), [nd.ones(1), nd.ones(1)], grads)
    executor.forward(True)
    executor.backward()
    assert [grad.asscalar() for grad in grads.values()] == [2, 0]


@pytest.mark.parametrize("net", [A, A + 0, A.reshape((1,)), sym.Group([A, A])], ids=str)
@pytest.mark.parametrize("is_train", [True, False])
def test_results_last_while_the_handles_show_the_latest(net, is_train):
    executor = net.simple_bind(cpu(), a=(1,))
    handle = executor.outputs[0]
    results = [executor.forward(is_train, a=nd.array([value]))[0] for value in (1, 2)]
    assert [y.asscalar() for y in (*results, handle)] == [1, 2, 2]
    results[1][:] = 9
    assert listed(executor.arg_dict["a"]) == [2]


def test_changing_a_result_leaves_the_gradient_right():
    executor = sym.exp(A).simple_bind(cpu(), a=(1,))
    executor.forward(True)[0][:] = 9
    executor.backward()
    assert listed(executor.grad_dict["a"]) == [1]


@pytest.mark.parametrize("is_train", [True, False])
def test_an_argument_changed_before_backward_is_an_error(is_train):
    executor, _ = product()
    executor.forward(is_train)
    executor.arg_dict["b"][:] = 7
    with pytest.raises(ophost.GradientError, match="needs b"):
        executor.backward()


def test_so_is_one_that_backward_reads_through_a_view(host):
    @ophost.register("viewed")
    class Viewed(ophost.ArrayOp):
        returns_view = True

        def forward(self, data):
            return data

        def backward(self, grad):
            return grad

    executor = sym.square(sym.viewed(A)).simple_bind(cpu(), a=(1,))
    executor.forward(True)
    executor.arg_dict["a"][:] = 7
    with pytest.raises(ophost.GradientError, match="needs a"):
        executor.backward()


def test_backward_after_inference_belongs_to_the_outputs_shown():
    executor = (A * sym.random.uniform(shape=(3,))).simple_bind(cpu(), a=(3,))
    executor.forward(a=nd.ones(3))
    executor.backward()
    assert listed(executor.grad_dict["a"]) == listed(executor.outputs[0])


@pytest.mark.parametrize("is_train", [True, False])
def test_bound_arrays_may_be_swapped(is_train):
    x, y = nd.array([1]), nd.array([5])
    assert listed((A - B).bind(cpu(), [x, y]).forward(is_train, a=y, b=x)[0]) == [4]


def test_weights_are_read_afresh():
    executor = loaded()
    assert listed(executor.forward(a=np.ones((1, 2)))[0]) == [[3, 0]]
    executor.arg_dict["fc_weight"][:] *= 2
    executor.arg_dict["fc_bias"] = nd.ones(2)
    assert listed(executor.forward()[0]) == [[7, 1]]


@pytest.mark.parametrize("shapes", [{}, {"fc_bias": (2,)}])
def test_a_missing_weight_is_never_zeros(shapes):
    executor = dense().simple_bind(cpu(), a=(1, 2), **shapes)
    executor.copy_params_from({"fc_weight": WEIGHTS["fc_weight"]})
    for each in (executor, executor.reshape(a=(3, 2))):
        with pytest.raises(ophost.InputError, match="fc_bias were neither"):
            each.forward()
    executor.arg_dict["fc_bias"] = nd.zeros(2)
    assert listed(executor.forward()[0]) == [[0, 0]]


def test_a_missing_state_is_an_error():
    executor = sym.BatchNorm(A, name="n").simple_bind(cpu(), a=(2, 1))
    executor.copy_params_from({"n_gamma": nd.ones(1), "n_beta": nd.ones(1)})
    with pytest.raises(ophost.InputError, match="n_moving_mean, n_moving_var"):
        executor.forward()


def test_nothing_is_copied_if_a_weight_does_not_fit():
    executor = loaded()
    with pytest.raises(ophost.ShapeError, match=r"fc_bias should be \(2,\), but is \(1,\)"):
        executor.copy_params_from({"fc_weight": nd.ones((2, 2)), "fc_bias": nd.ones(1)})
    assert listed(executor.arg_dict["fc_weight"]) == [[1, 2], [0, 0]]


def test_only_a_label_that_forward_ignores_may_be_left_out():
    label, given = sym.var("label", shape=(0, 1)), WEIGHTS | {"a": np.zeros((1, 2), "f")}
    for net in (sym.SoftmaxOutput(dense()), sym.SoftmaxOutput(dense(), label.reshape((-1,)))):
        assert listed(net.eval(**given)[0]) == [[0.5, 0.5]]
        with pytest.raises(ophost.InputError, match=r"no array was given for \w*label"):
            net.bind(cpu(), given, {"a": nd.zeros((1, 2))})
    for net in (dense() + sym.var("label"), sym.softmax_cross_entropy(dense())):
        with pytest.raises(ophost.InputError, match=r"no array was given for \w*label"):
            net.eval(**given)


def test_what_serves_a_network_serves_a_part_of_it():
    assert dense().simple_bind(cpu(), a=(1, 2), sm_label=(1,)).outputs[0].shape == (1, 2)
    assert listed((A + 1).eval(a=nd.ones(1), **WEIGHTS)[0]) == [2]


def test_a_new_shape_is_planned_and_trains():
    executor = loaded(sym.LinearRegressionOutput(dense(), B))
    executor.forward(True, a=np.ones((3, 2)), b=np.ones((3, 2)))
    executor.backward()
    assert listed(executor.grad_dict["a"]) == [[1, 2]] * 3
    with pytest.raises(ophost.ShapeError, match=r"b should now be \(4, 2\)"):
        executor.forward(True, a=np.ones((4, 2)))
    with pytest.raises(ophost.ShapeError, match="weight should be"):
        executor.forward(a=np.ones((3, 5)))
    assert listed(executor.forward()[0]) == [[3, 0]] * 3


def test_labels_dropped_for_inference_are_not_trained_on():
    executor = loaded(sym.LinearRegressionOutput(dense(), B))
    executor.forward(True, b=np.ones((1, 2)))
    for batch in (4, 3):
        executor.forward(a=np.ones((batch, 2)))
    for action in (executor.backward, lambda: executor.forward(True)):
        with pytest.raises(ophost.InputError, match="since b was given"):
            action()
    assert executor.forward(True, b=np.zeros((3, 2)))[0].shape == (3, 2)


def test_plans_are_shared_and_bounded(host):
    asked = []

    @ophost.register("counted")
    class Counted(ophost.ArrayOp):
        def infer_shape(self, in_shape):
            asked.append(in_shape[0])
            return in_shape, in_shape, []

        def forward(self, data):
            return data

    net = sym.counted(A)
    executor = net.simple_bind(cpu(), a=(1,))
    executor.forward(a=nd.ones(2)), executor.forward(a=nd.ones(1))
    asked.clear()
    for size in (1, 2, 1):
        executor.forward(a=nd.ones(size))
        net.simple_bind(cpu(), a=(1,)).forward()
    assert asked == []
    for size in range(1, 400):
        executor.forward(a=nd.ones(size))
    assert len(net._graph._cache) <= 256 and len(executor._idle_states) <= 64


def test_reshape_shares_the_weights():
    executor = loaded()
    other = executor.reshape(a=(3, 2))
    assert other.arg_dict["fc_weight"] is executor.arg_dict["fc_weight"]
    assert other.grad_dict["fc_weight"] is executor.grad_dict["fc_weight"]
    assert (other.grad_dict["a"].shape, executor.arg_dict["a"].shape) == ((3, 2), (1, 2))
    assert listed(other.forward(a=np.ones((3, 2)))[0]) == [[3, 0]] * 3
    with pytest.raises(ophost.ShapeError, match="weight should be"):
        executor.reshape(a=(1, 5))
    with pytest.raises(ophost.InputError, match="fc_weight were neither"):
        executor.reshape(partial_shaping=True, a=(1, 5)).forward()


def test_buckets_share_weights_and_buffers():
    first, buffers = loaded(), {}
    options = {"shared_exec": first, "shared_arg_names": list(WEIGHTS), "shared_buffer": buffers}
    second, third = (dense().simple_bind(cpu(), a=(3, 2), **options) for _ in range(2))
    assert second.arg_dict["a"] is third.arg_dict["a"] is buffers["a"]
    second.forward(True, a=np.ones((3, 2)))
    second.backward()
    assert listed(first.grad_dict["fc_bias"]) == [3, 3]


def test_the_monitor_sees_each_value_as_it_was():
    executor, seen = sym.negative(sym.exp(A, name="e"), name="n").simple_bind(cpu(), a=(1,)), {}
    executor.set_monitor_callback(seen.__setitem__, monitor_all=True)
    executor.forward()
    values = {name: array.asscalar() for name, array in seen.items()}
    assert values == {"e_data": 0, "e_output": 1, "n_data": 1, "n_output": -1}


def test_threads_with_different_shapes_get_their_own_answers():
    executor = loaded(sym.LinearRegressionOutput(dense() * 2))

    def work(number):
        for step in range(600):
            batch = (1, 2, 9000)[(number + step) % 3]
            result = executor.forward(a=np.full((batch, 2), number, "f"))[0].asnumpy()
            assert np.array_equal(result, np.tile([6 * number, 0], (batch, 1)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert executor.outputs[0].asnumpy().shape == executor.outputs[0].shape


def ran():
    executor = product()[0]
    executor.forward(True)
    return executor


@pytest.mark.parametrize(
    "action, words",
    [
        (lambda: product()[0].backward(), "forward first"),
        (lambda: product("append"), "write, add or null"),
        (lambda: ran().backward(nd.ones(2)), r"should be \(1,\)"),
        (lambda: ran().backward([nd.ones(1)] * 2), "1 outputs, but 2"),
        (lambda: ran().backward({"_mul0": nd.ones(1)}), "no output '_mul0'"),
        (lambda: ran().forward(c=nd.ones(1)), "no argument 'c'"),
        (lambda: ran().forward(a="x"), "should be an array"),
        (lambda: ran().reshape(a=3), "tuple of integers"),
        (lambda: ran().copy_params_from({"c": nd.ones(1)}), "no argument 'c'"),
        (lambda: (A * B).bind(cpu(), [nd.ones(1)]), "a list for a, b"),
        (lambda: (A * B).bind(cpu(), {"a": nd.ones(1)}), "no array was given for b"),
        (lambda: A.bind(cpu(), [nd.ones(1)], [nd.ones(2)]), "gradient array of a"),
        (lambda: sym.var("data").simple_bind(cpu(), dta=(1,)), "Did you mean 'data'"),
        (lambda: A.simple_bind(ophost.gpu(), a=(1,)), "Use cpu"),
        (lambda: loaded().forward(a=np.full((1, 2), 2**24 + 1)), "float32"),
    ],
)
def test_bad_input(action, words):
    with pytest.raises(ophost.OphostError, match=words):
        action()
