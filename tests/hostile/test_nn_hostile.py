"""Whatever the values, shapes and parameters, a layer gives a result or an OphostError."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ophost import OphostError, nd
from training_pass import train

VALUES = [0, 1, -1, 2.5, np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 2.0**31, 2.0**63]
numbers = st.sampled_from([*VALUES, 1e300])
seeds = st.integers(0, 2**32 - 1)
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 33]), min_size=1, max_size=3).map(tuple)
axes = st.integers(-3, 2)


def hostile(seed, *wanted):
    rng = np.random.default_rng(seed)
    return [rng.choice(np.float32(VALUES), shape) for shape in wanted]


@given(seeds, shapes, st.booleans())
def test_fully_connected(seed, shape, flatten):
    features = int(np.prod(shape[1:])) if flatten else shape[-1]
    inputs = hostile(seed, shape, (3, features), 3)
    train(nd.FullyConnected, inputs, num_hidden=3, flatten=flatten)


@given(seeds, shapes, st.sampled_from(["relu", "sigmoid", "softrelu", "softsign", "tanh"]))
def test_activation(seed, shape, act_type):
    data, head = hostile(seed, shape, shape)
    train(nd.Activation, [data], head, act_type=act_type)


@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
@settings(max_examples=150)
@given(seeds, st.integers(1, 3), st.sampled_from([1, 2]), st.integers(0, 2), st.data())
def test_convolutions(name, seed, rank, groups, count, data):
    def each_axis(*choices):
        return data.draw(st.tuples(*[st.sampled_from(choices)] * rank))

    kernel, extents = each_axis(1, 2, 3), each_axis(7, 4, 9, 1)
    inputs = hostile(seed, (count, 2, *extents), (2, 2 // groups, *kernel), 2)
    params = {"kernel": kernel, "num_filter": 2, "num_group": groups, "no_bias": False}
    spacing = {"stride": each_axis(1, 2, 5), "dilate": each_axis(1, 2), "pad": each_axis(0, 1, 6)}
    with contextlib.suppress(OphostError):
        train(getattr(nd, name), inputs, **params, **spacing)


@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    "huge", [("pad",), ("stride",), ("dilate",), ("pad", "dilate"), ("pad", "stride")], ids=str
)
def test_convolutions_with_huge_spacing(name, groups, huge):
    inputs = hostile(0, (1, 2, 3, 3), (2, 2 // groups, 3, 3))
    params = {"kernel": (3, 3), "num_filter": 2, "num_group": groups, "no_bias": True}
    with contextlib.suppress(OphostError):
        train(getattr(nd, name), inputs, **params, **dict.fromkeys(huge, (2**31 - 1,) * 2))


@given(seeds, shapes, axes, numbers, numbers, st.booleans())
@settings(max_examples=100)
def test_batch_norm(seed, shape, axis, eps, momentum, train_mode):
    data, head, *vectors = hostile(seed, shape, shape, *[shape[axis % len(shape)]] * 4)
    params = {"axis": axis, "eps": eps, "momentum": momentum, "fix_gamma": False}
    with contextlib.suppress(OphostError):
        train(nd.BatchNorm, [data, *vectors[:2]], head, vectors[2:], train_mode, **params)


@given(seeds, shapes, st.integers(1, 3))
def test_embedding(seed, shape, rows):
    train(nd.Embedding, hostile(seed, shape, (rows, 3)), input_dim=rows, output_dim=3)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "softmin"])
@given(seeds, shapes, axes, st.none() | numbers)
def test_softmax(name, seed, shape, axis, temperature):
    data, head = hostile(seed, shape, shape)
    with contextlib.suppress(OphostError):
        train(getattr(nd, name), [data], head, axis=axis, temperature=temperature)


@given(seeds, shapes, axes)
def test_softmax_with_lengths(seed, shape, axis):
    axis %= len(shape)
    inputs = hostile(seed, shape, shape[:axis] + shape[axis + 1 :] or 1)
    train(nd.softmax, inputs, axis=axis, use_length=True)


@pytest.mark.parametrize(
    "name, states", [("sgd", 0), ("sgd_mom", 1), ("nag_mom", 1), ("adam", 2), ("rmsprop", 1)]
)
@given(seeds, shapes, numbers, numbers)
def test_optimizer_updates(name, states, seed, shape, lr, clip):
    weight, *others = hostile(seed, *[shape] * (2 + states))
    getattr(nd, f"{name}_update")(weight, *others, lr=lr, clip_gradient=clip, out=weight)
