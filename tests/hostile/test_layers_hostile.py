"""Whatever the values and extents, a layer gives a result or an OphostError, and no warning."""

import contextlib

import numpy as np
import pytest

import ophost
from ophost import ContractError, OphostError, autograd, nd
from ophost.testing import all_samples

LAYERS = """
    LeakyReLU Dropout Pad Crop LRN L2Normalization InstanceNorm LayerNorm GroupNorm MakeLoss
    make_loss LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput RNN
    SequenceMask SequenceLast SequenceReverse SoftmaxOutput softmax_cross_entropy UpSampling
"""
SAMPLES = [(op, sample) for op, sample in all_samples(LAYERS.split()) if not sample.raises]
HOSTILE = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0, -1, 2**31, 2**63, -(2**63), 99]


@contextlib.contextmanager
def refusal_allowed():
    try:
        yield
    except ContractError:
        raise
    except OphostError:
        pass


def run(op, inputs, params):
    with refusal_allowed():
        arrays = [nd.array(x, dtype=np.float32) for x in inputs]
        getattr(nd, op)(*arrays, **params)
        for array in arrays:
            array.attach_grad()
        with autograd.record():
            outputs = getattr(nd, op)(*arrays, **params)
        autograd.backward(outputs)


@pytest.mark.parametrize("op, sample", SAMPLES, ids=str)
def test_hostile_values(op, sample):
    rng = np.random.default_rng(0)
    for share in (0.05, 0.3, 1):
        inputs = [
            np.where(rng.random(x.shape) < share, rng.choice(HOSTILE, x.shape), x)
            for x in sample.inputs
        ]
        run(op, inputs, sample.params)


@pytest.mark.parametrize("op, sample", SAMPLES, ids=str)
def test_an_extent_of_zero_or_one(op, sample):
    for extent in {extent for x in sample.inputs for extent in x.shape}:
        for short in (0, 1):
            shapes = [[short if n == extent else n for n in x.shape] for x in sample.inputs]
            run(op, [np.ones(shape) for shape in shapes], sample.params)


@pytest.mark.parametrize("op, sample", SAMPLES, ids=str)
def test_hostile_parameters(op, sample):
    for name, field in ophost.current_host().describe(op).cls.fields().items():
        given = sample.params.get(name, field.default)
        for value in (np.nan, np.inf, 1e300, -1, 0, 2**62 + 1):
            changed = (*given[:-1], value) if isinstance(given, tuple) else value
            run(op, sample.inputs, {**sample.params, name: changed})
