"""The pass for 8-bit graphs gives exactly the levels that the separate operators give."""

import numpy as np
import pytest

import ophost as mx
from ophost import nd, sym
from ophost.contrib.quantization import quantize_model
from ophost_ops.quantization.fusion import fuse_int8


def quantized(net, images, rng, **options):
    shapes = dict(zip(net.list_arguments(), net.infer_shape(data=images.shape)[0], strict=True))
    del shapes["data"]
    weights = {n: rng.normal(size=s) / np.sqrt(np.prod(s[1:])) for n, s in shapes.items()}
    options = {"calib_mode": "naive", "calib_data": [images]} | options
    return quantize_model(net, weights, {}, **options)[:2]


def on_and_off(host, net, weights, images):
    results = []
    for host.passes in (True, False):
        results.append([y.asnumpy() for y in net.eval(data=nd.array(images), **weights)])
    return results


def assert_same(host, net, weights, images):
    for fused, plain in zip(*on_and_off(host, net, weights, images), strict=True):
        np.testing.assert_array_equal(fused, plain)


def operators(net):
    return [line.split(" = ")[1].partition("(")[0] for line in net.debug_str().splitlines()]


def conv(data, filters, size=3, **params):
    params = {"kernel": (size, size), "pad": (size // 2, size // 2)} | params
    return sym.Convolution(data, num_filter=filters, **params)


LAYERS = [
    ((2, 3, 21, 17), 64, {"size": 7, "stride": (2, 2)}),
    ((2, 16, 9, 11), 70, {}),
    ((1, 33, 12, 4), 135, {"pad": (0, 2), "no_bias": True}),
    ((3, 150, 3, 3), 17, {}),
    ((1, 70, 7, 11), 100, {"size": 1, "stride": (2, 3)}),
    ((2, 5, 9, 8), 3, {"kernel": (2, 3), "dilate": (3, 2)}),
    ((2, 70, 6, 7), 70, {"num_group": 70, "stride": (1, 2)}),
    ((2, 15, 6, 7), 27, {"num_group": 3}),
    ((1, 6, 5, 5), 2, {"num_group": 2}),
    ((1, 1, 1, 1), 1, {"size": 1}),
]


@pytest.mark.parametrize("variant", mx.instruction_sets())
@pytest.mark.parametrize("dtype", ["int8", "auto"])
@pytest.mark.parametrize("shape, filters, params", LAYERS, ids=str)
def test_each_kind_of_convolution(host, variant, dtype, shape, filters, params):
    rng, data = np.random.default_rng(0), sym.Variable("data")
    last = sym.relu(conv(data, shape[1], 1))
    net = sym.relu(conv(last, filters, **params) + sym.relu(conv(data, filters, **params)))
    images = rng.normal(size=shape)
    net, weights = quantized(net, images, rng, quantized_dtype=dtype)
    assert operators(fuse_int8(net, False)).count("_fused_quantized_conv") == 3
    with mx.instruction_set(variant):
        assert_same(host, net, weights, 1.5 * images)


@pytest.mark.parametrize("variant", mx.instruction_sets())
@pytest.mark.parametrize("shape, filters, params", [LAYERS[i] for i in (1, 2, 6, 7)], ids=str)
def test_a_range_for_each_filter(host, variant, shape, filters, params):
    rng, net = np.random.default_rng(0), conv(sym.Variable("data"), filters, **params)
    images = rng.normal(size=shape)
    net, weights = quantized(net, images, rng, quantize_granularity="channel-wise")
    with mx.instruction_set(variant):
        assert_same(host, net, weights, images)


def random_network(rng):
    """Every value is (2, 8, 6, 6), so that any can feed anything, any number of times."""
    values = [conv(sym.Variable("data"), 8)]

    def pick():
        return values[-1] if rng.random() < 0.6 else values[rng.integers(len(values))]

    window = {"kernel": (3, 3), "pad": (1, 1)}
    makers = [
        lambda: conv(pick(), 8, rng.choice([1, 3]), name="repeated", weight=weight(), no_bias=True),
        lambda: conv(pick(), 8, num_group=rng.choice([1, 2, 8])),
        lambda: sym.relu(pick()),
        lambda: sym.Activation(pick(), act_type=rng.choice(["relu", "tanh"])),
        lambda: pick() + pick(),
        lambda: conv(pick(), 8, 1) + pick(),
        lambda: sym.Pooling(pick(), pool_type=rng.choice(["max", "avg"]), **window),
        lambda: conv(sym.concat(pick(), pick()), 8, 1),
        lambda: conv(sym.concat(pick(), pick(), dim=-1), 8, 1, stride=(1, 2)),
    ]

    def weight():
        return sym.Variable(f"w{len(values)}_weight")

    for _ in range(12):
        values.append(makers[rng.integers(len(makers))]())
    dense = [sym.FullyConnected(each, num_hidden=5) for each in (pick(), sym.flatten(pick()))]
    return sym.Group([values[-1], pick(), sym.relu(dense[0] + dense[1])])


@pytest.mark.parametrize("seed", range(30))
def test_random_networks(host, seed):
    rng = np.random.default_rng(seed)
    images = rng.normal(size=(2, 3, 6, 6))
    options = {
        "quantized_dtype": ["int8", "auto"][seed % 2],
        "quantize_mode": ["smart", "smart", "full"][seed % 3],
        "calib_mode": ["naive", "entropy", "naive", "naive", "none"][seed % 5],
        "quantize_granularity": "channel-wise" if seed > 20 else "tensor-wise",
    }
    net, weights = quantized(random_network(rng), images, rng, **options)
    assert net.simple_bind(mx.cpu(), "null", data=images.shape).outputs[0].dtype == np.float32
    assert_same(host, net, weights, images)
    internals = net.get_internals()
    shown = sym.Group([net, *(internals[int(i)] for i in rng.integers(len(internals), size=6))])
    assert_same(host, shown, weights, images)


def residual_block(rng):
    stem = sym.Pooling(sym.relu(conv(sym.Variable("data"), 16, name="stem")), kernel=(2, 2))
    block = sym.relu(conv(sym.relu(conv(stem, 16)), 16, name="last") + stem)
    net = sym.FullyConnected(sym.Pooling(block, global_pool=True), num_hidden=4, name="fc")
    images = rng.normal(size=(2, 3, 8, 8))
    return *quantized(net, images, rng), images


def test_no_int32_is_written_and_channels_stay_last():
    net = residual_block(np.random.default_rng(0))[0]
    assert [name.rpartition("quantized_")[2] for name in operators(fuse_int8(net, False))] == [
        *("_contrib_quantize_v2", "conv", "pooling", "conv", "conv", "pooling", "channels"),
        *("fully_connected", "_contrib_dequantize"),
    ]
    assert fuse_int8(net, True) is net


@pytest.mark.parametrize(
    "name", ["last_weight_quantize", "last_bias_quantize", "stem_weight_quantize_max"]
)
def test_weights_changed_after_binding_take_effect(host, name):
    net, weights, images = residual_block(np.random.default_rng(0))
    executor = net.bind(mx.cpu(), {"data": nd.array(images), **weights})
    before = executor.forward()[0].asnumpy()
    weights[name][:] = np.abs(weights[name].asnumpy()) * (1 if weights[name].size > 1 else 2)
    after = executor.forward()[0].asnumpy()
    assert (after != before).any()
    np.testing.assert_array_equal(after, on_and_off(host, net, weights, images)[1][0])


def test_other_batches_and_sizes_and_a_nan(host):
    net, weights, images = residual_block(np.random.default_rng(0))
    for shape in [(0, 3, 8, 8), (1, 3, 5, 40)]:
        assert_same(host, net, weights, np.ones(shape))
    clean = on_and_off(host, net, weights, images)[0][0]
    images[0, 0, 3, 3] = np.nan
    np.testing.assert_array_equal(on_and_off(host, net, weights, images)[0][0][1], clean[1])


def test_a_bias_beside_data_that_were_all_zero_in_calibration(host):
    rng = np.random.default_rng(0)
    net, weights = quantized(conv(sym.Variable("data"), 20, name="c"), np.zeros((1, 2, 3, 3)), rng)
    bias = nd.contrib.dequantize(
        *(weights[f"c_bias_quantize{end}"] for end in ("", "_min", "_max"))
    )
    for (out,) in on_and_off(host, net, weights, np.zeros((1, 2, 3, 3))):
        np.testing.assert_allclose(out[0, :, 1, 1], bias.asnumpy(), atol=1e-5)
