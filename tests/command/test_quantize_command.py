"""`ophost quantize`."""

import numpy as np
import pytest

import ophost as mx

FILES = ("net-symbol.json", "net-0003.params")
ROWS = np.random.default_rng(0).normal(size=(21, 4))


@pytest.fixture
def weight(command):
    net = mx.sym.FullyConnected(mx.sym.Variable("x"), num_hidden=3, no_bias=True, name="fc")
    weight = np.arange(12.0).reshape(3, 4) / 12
    mx.model.save_checkpoint("net", 3, net, {"fc_weight": mx.nd.array(weight)}, {})
    np.save("x.npy", ROWS)
    np.savez("x.npz", ROWS)
    return weight


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--input x=x.npy --channel-wise",
        "--input x=x.npz --calib-mode naive --dtype auto --batch-size 5",
    ],
)
def test_the_written_checkpoint_runs(command, weight, words):
    status, text = command("quantize", *FILES, "--output", "q", *words.split())
    assert status == 0 and "_contrib_quantized_fully_connected" in text
    net, weights, _ = mx.model.load_checkpoint("q", 0)
    assert ("max_calib_range" in net.attr_dict()["requantize_fc"]) == bool(words)
    out = net.eval(x=mx.nd.array(ROWS), **weights)[0].asnumpy()
    np.testing.assert_allclose(out, ROWS @ weight.T, atol=0.06)


def test_an_excluded_layer_keeps_its_weight(command, weight):
    assert command("quantize", *FILES, "--output", "q", "--exclude", "fc").status == 0
    assert list(mx.model.load_params("q", 0)[0]) == ["fc_weight"]


@pytest.mark.parametrize(
    "words, complaint",
    [
        ("--output net", "would overwrite"),
        ("--output q --calib-mode entropy", "needs --input"),
        ("--output q --input y=x.npy", "no argument 'y'"),
        ("--output q --input x=pickled.npy", "cannot read pickled.npy"),
        ("--output q --dtype int4", "should be int8"),
    ],
)
def test_mistakes_are_named(command, weight, tmp_path, words, complaint):
    np.save("pickled.npy", np.array([None]))
    status, text = command("quantize", *FILES, *words.split())
    assert status == 1 and complaint in text
    assert not list(tmp_path.glob("q-*"))
