"""The built-in passes never change an answer beyond rounding, and they follow the weights."""

import threading
from collections import Counter

import numpy as np
import pytest

import ophost
from ophost import nd, sym
from support import classic, square_backward, square_forward

CHANNELS = 12


def conv(x, size=3, filters=CHANNELS, **params):
    pad = (size // 2 * params.get("dilate", (1,))[0],) * 2
    return sym.Convolution(x, kernel=(size, size), pad=pad, num_filter=filters, **params)


def weight(rng, *shape):
    return sym.Variable(f"v{rng.integers(1 << 60)}_weight", shape=shape)


# Each keeps the shape, so that any can follow any other.
STEPS = [
    *[lambda x, y, rng: conv(x)] * 3,
    lambda x, y, rng: conv(x, 1, no_bias=True),
    lambda x, y, rng: conv(x, dilate=(2, 2), num_group=3),
    lambda x, y, rng: conv(x, num_group=CHANNELS),
    lambda x, y, rng: conv(x, 5, num_group=CHANNELS, no_bias=True),
    lambda x, y, rng: sym.Deconvolution(x, kernel=(3, 3), pad=(1, 1), num_filter=CHANNELS),
    *[lambda x, y, rng: sym.BatchNorm(x, fix_gamma=bool(rng.integers(2)))] * 3,
    lambda x, y, rng: sym.BatchNorm(x, axis=2),
    lambda x, y, rng: sym.BatchNorm(x, output_mean_var=True)[0],
    *[lambda x, y, rng: x + y] * 3,
    lambda x, y, rng: x - y,
    lambda x, y, rng: x + x,
    lambda x, y, rng: sym.add_n(x, y, x),
    *[lambda x, y, rng: sym.Activation(x, act_type="relu")] * 2,
    lambda x, y, rng: sym.tanh(x),
    lambda x, y, rng: sym.LeakyReLU(x, slope=-0.3),
    lambda x, y, rng: sym.LeakyReLU(x, act_type="prelu"),
    lambda x, y, rng: sym.LeakyReLU(x, weight(rng, 1), act_type="prelu"),
    lambda x, y, rng: sym.LeakyReLU(x, act_type="elu"),
    lambda x, y, rng: sym.clip(x, *np.sort(rng.normal(size=2)).tolist()),
    lambda x, y, rng: sym.maximum(x, rng.normal()),
    lambda x, y, rng: sym.minimum(x, rng.normal()),
    lambda x, y, rng: x * rng.normal(),
    lambda x, y, rng: x * 0,
    lambda x, y, rng: x / 3 - 0.5,
    lambda x, y, rng: 1 - x,
    lambda x, y, rng: sym.broadcast_mul(weight(rng, CHANNELS, 1, 1), x),
    lambda x, y, rng: sym.broadcast_sub(weight(rng, 1, CHANNELS, 1, 1), x),
    lambda x, y, rng: sym.broadcast_sub(x, sym.exp(weight(rng, 1, CHANNELS, 1, 1))),
    lambda x, y, rng: sym.broadcast_add(x, weight(rng, CHANNELS)),  # along the width
    lambda x, y, rng: sym.broadcast_mul(x, sym.Pooling(y, global_pool=True, pool_type="avg")),
    lambda x, y, rng: sym.broadcast_add(conv(x, filters=1), weight(rng, CHANNELS, 1, 1)),
    lambda x, y, rng: sym.Pooling(x, kernel=(3, 3), pad=(1, 1)),
    lambda x, y, rng: sym.split(sym.concat(x, y), 2)[1],
    lambda x, y, rng: sym.slice_axis(sym.concat(x, y, dim=-2), 2, 3, 3 + 7),
    lambda x, y, rng: sym.softmax(x, axis=int(rng.integers(-4, 4))),
    lambda x, y, rng: sym.transpose(x, axes=(0, 3, 2, 1)),
    lambda x, y, rng: sym.transpose(sym.transpose(x, axes=(0, 2, 3, 1)), axes=(0, 3, 1, 2)),
    lambda x, y, rng: sym.Dropout(x),
    lambda x, y, rng: sym.identity(x),
    lambda x, y, rng: sym.Custom(sym.tanh(x), op_type="sq"),
]


def filled(symbol, dtype=np.float32, seed=0, **shapes):
    rng, (arguments, _, states) = np.random.default_rng(seed), symbol.infer_shape(**shapes)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()

    def values(name, shape):
        if name.endswith("var"):
            return rng.uniform(0.5, 2, shape)
        return rng.normal(size=shape) / (1 if name in shapes else np.prod(shape[1:]) ** 0.5)

    pairs = zip(names, arguments + states, strict=True)
    return {name: nd.array(values(name, shape), dtype=dtype) for name, shape in pairs}


def bound(symbol, arrays):
    return symbol.bind(ophost.cpu(), arrays, aux_states=arrays)


def assert_as_written(executor, host):
    found = executor.forward()
    host.passes = False
    expected = executor.forward()
    host.passes = True
    for ours, plain in zip(found, expected, strict=True):
        assert ours.dtype == plain.dtype
        scale = np.abs(plain.asnumpy()).max(initial=1)
        np.testing.assert_allclose(ours.asnumpy(), plain.asnumpy(), rtol=0, atol=2e-5 * scale)


def operators_of(executor):
    return Counter(
        each.node.op for each in executor.get_optimized_symbol().get_internals() if each.node
    )


@pytest.fixture
def host(host):
    host.passes = True
    return host


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, host):
    classic("sq", square_forward, square_backward)
    rng = np.random.default_rng(seed)
    for _ in range(25):
        values = [sym.Variable("data")]
        values.append(conv(values[0]))
        for _ in range(rng.integers(1, 14)):
            x, y = (values[-min(rng.geometric(p), len(values))] for p in (0.8, 0.3))
            values.append(STEPS[rng.integers(len(STEPS))](x, y, rng))
        inner = (values[i] for i in rng.integers(len(values), size=rng.integers(3)))
        net = sym.Group([values[-1], *inner])
        assert_as_written(bound(net, filled(net, data=(2, CHANNELS, 7, CHANNELS))), host)


def residual_block():
    x = sym.relu(sym.BatchNorm(conv(sym.Variable("data"), name="a"), fix_gamma=False, name="n"))
    y = sym.LeakyReLU(conv(x, num_group=CHANNELS, name="b") * 2 + x, act_type="prelu", name="p")
    return sym.FullyConnected(
        sym.clip(y, -1, 6), sym.Variable("f_weight", shape=(3, 300)) * 2, num_hidden=3
    )


def test_a_block_becomes_one_node(host):
    net = residual_block()
    found = operators_of(bound(net, filled(net, data=(1, 3, 5, 5))))
    once = dict.fromkeys(["_channels_last", "_channels_first", "_mul_scalar", "FullyConnected"], 1)
    assert found == {"_fused_layers": 1, "_channel_terms": 2, **once}


@pytest.mark.parametrize("seed", range(3))
def test_long_runs_of_layers_with_shortcuts(seed, host):
    rng, values = np.random.default_rng(seed), [conv(sym.Variable("data"))]
    for _ in range(150):
        x = conv(values[-1], int(rng.choice([1, 3])), num_group=int(rng.choice([1, CHANNELS])))
        values.append(sym.clip(x * 0.25 + values[-min(rng.geometric(0.3), len(values))], -1, 1))
    net = sym.Group([values[-1], values[rng.integers(20)]])
    executor = bound(net, filled(net, data=(2, 3, 9, 11)))
    assert operators_of(executor)["_fused_layers"] >= 3
    assert_as_written(executor, host)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_other_dtypes_keep_their_layers(dtype, host):
    net = conv(sym.Variable("data"))
    assert operators_of(bound(net, filled(net, dtype, data=(1, 3, 5, 5)))) == {"Convolution": 1}


def _assign(executor, name, array):
    array[:] = array * 1.5


def _through_dlpack(executor, name, array):
    np.from_dlpack(array)[...] *= 1.5


def _replace(executor, name, array):
    (executor.arg_dict if name in executor.arg_dict else executor.aux_dict)[name] = array * 1.5


def _copy_params(executor, name, array):
    new = {name: array * 1.5}
    executor.copy_params_from(*((new, {}) if name in executor.arg_dict else ({}, new)))


def _push(executor, name, array):
    ophost.engine.push(lambda: array.__imul__(1.5), write=[array])


WRITES = [
    _assign,
    _through_dlpack,
    _replace,
    _copy_params,
    _push,
    lambda executor, name, array: array.__imul__(1.5),
    lambda executor, name, array: array.reshape(-1)[1:].__imul__(1.5),
    lambda executor, name, array: (array * 1.5).copyto(array),
    lambda executor, name, array: nd.sgd_update(array, array, lr=-0.5, out=array),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_changed_weight_counts_on_the_next_call(write, host):
    net = residual_block()
    arrays = filled(net, data=(1, 3, 5, 5))
    executor = bound(net, arrays)
    for name, array in arrays.items():
        before = executor.forward()[0].asnumpy()
        write(executor, name, array)
        assert not np.array_equal(executor.forward()[0].asnumpy(), before), name
        assert_as_written(executor, host)


def test_weights_in_the_users_own_memory_are_read_on_each_call(host):
    net = residual_block()
    arrays = {name: x.asnumpy() for name, x in filled(net, data=(1, 3, 5, 5)).items()}
    executor = bound(net, arrays)
    for values in arrays.values():
        executor.forward()
        values *= 1.5
        assert_as_written(executor, host)


def test_training_moves_the_averages_that_inference_folded(host):
    net = residual_block()
    executor = bound(net, filled(net, data=(1, 3, 5, 5)))
    before = executor.forward()[0].asnumpy()
    executor.forward(is_train=True)
    assert not np.array_equal(executor.forward()[0].asnumpy(), before)
    assert_as_written(executor, host)


def test_constants_run_once_for_all_executors_of_the_same_arrays(host, monkeypatch):
    from ophost_ops.nn.inference.terms import ChannelTerms
    from ophost_ops.nn.tiled.library import LIBRARY

    calls, forward, pack = Counter(), ChannelTerms.forward, LIBRARY.pack_weights
    monkeypatch.setattr(ChannelTerms, "forward", lambda *a: calls.update(["fold"]) or forward(*a))
    monkeypatch.setattr(LIBRARY, "pack_weights", lambda *a: calls.update(["pack"]) or pack(*a))
    net = sym.BatchNorm(conv(sym.Variable("data")))
    arrays = filled(net, data=(1, 16, 5, 5))
    for size in (5, 40, 5):
        bound(net, arrays | {"data": nd.ones((1, 16, size, size))}).forward()
    assert calls == {"fold": 1, "pack": 1}


def test_an_operator_keeps_its_state_between_training_and_inference(host):
    def count(self, is_train, req, in_data, out_data, aux):
        self.calls = getattr(self, "calls", 0) + 1
        out_data[0][:] = self.calls

    classic("counter", count, square_backward)
    net = sym.Custom(conv(sym.Variable("data")), op_type="counter")
    executor = bound(net, filled(net, data=(1, 3, 5, 5)))
    seen = [executor.forward(is_train=mode)[0].asnumpy().max() for mode in (True, False, True)]
    assert seen == [1, 2, 3]


def test_another_packages_kernel_is_not_fused_away(host):
    def sevens(self, data, weight, bias, *, call):
        return np.full(call.out_shapes[0], 7, data.dtype)

    host.register(ophost.Kernel("Convolution", sevens))
    net = sym.relu(conv(sym.Variable("data")))
    assert (bound(net, filled(net, data=(1, 3, 5, 5))).forward()[0].asnumpy() == 7).all()


def test_a_fault_is_told_of_the_graph_as_written(host):
    net = sym.BatchNorm(conv(sym.Variable("data")), name="norm")
    arrays = filled(net, data=(1, 3, 5, 5)) | {"norm_beta": nd.ones(1)}
    with pytest.raises(ophost.ShapeError, match=r"BatchNorm 'norm'.*beta"):
        bound(net, arrays)


def test_passes_leave_the_programs_automatic_names_alone(host):
    net = sym.broadcast_add(conv(sym.Variable("data")), sym.Variable("w_weight", shape=(5,)))
    with ophost.name.NameManager():
        bound(net, filled(net, data=(1, 3, 5, 5))).forward()
        assert sym.reshape(net, -1).name == "reshape0"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_image(value, host):
    net = sym.relu(sym.BatchNorm(conv(conv(sym.Variable("data"), filters=32), filters=32)))
    arrays = filled(net, data=(3, 32, 10, 10))
    clean = bound(net, arrays).forward()[0].asnumpy()
    arrays["data"][1, 0, 0, 0] = value
    spoilt = bound(net, arrays).forward()[0].asnumpy()
    assert np.isnan(spoilt[1, :, :3, :3]).all()
    spoilt[1, :, :3, :3] = clean[1, :, :3, :3]
    np.testing.assert_allclose(spoilt, clean, atol=1e-4)


@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize("channels", [3, 16, 37])
@pytest.mark.parametrize(
    "params",
    [
        {"kernel": (3, 3), "pad": (1, 1)},
        {"kernel": (3, 3), "stride": (2, 2), "pad": (0, 1)},
        {"kernel": (2, 5), "pad": (3, 2)},
        {"kernel": (3, 4), "stride": (1, 3), "dilate": (2, 3)},
        {"kernel": (1, 1)},
        {"kernel": (3, 3), "dilate": (20, 20), "pad": (21, 20)},
        {"kernel": (3, 3), "dilate": (90, 90), "pad": (90, 90)},  # too sparse to pad for
    ],
    ids=str,
)
def test_each_kind_of_layer_with_a_whole_epilogue(params, channels, variant, host):
    data, outputs = sym.Variable("data"), []
    for op, groups in [(sym.Convolution, 1), (sym.Convolution, channels), (sym.Deconvolution, 1)]:
        x, y = (op(data, num_filter=channels, num_group=groups, **params) for _ in range(2))
        outputs.append(sym.clip(sym.LeakyReLU(sym.BatchNorm(x) + y, act_type="prelu"), -1, 2))
    net = sym.Group(outputs)
    with ophost.instruction_set(variant):
        assert_as_written(bound(net, filled(net, data=(2, channels, 13, 18))), host)


def test_an_empty_batch(host):
    net = sym.BatchNorm(
        sym.Pooling(conv(conv(sym.Variable("data")), num_group=CHANNELS), kernel=(2, 2))
    )
    arrays = filled(net, data=(1, 3, 5, 5)) | {"data": nd.array(np.ones((0, 3, 5, 5)))}
    assert bound(net, arrays).forward()[0].shape == (0, CHANNELS, 4, 4)


def test_threads_that_share_an_executor_get_their_own_answers(host):
    net = sym.relu(conv(conv(sym.Variable("data"), filters=32), filters=32))
    executor, rng = bound(net, filled(net, data=(1, 3, 40, 40))), np.random.default_rng(0)
    images = [nd.array(rng.normal(size=(1, 3, 40, 40))) for _ in range(6)]
    expected, agreed = [executor.forward(data=x)[0].asnumpy() for x in images], []

    def serve(image, answer):
        results = (executor.forward(data=image)[0].asnumpy() for _ in range(20))
        agreed.append(all(np.array_equal(result, answer) for result in results))

    threads = [threading.Thread(target=serve, args=p) for p in zip(images, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 6


def test_the_environment_turns_passes_off(monkeypatch):
    monkeypatch.setenv("OPHOST_PASSES", "0")
    with ophost.Host():
        net = conv(sym.Variable("data"))
        assert operators_of(bound(net, filled(net, data=(1, 3, 5, 5)))) == {"Convolution": 1}
