"""Built-in operators give through JAX exactly what they give through `nd`."""

import jax
import numpy as np
import pytest
from ophost_jax import ops

import ophost
from ophost import autograd, nd
from ophost.testing import all_samples

NAMES = """
    Activation BatchNorm Cast Concat Convolution CTCLoss Dropout Embedding FullyConnected LeakyReLU
    LinearRegressionOutput Pooling Reshape SliceChannel SoftmaxOutput adam_update add_n argmax
    broadcast_mul dot sgd_mom_update sum take topk transpose where _contrib_ROIAlign
    _contrib_box_nms _contrib_fft _contrib_quantize_v2 _random_normal _zeros
""".split()  # noqa: SIM905
SEED = 7

with ophost.Host():
    BY_NAME = [[pair for pair in all_samples([name]) if not pair[1].raises] for name in NAMES]
SAMPLES = [pair for samples in BY_NAME for pair in samples[:: max(1, len(samples) - 1)]]


def listed(result):
    return result if isinstance(result, list) else [result]


def weights(output):
    values = np.random.default_rng(0).normal(size=output.shape)
    return values.astype(output.dtype)


def through_nd(op, inputs, params, count):
    arrays = [nd.array(x, dtype=x.dtype) for x in inputs]
    floats = [x for x in arrays[:count] if np.dtype(x.dtype).kind == "f"]
    for array in floats:
        array.attach_grad()
    ophost.random.seed(SEED)
    with autograd.record():
        outputs = listed(nd.Custom(*arrays, op_type=op, **params))
    heads = [y for y in outputs if np.dtype(y.dtype).kind == "f"]
    if floats and heads:
        autograd.backward(heads, [nd.array(weights(y), dtype=y.dtype) for y in heads])
    return [y.asnumpy() for y in (*outputs, *arrays[count:], *(x.grad for x in floats))]


def through_jax(op, inputs, params, count, differentiates):
    positions = [i for i, x in enumerate(inputs[:count]) if x.dtype.kind == "f"]

    def forward(*floats):
        arrays = (dict(enumerate(inputs)) | dict(zip(positions, floats, strict=True))).values()
        result = ops.Custom(*arrays, op_type=op, is_train=True, rng_key=SEED, **params)
        result, states = result if count < len(inputs) else (result, ())
        return [y for y in listed(result) if y.dtype.kind == "f"], [*listed(result), *states]

    heads, backward, results = jax.vjp(forward, *(inputs[i] for i in positions), has_aux=True)
    return [*results, *(backward([*map(weights, heads)]) if differentiates else ())]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("op, sample", SAMPLES, ids=str)
def test_outputs_states_and_gradients_equal_nd(op, sample, x64, run, host):
    count = len(sample.inputs) - len(host.describe(op).cls.auxiliary_states)
    params, differentiates = sample.params, not op.endswith("_update")
    with jax.enable_x64(x64):
        inputs = [jax.numpy.asarray(x) for x in sample.inputs]
        found = run(lambda xs: through_jax(op, xs, params, count, differentiates))(inputs)
        expected = through_nd(op, [*map(np.asarray, inputs)], params, count)
        assert len(found) == len(expected) or not differentiates
        for ours, theirs in zip(found, expected, strict=False):
            np.testing.assert_array_equal(ours, jax.numpy.asarray(theirs), strict=True)
