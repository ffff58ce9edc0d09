"""Shapes and dtypes, spread forwards and backwards."""

import numpy as np
import pytest

import ophost
from ophost import nd, sym
from support import classic, square_forward

A, B = sym.var("a"), sym.var("b")


def shapes_of(net, **given):
    return dict(zip(net.list_arguments(), net.infer_shape(**given)[0], strict=True))


def dtypes_of(executor):
    return {name: array.dtype for name, array in executor.arg_dict.items()}


def dense(data, name, size):
    weight, bias = sym.var(f"{name}_weight"), sym.var(f"{name}_bias")
    return sym.FullyConnected(data, weight, bias, num_hidden=size)


def lstm(x, h, c):
    i, f, g, o = sym.split(dense(x, "i2h", 16) + dense(h, "h2h", 16), 4)
    c = sym.sigmoid(f) * c + sym.sigmoid(i) * sym.tanh(g)
    return sym.sigmoid(o) * sym.tanh(c), c


def gru(x, h, c):
    (xr, xz, xn), (hr, hz, hn) = sym.split(dense(x, "i2h", 12), 3), dense(h, "h2h", 12).split(3)
    update = sym.sigmoid(xz + hz)
    return (1 - update) * sym.tanh(xn + sym.sigmoid(xr + hr) * hn) + update * h, c


def joined(x, h, c):
    return sym.tanh(dense(sym.concat(h, x), "h2h", 4)), c


def dropped(x, h, c):
    return dense(x, "i2h", 4) + dense(sym.softmax(sym.Dropout(h)).flatten(), "h2h", 4), c


@pytest.mark.parametrize("cell", [lstm, gru, joined, dropped])
def test_an_unrolled_cell_gets_its_batch_size(cell):
    h, c = sym.zeros((0, 4)), sym.zeros((0, 4))
    for x in sym.split(A, 3, axis=1, squeeze_axis=True):
        h, c = cell(x, h, c)
    assert h.infer_shape(a=(5, 3, 7))[1] == [(5, 4)]
    executor = h.simple_bind(ophost.cpu(), a=(5, 3, 7))
    assert executor.forward(a=nd.ones((2, 3, 7)))[0].shape == (2, 4)


def test_a_batch_size_passes_back_through_a_convolution():
    window = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 2}
    net = sym.Convolution(A, **window) + sym.Convolution(sym.zeros((0, 2, 6, 6)), **window)
    assert net.infer_shape(a=(5, 1, 6, 6))[1] == [(5, 2, 6, 6)]


def test_weights_follow_without_a_batch_size():
    net = sym.Convolution(A, kernel=(3, 3), num_filter=2)
    net = sym.Pooling(sym.BatchNorm(net), kernel=(2, 2), stride=(2, 2))
    net = sym.SoftmaxOutput(sym.FullyConnected(net.flatten(), num_hidden=5))
    arguments, outputs, states = net.infer_shape_partial(a=(0, 3, 8, 8))
    assert arguments == [(0, 3, 8, 8), (2, 3, 3, 3), (2,), (2,), (2,), (5, 18), (5,), (0,)]
    assert (outputs, states) == ([(0, 5)], [(2,), (2,)])
    assert net.infer_shape(a=(0, 3, 8, 8), softmaxoutput0_label=(7,))[1] == [(7, 5)]


def test_the_limit_of_a_slice_is_not_taken_for_its_extent():
    assert sym.slice(A, begin=(0,), end=(5,)).infer_shape_partial(a=(0, 2))[1] == [(0, 2)]


def test_broadcasting_does_not_equate_unknowns():
    net = sym.broadcast_add(A, B) + sym.var("c")
    assert net.infer_shape_partial(a=(0, 2), b=(0, 2), c=(3, 2))[0] == [(0, 2), (0, 2), (3, 2)]


@pytest.mark.parametrize("directions", [1, 2])
def test_a_fused_rnn_deduces_the_weights_that_are_joined_for_it(directions):
    pieces = {"i2h_weight": (16, 0), "h2h_weight": (16, 4), "i2h_bias": (16,), "h2h_bias": (16,)}
    flat = [
        sym.var(f"{side}_{name}", shape=shape).reshape((-1,))
        for name, shape in pieces.items()
        for side in "lr"[:directions]
    ]
    states = [sym.zeros((directions, 0, 4)) for _ in range(2)]
    options = {"state_size": 4, "num_layers": 1, "mode": "lstm", "bidirectional": directions == 2}
    net = sym.RNN(A, sym._internal._rnn_param_concat(*flat, dim=0), *states, **options)
    assert shapes_of(net, a=(3, 2, 7))["l_i2h_weight"] == (16, 7)
    assert net.simple_bind(ophost.cpu(), a=(3, 2, 7)).outputs[0].shape == (3, 2, 4 * directions)


def test_a_label_is_deduced_through_a_reshape_of_known_rank():
    label = sym.var("label", shape=(0, 3)).reshape((-1,))
    assert shapes_of(sym.SoftmaxOutput(A, label), a=(6, 5))["label"] == (2, 3)


@pytest.mark.parametrize("op", ["relu", "softmax", "SoftmaxActivation", "Dropout", "make_loss"])
def test_a_shape_passes_backwards(op):
    assert shapes_of(getattr(sym, op)(A) + B, b=(2, 3))["a"] == (2, 3)


def test_a_given_shape_replaces_the_declared_one():
    net = sym.SoftmaxOutput(sym.var("x", shape=(8, 3)), sym.var("label", shape=(8,)))
    assert shapes_of(net) == {"x": (8, 3), "label": (8,)}
    assert shapes_of(net, x=(2, 3)) == {"x": (2, 3), "label": (2,)}


def test_a_wide_node_is_not_asked_again_for_each_of_its_inputs(host):
    asked = []

    @ophost.register("wide")
    class Wide(ophost.ArrayOp):
        arguments = ("*data",)

        def refine_shapes(self, in_shape, out_shape):
            asked.append(in_shape)

    steps = [A]
    for _ in range(200):
        steps.append(sym.relu(steps[-1]))
    assert shapes_of(sym.Group([sym.wide(*steps), steps[-1] + B]), b=(2,))["a"] == (2,)
    assert len(asked) <= 4


def test_too_little_is_known():
    with pytest.warns(UserWarning, match="the shape of b cannot"):
        assert sym.dot(A, B).infer_shape(a=(2, 3)) == (None, None, None)
    with pytest.raises(ophost.ShapeError, match="the shape of b cannot"):
        sym.dot(A, B).simple_bind(ophost.cpu(), a=(2, 3))
    assert sym.dot(A, B).infer_type() == (None, None, None)


@pytest.mark.parametrize("op", ["elemwise_add", "broadcast_add", "dot", "concat"])
@pytest.mark.parametrize("way", ["infer_shape", "simple_bind", "eval"])
def test_a_conflict_names_node_operator_shapes_and_line(op, way):
    net = getattr(sym, op)(A, B, name="culprit")
    with pytest.raises(ophost.ShapeError) as caught:
        if way == "eval":
            net.eval(a=nd.ones((2, 3)), b=nd.ones((4, 5)))
        else:
            getattr(net, way)(*[ophost.cpu()] * (way == "simple_bind"), a=(2, 3), b=(4, 5))
    for part in (op, "'culprit'", "(2, 3)", "(4, 5)", "test_inference.py:"):
        assert part in str(caught.value).lower()


@pytest.mark.parametrize("shape", [3, (1.5,), (-2,), "ab"])
def test_a_bad_shape(shape):
    with pytest.raises(ophost.ShapeError, match="the shape of a"):
        A.infer_shape(a=shape)


def test_a_custom_rule_is_not_believed_while_it_lacks_an_input(host):
    classic(
        "like",
        square_forward,
        list_arguments=lambda self: ["data", "model"],
        infer_shape=lambda self, shapes: (shapes, [shapes[1]]),
    )
    net = sym.Group([sym.Custom(A, B, op_type="like"), B + sym.var("c")])
    assert net.infer_shape(a=(1,), c=(2, 3))[1] == [(2, 3), (2, 3)]


def test_an_error_in_a_custom_rule_keeps_its_type(host):
    classic("bad", square_forward, infer_shape=lambda self, shapes: {}["boom"])
    with pytest.raises(KeyError, match="boom") as caught:
        sym.Custom(A, op_type="bad", name="culprit").infer_shape(a=(1,))
    assert "culprit" in "".join(caught.value.__notes__)


def test_dtypes_pass_both_ways():
    net = sym.SoftmaxOutput(sym.FullyConnected(A, num_hidden=2, name="f"))
    assert net.infer_type(a="float16")[0] == [np.float16] * 4
    assert net.infer_type(f_weight="float64")[0] == [np.float64] * 4
    assert sym.BatchNorm(A).infer_type(a="float16")[2] == [np.float32] * 2
    assert sym.broadcast_equal(A, B).infer_type(a="int64")[0] == [np.int64] * 2
    with pytest.raises(ophost.DTypeError, match=r"'f'.*float64"):
        net.infer_type(a="float32", f_weight="float64")


def test_indices_and_tables_have_their_own_dtypes():
    net = sym.Embedding(A, B, input_dim=3000, output_dim=1)
    executor = net.simple_bind(ophost.cpu(), a=(1,), type_dict={"a": "int32"})
    assert dtypes_of(executor) == {"a": np.int32, "b": np.float32}
    for half in (net, sym.take(B, A)):
        executor = half.simple_bind(ophost.cpu(), a=(1,), b=(3000, 1), type_dict={"b": "float16"})
        executor.arg_dict["b"][2049] = 1
        assert executor.forward(a=np.array([2049.0]))[0].asscalar() == 1


def test_a_quantized_graph():
    data, low, high = sym.contrib.quantize_v2(A, out_type="int8")
    window = {"kernel": (1, 1), "num_filter": 4, "no_bias": True}
    net = sym.contrib.quantized_conv(data, min_data=low, max_data=high, name="q", **window)
    net = sym.contrib.dequantize(*sym.contrib.requantize(*net))
    executor = net.simple_bind(ophost.cpu(), "null", a=(1, 8, 2, 2))
    assert {name: (x.shape, x.dtype) for name, x in executor.arg_dict.items()} == {
        "a": ((1, 8, 2, 2), np.float32),
        "q_weight": ((4, 8, 1, 1), np.int8),
        "q_min_weight": ((1,), np.float32),
        "q_max_weight": ((1,), np.float32),
    }
