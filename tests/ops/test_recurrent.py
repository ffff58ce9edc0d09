"""RNN against a step-by-step reference, and the operators on padded sequences."""

import numpy as np
import pytest

import ophost
from ophost import DataError, ParameterError, Sample, autograd, nd
from ophost.testing import check_op

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(mode, own, other, h, c):
    if mode == "lstm":
        i, f, g, o = np.split(own + other, 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
    if mode == "gru":
        r, z, _ = np.split(sigmoid(own + other), 3, axis=1)
        n = np.tanh(np.split(own, 3, axis=1)[2] + r * np.split(other, 3, axis=1)[2])
        return (1 - z) * n + z * h, c
    return np.tanh(own + other) if mode == "rnn_tanh" else np.maximum(own + other, 0), c


def random_network(mode, size, layers, directions, projection=None):
    """The inputs and parameters of a call, and its three outputs."""
    rng, rows, width = np.random.default_rng(0), GATES[mode] * size, projection or size
    data = x = rng.normal(size=(5, 3, 7))
    h0, c0 = (rng.normal(size=(layers * directions, 3, n)) for n in (width, size))
    weights, biases, finals = [], [], []
    for layer in range(layers):
        out = np.empty((len(x), 3, directions, width))
        for way in range(directions):
            shapes = (rows, x.shape[2]), (rows, width), (projection or 0, size), rows, rows
            w, r, p, b, d = (rng.normal(0, size**-0.5, shape) for shape in shapes)
            weights += [w, r, p]
            biases += [b, d]
            h, c = h0[layer * directions + way], c0[layer * directions + way]
            for t in range(len(x))[:: -1 if way else 1]:
                h, c = step(mode, x[t] @ w.T + b, h @ r.T + d, h, c)
                out[t, :, way] = h = h @ p.T if projection else h
            finals.append((h, c))
        x = out.reshape(len(x), 3, -1)
    flat = np.concatenate([each.ravel() for each in weights + biases])
    params = {"mode": mode, "state_size": size, "num_layers": layers, "state_outputs": True}
    params |= {"bidirectional": directions == 2, "projection_size": projection}
    return [data, flat, h0, c0][: 3 + (mode == "lstm")], params, [x, *zip(*finals, strict=True)]


NETWORKS = [(mode, *shape) for mode in GATES for shape in [(1, 1, 1), (67, 2, 1), (9, 3, 2)]]


@pytest.mark.parametrize("network", [*NETWORKS, ("lstm", 9, 2, 2, 4)], ids=str)
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_rnn(network, dtype, tolerance):
    inputs, params, expected = random_network(*network)
    outputs = nd.RNN(*(x.astype(dtype) for x in inputs), **params)
    assert len(outputs) == len(inputs) - 1
    for found, wanted in zip(outputs, expected, strict=False):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mode", GATES)
def test_rnn_gradient_with_states_wide_enough_for_vectors(mode):
    inputs, params, _ = random_network(mode, 67, 1, 1)
    check_op("RNN", Sample("wide", inputs, params))


def test_rnn_drops_only_between_layers_and_in_training():
    ophost.random.seed(0)
    for layers in (1, 2):
        inputs, params, expected = random_network("gru", 9, layers, 1)
        np.testing.assert_allclose(nd.RNN(*inputs, p=0.5, **params)[0], expected[0])
        with autograd.train_mode():
            out, states = nd.RNN(*inputs, p=0.5, **params)
        assert out.all() and np.allclose(out, expected[0]) == (layers == 1)
        np.testing.assert_allclose(states[0], expected[1][0])


def test_rnn_without_steps_returns_its_states():
    (data, *rest), params, _ = random_network("lstm", 4, 2, 2)
    out, *states = nd.RNN(data[:0], *rest, **params)
    assert out.shape == (0, 3, 8) and np.array_equal(states, rest[1:])


@pytest.mark.parametrize("option", ["use_sequence_length", "lstm_state_clip_max"])
def test_rnn_refuses_what_mxnet_has_only_on_a_gpu(option):
    inputs, params, _ = random_network("lstm", 4, 1, 1)
    with pytest.raises(ParameterError, match=option):
        nd.RNN(*inputs, **params, **{option: 1})
    with pytest.raises(ParameterError, match=option):
        nd.RNN(*inputs, sequence_length=np.ones(3), **params, **{option: 1})


STEPS = np.array([[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize(
    "op, whole, cut",
    [
        ("SequenceMask", STEPS, [[1, 2], [3, 0], [0, 0]]),
        ("SequenceLast", [5, 6], [3, 2]),
        ("SequenceReverse", STEPS[::-1], [[3, 2], [1, 4], [5, 6]]),
    ],
)
def test_padded_sequences(op, whole, cut):
    function, lengths = getattr(nd, op), np.float32([2, 1.7])
    assert np.array_equal(function(STEPS), whole)
    assert np.array_equal(function(STEPS, lengths, True), cut)
    assert np.array_equal(function(STEPS.T, lengths, True, axis=1).T, cut)


@pytest.mark.parametrize("op", ["SequenceLast", "SequenceReverse"])
@pytest.mark.parametrize("length", [-1, 4, np.nan, np.inf, 1e30])
def test_a_length_outside_the_data_is_named(op, length):
    with pytest.raises(DataError, match=r"sequence_length\[1\]"):
        getattr(nd, op)(STEPS, np.float32([1, length]), True)
