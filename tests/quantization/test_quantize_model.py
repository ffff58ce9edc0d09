"""`quantize_model`: the graph that it writes, calibration, and operators that join in."""

import runpy
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

import ophost as mx
from ophost import ArrayOp, QuantizedForm, nd, sym
from ophost.contrib.quantization import quantize_model

ROOT = Path(__file__).parents[2]
IMAGES = np.random.default_rng(1).normal(size=(8, 3, 6, 6)).astype(np.float32)


def model(net, shape=IMAGES.shape):
    rng, shapes = np.random.default_rng(0), net.infer_shape(data=shape)
    weights = {
        name: nd.array(rng.normal(size=s) / np.sqrt(np.prod(s[1:])))
        for name, s in zip(net.list_arguments(), shapes[0], strict=True)
        if name not in ("data", "softmax_label")
    }
    states = zip(net.list_auxiliary_states(), shapes[2], strict=True)
    return net, weights, {name: nd.array(rng.uniform(0.5, 2, s)) for name, s in states}


def small(**batch_norm):
    net = sym.Convolution(sym.Variable("data"), kernel=(3, 3), num_filter=4, name="conv")
    net = sym.relu(sym.BatchNorm(net, name="bn", **batch_norm), name="relu")
    net = sym.FullyConnected(sym.Pooling(net, kernel=(2, 2), name="pool"), num_hidden=5, name="fc")
    return model(net)


def run(net, weights, states, data=IMAGES):
    executor = net.bind(mx.cpu(), {"data": nd.array(data), **weights}, aux_states=states)
    return executor.forward()[0].asnumpy()


def assert_near(quantized, original, data=IMAGES, share=0.06):
    expected = run(*original, data)
    np.testing.assert_allclose(run(*quantized, data), expected, atol=share * abs(expected).max())


def nodes(net):
    lines = (line.partition("(")[0].split(" = ") for line in net.debug_str().splitlines())
    return {name: op.removeprefix("_contrib_") for name, op in lines}


def data_range(batches, mode="naive", **options):
    layer = sym.FullyConnected(sym.Variable("data"), num_hidden=1, name="fc")
    net = quantize_model(*model(layer, (1, 1)), calib_mode=mode, calib_data=batches, **options)[0]
    found = net.attr_dict()["data_quantize"]
    return float(found["min_calib_range"]), float(found["max_calib_range"])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "auto"])
@pytest.mark.parametrize("mode", ["none", "naive", "entropy"])
def test_the_quantized_model_comes_near_and_saves(tmp_path, mode, dtype):
    original = small(fix_gamma=False)
    before = run(*original)
    options = {"calib_mode": mode, "calib_data": [IMAGES], "quantized_dtype": dtype}
    quantized = quantize_model(*original, **options)
    assert_near(quantized, original)
    assert (run(*original) == before).all()
    mx.model.save_checkpoint(tmp_path / "q", 0, *quantized)
    assert (run(*mx.model.load_checkpoint(tmp_path / "q", 0)) == run(*quantized)).all()
    narrowed = quantized[0].get_internals()["requantize_conv_output0"].infer_type(data="float32")
    assert narrowed[1] == [np.int8 if dtype == "int8" else np.uint8]


def test_the_names_are_mxnets():
    net, weights, states = mx.contrib.quant.quantize_model(*small(), calib_mode="none")
    assert list(nodes(net).items()) == [
        ("data_quantize", "quantize_v2"),
        ("quantized_conv", "quantized_conv"),
        ("requantize_conv", "requantize"),
        ("quantized_relu", "quantized_act"),
        ("quantized_pool", "quantized_pooling"),
        ("quantized_fc", "quantized_fully_connected"),
        ("requantize_fc", "requantize"),
        ("fc_dequantize", "dequantize"),
    ]
    stems = ("conv_weight", "conv_bias", "fc_weight", "fc_bias")
    assert set(weights) == {f"{s}_quantize{end}" for s in stems for end in ("", "_min", "_max")}
    assert weights["fc_weight_quantize"].dtype == np.int8 and not states


def test_resnet18_is_8_bit_from_the_stem_to_the_classifier():
    net = runpy.run_path(ROOT / "benchmarks/networks.py")["resnet18"](mx, classes=10)
    arguments, _, states = net.infer_shape(data=(1, 3, 32, 32))
    names = [*net.list_arguments(), *net.list_auxiliary_states()]
    weights = {name: nd.ones(shape) for name, shape in zip(names, arguments + states, strict=True)}
    first, *middle, last = nodes(quantize_model(net, weights, {}, calib_mode="none")[0]).values()
    assert (first, last) == ("quantize_v2", "dequantize")
    assert all(op.startswith(("quantized_", "requantize")) for op in middle)


@pytest.mark.parametrize(
    "options, kept",
    [
        ({"excluded_sym_names": ["conv"]}, {"conv", "bn", "relu", "pool"}),
        ({"excluded_sym_names": ["conv"], "quantize_mode": "full"}, {"conv", "bn"}),
        ({"excluded_sym_names": ["bn"]}, {"bn", "relu", "pool"}),
        ({"excluded_op_names": ["FullyConnected", "Pooling_v1"]}, {"pool", "fc"}),
    ],
)
def test_excluded_nodes_stay_float_with_their_weights(options, kept):
    original = small()
    quantized = quantize_model(*original, calib_mode="naive", calib_data=[IMAGES], **options)
    assert {name for name in nodes(quantized[0]) if "quantize" not in name} == kept
    assert_near(quantized, original)
    for name in quantized[1].keys() & original[1].keys():
        assert quantized[1][name] is original[1][name]


def test_batch_norm_folds_only_where_nothing_else_sees_the_change():
    def conv(name, **inputs):
        params = {"kernel": (1, 1), "num_filter": 3, "no_bias": True}
        return sym.Convolution(sym.Variable("data"), name=name, **inputs, **params)

    shared, twice = sym.Variable("shared_weight"), conv("twice")
    terms = [conv("a", weight=shared), conv("b", weight=shared), twice, conv("alone")]
    terms = [sym.BatchNorm(term, name=f"{term.name}_bn") for term in terms]
    dense = sym.FullyConnected(sym.add_n(*terms, twice), num_hidden=4, name="fc")
    original = model(sym.BatchNorm(dense, fix_gamma=False, name="fc_bn"))
    quantized = quantize_model(*original, calib_mode="none")
    assert {n for n in nodes(quantized[0]) if n.endswith("bn")} == {"a_bn", "b_bn", "twice_bn"}
    assert_near(quantized, original)


@pytest.mark.parametrize("mode", ["none", "naive"])
def test_channel_wise_keeps_a_small_filter_beside_a_large_one(mode):
    net = sym.FullyConnected(sym.Variable("data"), num_hidden=3, name="fc")
    weight, bias = nd.array([[-1000, 0], [1, 2], [0, 0]]), nd.array([-500, 0.25, 1])
    original, rows = (sym.relu(net), {"fc_weight": weight, "fc_bias": bias}, {}), np.eye(2)
    options = {"calib_mode": mode, "calib_data": [rows], "quantized_dtype": "auto"}
    net, weights, _ = quantize_model(*original, quantize_granularity="channel-wise", **options)
    assert weights["fc_weight_quantize_max"].asnumpy().tolist() == [1000, 2, 0]
    executor = net.simple_bind(mx.cpu(), "null", data=(2, 2))
    executor.copy_params_from(weights)
    sums = net.get_internals()["quantized_fc_output"].node
    levels, _, high = sums.changed().eval(data=nd.array(rows), **weights)
    values = levels.asnumpy() * (high.asscalar() / (2**31 - 1))
    np.testing.assert_allclose(values, [[-1500, 1.25, 1], [-500, 2.25, 1]], rtol=0.01)
    assert executor.forward(data=rows)[0].shape == (2, 3)


def test_every_kind_of_batch():
    rows = np.arange(12.0).reshape(3, 4, 1) - 2
    kinds = [
        lambda x: x,
        nd.array,
        lambda x: (x, np.zeros(4)),
        lambda x: {"data": x},
        lambda x: SimpleNamespace(data=[nd.array(x)], label=None),
    ]
    for kind in kinds:
        assert data_range(map(kind, rows)) == (-2, 9)
    assert data_range(rows[i, : i + 1] for i in range(3)) == (-2, 8)
    assert data_range(list(rows), num_calib_examples=8) == (-2, 5)
    iterator = mx.io.NDArrayIter(rows.reshape(12, 1), np.zeros(12), batch_size=4)
    assert [data_range(iterator), data_range(iterator)] == [(-2, 9)] * 2


def test_entropy_clips_an_outlier_however_the_batches_come():
    values = np.random.default_rng(0).normal(size=(100_000, 1))
    values[-1] = 60
    whole, in_pieces = (data_range(np.split(values, count), "entropy") for count in (1, 50))
    assert whole == in_pieces and 3 < whole[1] < 6
    few_values = np.random.default_rng(0).integers(0, 17, (5000, 1)) / 16
    assert data_range([few_values], "entropy") == (0, 1)


def test_calibration_keeps_no_batch():
    data_range([np.ones((1, 1))], "entropy")
    tracemalloc.start()
    data_range((np.full((25_000, 1), i, np.float32) for i in range(200)), "entropy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6  # the batches add up to 20 MB


def test_without_calibration_a_blank_image_gives_the_biases():
    original, blank = small(), np.zeros_like(IMAGES)
    assert_near(quantize_model(*original, calib_mode="none"), original, blank)


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"calib_mode": "kl"}, mx.ParameterError, "calib_mode should be"),
        ({"quantized_dtype": "int4"}, mx.ParameterError, "quantized_dtype"),
        ({"excluded_sym_names": "conv"}, mx.ParameterError, "list of names"),
        ({"num_calib_examples": 0}, mx.ParameterError, "positive"),
        ({"calib_data": None}, mx.ParameterError, "needs calib_data"),
        ({"calib_data": []}, mx.DataError, "no batch"),
        ({"calib_data": IMAGES}, mx.InputError, "in a list"),
        ({"calib_data": [IMAGES * np.nan]}, mx.DataError, "data holds NaN"),
        ({"calib_data": [IMAGES[:, :2]]}, mx.ShapeError, "conv"),
        ({"data_names": ["image"]}, mx.InputError, "have data"),
    ],
)
def test_bad_requests_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        quantize_model(*small(), **({"calib_data": [IMAGES]} | options))


def test_bad_weights_are_refused_and_a_misspelt_exclusion_is_pointed_out():
    net, weights, states = small()
    with pytest.warns(UserWarning, match="no node 'cnv'"):
        quantize_model(net, weights, states, excluded_sym_names=["cnv"], calib_mode="none")
    with pytest.raises(mx.DTypeError, match="only float32"):
        wide = {"fc_weight": weights["fc_weight"].astype("float64")}
        quantize_model(sym.FullyConnected(num_hidden=5, name="fc"), wide, {}, calib_mode="none")
    weights["fc_weight"][0] = np.inf
    with pytest.raises(mx.DataError, match="fc_weight holds"):
        quantize_model(net, weights, states, calib_mode="none")


def test_ids_stay_as_they_are():
    original = model(sym.Embedding(sym.Variable("data"), input_dim=300, output_dim=4), (2,))
    quantized = quantize_model(*original, calib_mode="none", quantize_mode="full")
    assert list(nodes(quantized[0]).values()) == ["quantized_embedding", "dequantize"]
    assert_near(quantized, original, [1, 299], share=0.03)


class Masked(ArrayOp):
    arguments = ("data", "mask")

    def infer_shape(self, in_shape):
        return [in_shape[0]] * 2, [in_shape[0]], []

    def forward(self, data, mask):
        return data * (mask > 0)


class MaskedLevels(ArrayOp):
    arguments = ("data", "mask", "low", "high")
    outputs = ("output", "low", "high")

    def infer_shape(self, in_shape):
        return [in_shape[0]] * 2 + [(1,)] * 2, [in_shape[0], (1,), (1,)], []

    def infer_type(self, in_type):
        return [in_type[0], *["float32"] * 3], ["int32", "float32", "float32"], []

    def forward(self, data, mask, low, high):
        reach = high * np.float32((2**31 - 1) / 127)
        return data.astype(np.int32) * (mask > 0), -reach, reach


MASKED = QuantizedForm("masked_levels", needs_requantize=True, float_inputs=["mask"])


class OwnForm(Masked):
    def quantized_form(self):
        return MASKED


class ClassicMasked(mx.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] * (in_data[1] > 0))


class ClassicForm(mx.CustomOpProp):
    def list_arguments(self):
        return ["data", "mask"]

    def infer_shape(self, in_shape):
        return [in_shape[0]] * 2, [in_shape[0]], []

    def create_operator(self, ctx, in_shapes, in_dtypes):
        return ClassicMasked()

    def quantized_form(self):
        return MASKED


@pytest.mark.parametrize("cls", [OwnForm, ClassicForm, Masked])
def test_a_plugins_operator_joins_in(cls):
    plugin = SimpleNamespace(
        ophost_operators=lambda: [
            mx.Operator("masked", cls),
            mx.Operator("masked_levels", MaskedLevels),
        ],
        ophost_quantizers=lambda: [mx.Quantizer("masked", lambda prop: MASKED)] * (cls is Masked),
    )
    with mx.Host(["ophost", plugin]):
        net = sym.FullyConnected(sym.Variable("data"), num_hidden=6, name="fc")
        original = model(sym.FullyConnected(sym.masked(net, name="m"), num_hidden=2, name="out"))
        quantized = quantize_model(*original, calib_mode="naive", calib_data=[IMAGES])
        assert list(nodes(quantized[0]))[2:6] == [
            *("requantize_fc", "quantized_m", "requantize_m", "quantized_out")
        ]
        assert quantized[1]["m_mask"].dtype == np.float32
        assert_near(quantized, original)


def test_the_programs_namesake_of_a_built_in_stays_float(host):
    host.register("relu", Masked)
    original = model(sym.Custom(sym.Variable("data"), op_type="relu", name="own"))
    quantized = quantize_model(*original, calib_mode="none", quantize_mode="full")
    assert list(nodes(quantized[0])) == ["own"]


@pytest.mark.parametrize(
    "form, text",
    [
        ("masked_levels", "expected a QuantizedForm"),
        (MASKED._replace(float_inputs=["msk"]), "no inputs of masked"),
        (QuantizedForm("add_n"), "should give 3 outputs"),
    ],
)
def test_a_wrong_form_is_named(host, form, text):
    host.register("masked", Masked)
    host.register(mx.Quantizer("masked", lambda prop: form))
    with pytest.raises(mx.ContractError, match=text):
        quantize_model(*model(sym.masked(sym.Variable("data"))), calib_mode="none")


def test_the_digits_network_loses_under_one_point(host):
    runpy.run_path(ROOT / "examples/ophost-focal/ophost_focal.py")
    example = runpy.run_path(ROOT / "examples/train_digits.py")
    digits, rng, held_out = load_digits(), np.random.default_rng(0), example["HELD_OUT"]
    order = rng.permutation(len(digits.images))
    images, labels = digits.images[order, None] / 16, digits.target[order]
    weights = example["initial_weights"](rng)
    example["train"](weights, images[held_out:], labels[held_out:], rng)
    net = sym.Variable("data")
    for layer in ("conv1", "conv2"):
        params = {"kernel": (3, 3), "pad": (1, 1), "num_filter": len(weights[layer])}
        net = sym.relu(sym.Convolution(net, sym.Variable(layer), name=layer, **params))
    net = sym.Pooling(net, kernel=(2, 2), stride=(2, 2))
    net = sym.FullyConnected(net, sym.Variable("dense"), num_hidden=10, name="dense")

    def accuracy(*trained):
        return np.mean(run(*trained, images[:held_out]).argmax(axis=1) == labels[:held_out])

    full, batches = accuracy(net, weights, {}), np.split(images[held_out:][:512], 16)
    assert full > 0.97
    for mode in ("naive", "entropy"):
        quantized = quantize_model(net, weights, {}, calib_mode=mode, calib_data=batches)
        print(f"{mode}: {full:.2%} in float32, {accuracy(*quantized):.2%} in int8")
        assert accuracy(*quantized) > full - 0.01
