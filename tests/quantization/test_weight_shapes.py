"""A quantized graph binds from the shape of its data alone, if the float graph did."""

import numpy as np
import pytest

import ophost as mx
from ophost import nd, sym
from ophost.contrib.quantization import quantize_model


def _tied(layer, weight):
    return sym.dot(layer, weight)


def _with_a_learnt_row(layer, weight):
    return sym.concat(layer, sym.var("row", shape=(1, 3)), dim=0)


@pytest.mark.parametrize("granularity", ["tensor-wise", "channel-wise"])
@pytest.mark.parametrize("finish", [_tied, _with_a_learnt_row])
def test_a_module_binds_and_predicts(finish, granularity):
    rng, weight = np.random.default_rng(0), sym.var("weight")
    network = finish(
        sym.FullyConnected(sym.var("data"), weight, num_hidden=3, no_bias=True), weight
    )
    shapes = dict(zip(network.list_arguments(), network.infer_shape(data=(2, 4))[0], strict=True))
    weights = {name: nd.array(rng.uniform(0.5, 1, shape)) for name, shape in shapes.items()}
    (wanted,) = network.eval(**weights)
    data = weights.pop("data")
    quantized, *params = quantize_model(
        network, weights, {}, calib_data=[data], quantize_granularity=granularity
    )
    module = mx.mod.Module(sym.load_json(quantized.tojson()), label_names=None)
    module.bind([("data", data.shape)], for_training=False)
    module.set_params(*params)
    module.forward(mx.io.DataBatch([data]))
    np.testing.assert_allclose(module.get_outputs()[0].asnumpy(), wanted.asnumpy(), rtol=0.03)
