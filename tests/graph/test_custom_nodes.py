"""Users' operators and passes inside graphs."""

import numpy as np
import pytest

import ophost
from ophost import autograd, cpu, nd, sym
from support import classic, listed, square_backward, square_forward

A, B = sym.var("a"), sym.var("b")


def trained(net, **values):
    """The output and the gradient of `a`."""
    executor = net.simple_bind(cpu(), **{name: np.shape(x) for name, x in values.items()})
    executor.forward(True, **{name: nd.array(x) for name, x in values.items()})
    executor.backward()
    return listed(executor.outputs[0]), listed(executor.grad_dict["a"])


def test_each_node_has_its_own_state(host):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.x = in_data[0]
        self.assign(out_data[0], req[0], self.x * self.x)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        in_grad[0][:] = 2 * self.x * out_grad[0]

    classic("sq", forward, backward, declare_backward_dependency=lambda self, g, x, y: g)
    shifted = sym.sq(A) + 1
    assert trained(sym.sq(shifted) + shifted * 2, a=[2]) == ([35], [48])


@pytest.mark.parametrize("name", ["x", "y"])
def test_what_is_kept_on_self_is_guarded(host, name):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.x, self.y = in_data[0], out_data[0]

    classic("keep", forward, lambda *arrays: None, declare_backward_dependency=lambda s, g, x, y: g)
    executor = sym.keep(A).simple_bind(cpu(), a=(1,))
    {"y": executor.forward(True)[0], "x": executor.arg_dict["a"]}[name][:] = 7
    with pytest.raises(ophost.GradientError, match=f"self.{name}"):
        executor.backward()


def test_training_and_inference_share_an_operator_for_each_shape(host):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.steps = getattr(self, "steps", 0) + is_train
        out_data[0][:] = self.steps

    classic("count", forward)
    executor = sym.count(A).simple_bind(cpu(), a=(1,))
    calls = [(True, 1), (True, 1), (False, 2), (False, 1)]
    assert [executor.forward(mode, a=nd.ones(n))[0][0].asscalar() for mode, n in calls] == [
        1,
        2,
        0,
        2,
    ]


def test_an_inner_tape(host):
    def forward(self, is_train, req, in_data, out_data, aux):
        assert not autograd.is_recording()
        self.x = in_data[0]
        self.x.attach_grad()
        with ophost.contrib.autograd.train_section():
            self.y = self.x * self.x
        self.assign(out_data[0], req[0], self.y)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.y.backward(out_grad[0])
        self.assign(in_grad[0], req[0], self.x.grad)

    classic("sq", forward, backward)
    with autograd.record():
        assert trained(sym.sq(sym.sq(A)), a=[2]) == ([16], [32])


def test_weights_labels_and_states_are_deduced(host):
    def forward(self, is_train, req, in_data, out_data, aux):
        aux[0][:] += 1
        self.assign(out_data[0], req[0], nd.dot(in_data[0], in_data[1]))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        aux[0][:] += 10
        self.assign(in_grad[1], req[1], nd.dot(out_data[0] - in_data[2], in_data[0]))
        self.assign(in_grad[0], req[0], 0)

    def infer_shape(self, shapes):
        shapes[1:] = shapes[0][1:], shapes[0][:1]
        return shapes, [shapes[2]], [[1]]

    classic(
        "fit",
        forward,
        backward,
        need_top_grad=False,
        list_arguments=lambda self: ["data", "weight", "label"],
        list_auxiliary_states=lambda self: ["calls"],
        infer_shape=infer_shape,
    )
    net = sym.Custom(data=A, op_type="fit", name="f")
    assert net.list_inputs() == ["a", "f_weight", "f_label", "f_calls"]
    executor = net.simple_bind(cpu(), a=(2, 3))
    executor.forward(True, a=np.ones((2, 3)), f_label=np.ones(2))
    executor.backward()
    assert listed(executor.grad_dict["f_weight"]) == [-2] * 3
    assert listed(executor.aux_dict["f_calls"]) == [11]
    assert net.eval(a=nd.ones((5, 3)), f_weight=nd.ones(3), f_calls=nd.ones(1))[0].shape == (5,)


@pytest.fixture
def positive(host):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.rows = in_data[0].asnumpy()[:, 0] > 0
        self.assign(out_data[0], req[0], in_data[0].asnumpy()[self.rows])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        grad = np.zeros(in_grad[0].shape)
        grad[self.rows] = out_grad[0].asnumpy()
        self.assign(in_grad[0], req[0], grad)

    classic("positive", forward, backward, infer_shape=lambda self, s: (s, [(-1, s[0][1])]))
    return sym.positive(A)


def test_a_shape_that_depends_on_the_values(positive):
    net = sym.FullyConnected(sym.square(positive).flatten(), num_hidden=1, no_bias=True, name="f")
    assert net.infer_shape_partial(a=(3, 1))[:2] == ([(3, 1), (1, 1)], [(0, 1)])
    with pytest.raises(ophost.ShapeError, match="depends on the values"):
        net.infer_shape(a=(3, 1))
    executor = net.simple_bind(cpu(), a=(3, 1))
    executor.arg_dict["f_weight"][:] = 1
    for values in ([1, -2, 3], [-1, 2, -3], [-1, -1, -1], [4, 5]):
        kept = [[x * x] for x in values if x > 0]
        assert listed(executor.forward(True, a=np.reshape(values, (-1, 1)))[0]) == kept
        executor.backward()
        assert listed(executor.grad_dict["a"]) == [[2 * max(x, 0)] for x in values]


def test_such_a_shape_as_a_custom_operators_second_input(positive):
    classic(
        "rows",
        lambda self, is_train, req, x, y, aux: self.assign(y[0], req[0], 1),
        list_arguments=lambda self: ["data", "rois"],
        infer_shape=lambda self, shapes: (shapes, [[shapes[1][0]]]),
    )
    executor = sym.rows(A, positive).simple_bind(cpu(), "null", a=(3, 1))
    assert listed(executor.forward(a=np.array([[1], [0], [1]]))[0]) == [1, 1]


def test_a_composite(host):
    @ophost.composite
    def scaled(data, factor, *, shift: float = 0):
        return (data * data).sum(axis=1) * factor + shift

    assert trained(scaled(A + 1, B, shift=1), a=[[1, 2]], b=[2]) == ([27], [[8, 12]])


def test_a_composite_with_inputs_of_two_dtypes_takes_new_shapes(host):
    picked = ophost.composite("picked")(lambda data, rows: nd.take(data, rows))
    executor = picked(A, B).bind(cpu(), [nd.array([5, 6]), nd.array([0], dtype="int32")])
    assert listed(executor.forward(b=np.array([1, 1]))[0]) == [6, 6]


def test_backward_runs_only_where_a_gradient_is_wanted(host):
    classic("sq", square_forward)
    executor = (sym.sq(A) * B).simple_bind(cpu(), {"b": "write"}, a=(1,))
    executor.forward(True, a=nd.array([3]))
    executor.backward()
    assert listed(executor.grad_dict["b"]) == [9]
    with pytest.raises(ophost.GradientError, match=r"sq 'sq1'.*no backward"):
        trained(sym.sq(A), a=[1])


def test_an_undeclared_array_is_named(host):
    classic("sq", square_forward, square_backward, declare_backward_dependency=lambda s, g, x, y: g)
    with pytest.raises(ophost.ContractError, match=r"in_data\[0\]"):
        trained(sym.sq(A + 1), a=[1])


@pytest.mark.parametrize("source", [A, A + 0], ids=["variable", "result"])
def test_inputs_are_read_only(host, source):
    classic("bad", lambda self, is_train, req, x, y, aux: x[0].__setitem__(..., 0))
    with pytest.raises(ophost.ReadOnlyError):
        sym.bad(source).eval(a=nd.ones(1))


def test_an_exception_reaches_the_caller_and_the_next_call_works(host):
    classic("inv", lambda self, t, req, x, y, aux: self.assign(y[0], req[0], 1 / int(x[0])))
    executor = sym.inv(A, name="culprit").simple_bind(cpu(), a=(1,))
    with pytest.raises(ZeroDivisionError) as caught:
        executor.forward()
    assert "'culprit', created at" in "".join(caught.value.__notes__)
    assert listed(executor.forward(a=nd.array([2]))[0]) == [0.5]


def test_a_plugins_pass_runs_once_for_each_mode():
    modes = []

    def swap(symbol, is_train):
        modes.append(is_train)
        return symbol.rewrite(lambda node: node.inputs[0] * 3 if node.op == "exp" else None)

    class Plugin:
        @ophost.hookimpl
        def ophost_passes(self):
            return [ophost.Pass("swap", swap)]

    with ophost.Host(plugins=["ophost", Plugin()]):
        net = sym.exp(A, name="e")
    assert trained(net, a=[2]) == trained(net, a=[2]) == ([6], [3])
    assert [listed(net.eval(a=nd.ones(n))[0]) for n in (1, 2)] == [[3], [3, 3]]
    assert modes == [True, False]


def test_a_pass_that_is_registered_again_replaces_the_old_one(host):
    net = A + 0
    for number in range(20):
        host.register(ophost.Pass("add", lambda symbol, is_train, n=number: symbol + n))
        if number % 2:
            assert listed(net.eval(a=nd.zeros(1))[0]) == [number]


@pytest.mark.parametrize("result", [None, B, sym.Group([A, A])], ids=str)
def test_a_bad_pass_is_named(host, result):
    host.register(ophost.Pass("bad", lambda symbol, is_train: result))
    with pytest.raises(ophost.ContractError, match="the pass 'bad'"):
        (A + 1).eval(a=nd.ones(1))
