"""Composition, names and attributes. The expected names are those that MXNet 1.9.1 gives."""

import copy
import pickle

import numpy as np
import pytest

import ophost
from ophost import nd, sym
from support import classic, listed, square_forward

A, B = sym.var("a"), sym.var("b")
# What saved graphs and custom operators are known to use.
IN_GRAPHS = """
    Convolution Activation Concat Pooling Flatten FullyConnected SoftmaxOutput Reshape BatchNorm
    elemwise_add _mul_scalar Dropout SoftmaxActivation transpose broadcast_mul LeakyReLU
    broadcast_add _minus_scalar SliceChannel _div_scalar _plus_scalar softmax slice_axis
    elemwise_mul UpSampling elemwise_sub Crop L2Normalization Deconvolution exp smooth_l1 MakeLoss
    _copy _Plus _contrib_MultiBoxPrior _contrib_MultiBoxDetection Pad broadcast_sub sigmoid slice
    slice_like expand_dims _arange _contrib_box_nms _contrib_MultiBoxTarget _contrib_quantize_v2
    _contrib_dequantize relu reverse depth_to_space SwapAxis clip reshape_like batch_dot max mean
    sum add_n negative where zeros_like ones_like tanh tile repeat elemwise_div broadcast_div
    _greater_scalar _maximum_scalar _minimum_scalar _mul _sub _Maximum _zeros Embedding RNN
    _linalg_gemm2 ROIPooling LinearRegressionOutput MAERegressionOutput _contrib_BilinearResize2D
    _contrib_requantize _contrib_quantized_pooling _contrib_Proposal _contrib_ROIAlign
    _contrib_PSROIPooling _contrib_DeformableConvolution MultiBoxPrior ElementWiseSum sum_axis
    argmax_channel BilinearSampler GridGenerator SequenceMask SequenceLast SequenceReverse
"""
IN_OPERATORS = """
    array sum reshape zeros_like one_hot log transpose pick abs maximum concat clip softmax power
    sort smooth_l1 take where SoftmaxActivation ROIPooling concatenate full argsort argmax stack
    sqrt sign logical_or topk broadcast_like uniform SoftmaxOutput ROIAlign
"""


def classifier():
    return sym.SoftmaxOutput(sym.FullyConnected(A, num_hidden=3, name="fc"), name="sm")


def test_the_operators_that_programs_use_exist():
    assert [name for name in IN_GRAPHS.split() if not hasattr(sym, name)] == []
    missing = [n for n in IN_OPERATORS.split() if not (hasattr(nd, n) or hasattr(nd.contrib, n))]
    assert missing == []
    assert ophost.contrib.sym is ophost.contrib.symbol is sym.contrib


def test_nodes_are_named_after_their_functions():
    made = {
        "_plus0": A + B,
        "_rminusscalar0": 1 - A,
        "_mulscalar0": A * 2,
        "_mulscalar1": -A,
        "_mulscalar2": np.float32(2) * A,
        "_lesser_scalar0": A < 1,
        "_maximumscalar0": sym.maximum(A, 1),
        "_zeros0": sym.zeros((1,)),
        "_random_uniform0": sym.random.uniform(shape=(2,)),
        "gemm20": sym.linalg.gemm2(A, B),
        "box_nms0": sym.contrib.box_nms(A),
        "cast0": A.astype("float16"),
        "fullyconnected0": sym.FullyConnected(A, num_hidden=1),
    }
    assert [symbol.name for symbol in made.values()] == list(made)
    with ophost.name.Prefix("p_"):
        assert sym.FullyConnected(A, num_hidden=1).list_arguments()[1] == "p_fullyconnected0_weight"


@pytest.mark.parametrize(
    "op, params, arguments, outputs, states",
    [
        ("Convolution", {"kernel": (1,), "num_filter": 1}, "weight bias", "output", ""),
        ("Deconvolution", {"kernel": (1,), "num_filter": 1}, "weight", "output", ""),
        ("BatchNorm", {}, "gamma beta", "output", "moving_mean moving_var"),
        ("LeakyReLU", {"act_type": "prelu"}, "gamma", "output", ""),
        ("Dropout", {}, "", "output", ""),
        ("split", {"num_outputs": 2}, "", "output0 output1", ""),
        ("sort", {}, "", "output0", ""),
        ("topk", {"ret_typ": "value"}, "", "output0", ""),
        ("topk", {}, "", "output", ""),
        ("make_loss", {}, "", "loss", ""),
        (
            "RNN",
            {"state_size": 2, "num_layers": 1, "mode": "lstm", "state_outputs": True},
            "parameters state state_cell",
            "output state_output statecell_output",
            "",
        ),
    ],
)
def test_automatic_variables_and_outputs(op, params, arguments, outputs, states):
    node = getattr(sym, op)(A, name="n", **params)
    found = node.list_arguments()[1:], node.list_outputs(), node.list_auxiliary_states()
    expected = ([f"n_{name}" for name in group.split()] for group in (arguments, outputs, states))
    assert found == tuple(expected)


def test_composition_by_position_and_by_name():
    assert sym.FullyConnected(A, B, None, 3, True).list_arguments() == ["a", "b"]
    node = sym.FullyConnected(bias=B, data=A, num_hidden=3, name="f")
    assert node.list_arguments() == ["a", "f_weight", "b"]
    composed = classifier()(a=B * 2, name="z")
    assert composed.list_arguments() == ["b", "fc_weight", "fc_bias", "sm_label"]
    assert composed.list_outputs() == ["z_output"]
    assert listed((A - B)(B, A).eval(a=nd.array([1]), b=nd.array([5]))[0]) == [4]


def test_renaming_leaves_the_original_alone():
    net = classifier()
    assert (net(name="z").name, net.name) == ("z", "sm")


def test_groups_internals_and_indexing():
    net = classifier()
    internals = net.get_internals()
    names = ["a", "fc_weight", "fc_bias", "fc_output", "sm_label", "sm_output"]
    assert internals.list_outputs() == names
    assert internals["fc_output"].name == internals[3].name == "fc"
    assert internals[-2:].list_outputs() == names[-2:]
    assert net.get_children().list_outputs() == ["fc_output", "sm_label"]
    assert A.get_children() is None
    group = sym.Group([A, sym.split(B, 2)])
    assert (len(group), group.name, len(list(group))) == (3, None, 3)


@pytest.mark.parametrize(
    "action, words",
    [
        (lambda: classifier().get_internals()["fc"], "no output named 'fc'"),
        (lambda: A[1], "none at 1"),
        (lambda: A[0.5], "a number, a name or a slice"),
        (lambda: sym.var("x", shape="ab"), "tuple of integers"),
        (lambda: sym.var("x", shape=(-5,)), "negative"),
        (lambda: sym.relu(A, attr=3), "should be a dict"),
        (lambda: sym.relu(sym.Group([A, B])), "Pick one"),
        (lambda: sym.relu(data=nd.ones(1)), "should be a Symbol"),
        (lambda: sym.relu(A, data=B), "given twice"),
        (lambda: sym.clip(A, 0, 1, a_min=2), "given twice"),
        (lambda: sym.FullyConnected(A, wieght=B, num_hidden=1), "Did you mean 'weight'"),
        (lambda: sym.BatchNorm(A, moving_mean=B * 2), "should be a variable"),
        (lambda: sym.Custom(A, op_type="rleu"), "Did you mean 'relu'"),
        (lambda: sym.Group([]), "one or more"),
        (lambda: A(b=B), "no input 'b'"),
        (lambda: A(a=nd.ones(1)), "use eval"),
        (lambda: bool(A), "sym.where"),
        (lambda: sym.var("x", attr={"k": 1}), "should be text"),
    ],
)
def test_bad_composition(action, words):
    with pytest.raises(ophost.OphostError, match=words):
        action()


def test_attributes():
    x = sym.var("x", shape=(2, 0), dtype="float16", lr_mult=0.1)
    assert x.list_attr() == {
        "__shape__": "(2, 0)",
        "__dtype__": "2",
        "__lr_mult__": "0.1",
        "lr_mult": "0.1",
    }
    with ophost.AttrScope(ctx_group="one"):
        node = sym.FullyConnected(A, num_hidden=3, name="f", attr={"__note__": "n"})
    assert (node.attr("num_hidden"), node.attr("__note__"), node.attr("x")) == ("3", "n", None)
    assert node.attr_dict()["f_weight"]["ctx_group"] == "one"
    twin = copy.copy(node)
    twin._set_attr(__note__="other")
    assert (node.attr("__note__"), twin.attr("__note__")) == ("n", "other")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_clone_is_the_same_graph(host, clone):
    classic("sq", square_forward)
    net = sym.Group([sym.Custom(A + 1, op_type="sq"), sym.split(A, 2, axis=0)[1]])
    assert clone(net).tojson() == net.tojson()
    assert [listed(y) for y in clone(net).eval(a=nd.array([1, 2]))] == [[4, 9], [2]]


def test_a_custom_parameter_named_num_args_keeps_its_default(host):
    seen = []
    classic("sq", square_forward, __init__=lambda self, num_args="7": seen.append(num_args))
    sym.Custom(A, op_type="sq")
    assert set(seen) == {"7"}


def test_arithmetic_keeps_to_the_host_of_the_symbol():
    with ophost.Host() as own:
        classic("sq", square_forward)
        classic("fourth", lambda s, t, r, x, y, aux: y[0].__setitem__(..., nd.sq(nd.sq(x[0]))))
    net = (own.sym.fourth(A) + 1).sum()
    assert listed(net.eval(a=nd.array([2]))[0]) == [17]


def test_a_long_chain_needs_no_recursion():
    net = A
    for _ in range(100_000):
        net = net + 1
    assert net.infer_shape(a=(2,))[1] == [(2,)]
    executor = net.simple_bind(ophost.cpu(), a=(2,))
    assert listed(executor.forward(is_train=True)[0]) == [100_000] * 2
    executor.backward()
    assert listed(executor.grad_dict["a"]) == [1, 1]
