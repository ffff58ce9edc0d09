"""On any values, shapes and parameters, a tensor operator gives a result or an OphostError."""

import contextlib

import numpy as np
import pytest

import ophost
from ophost import autograd, nd
from ophost.testing import all_samples

HOST = ophost.Host(plugins=["ophost"])
with HOST:
    SAMPLES = [
        (name, sample)
        for name, sample in all_samples()
        if HOST.describe(name).cls.__module__.startswith("ophost_ops.tensor")
        and "quadratic" not in name
    ]
NAMES = sorted({name for name, _ in SAMPLES})
DTYPES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "uint64", "bool"]
FLOATS = [np.nan, np.inf, -np.inf, 1e300, -1e30, 1e-300, 0, -0.0, -1, 0.5, 2]
NUMBERS = [0, 1, -1, 2, -5, 2**40, 2**63 - 1, -(2**63), *FLOATS]


def hostile(rng, shape, dtype):
    if dtype.startswith("float"):
        with np.errstate(over="ignore"):
            return rng.choice(FLOATS, shape).astype(dtype)
    limits = np.iinfo("uint8" if dtype == "bool" else dtype)
    values = np.array([limits.min, limits.max, 0, 1, 2, max(limits.min, -1)], limits.dtype)
    return rng.choice(values, shape).astype(dtype)


def attempt(name, inputs, params):
    """Run forward and backward. A RuntimeWarning fails the test, as does a broken contract."""
    with HOST:
        arrays = [nd.array(x, dtype=x.dtype) for x in inputs]
        for array in arrays:
            with contextlib.suppress(ophost.OphostError):
                array.attach_grad()
        try:
            with autograd.record():
                outputs = nd.Custom(*arrays, op_type=name, **params)
            autograd.backward(outputs)
        except ophost.ContractError:
            raise
        except ophost.OphostError:
            pass


def samples_of(name):
    return [sample for owner, sample in SAMPLES if owner == name and not sample.raises]


@pytest.mark.parametrize("name", NAMES)
def test_hostile_values(name):
    rng = np.random.default_rng(0)
    for sample in samples_of(name):
        for dtype in DTYPES:
            attempt(name, [hostile(rng, x.shape, dtype) for x in sample.inputs], sample.params)


@pytest.mark.parametrize("name", NAMES)
def test_hostile_shapes(name):
    rng = np.random.default_rng(1)
    for sample in samples_of(name):
        for _ in range(8):
            # Equal extents stay equal, so that many of the calls are accepted.
            extents, rank = rng.integers(0, 3, 16), rng.choice([1, 2, 9, 9])
            shapes = [extents[list(x.shape[:rank])] for x in sample.inputs]
            attempt(name, [hostile(rng, shape, "float32") for shape in shapes], sample.params)


@pytest.mark.parametrize("name", NAMES)
def test_hostile_parameters(name):
    sample = samples_of(name)[0]
    for field in HOST.describe(name).parameters:
        usual = sample.params.get(field)
        for number in NUMBERS:
            value = (number,) * len(usual) if isinstance(usual, tuple) else number
            for dtype in ("float32", "int8"):
                inputs = [np.nan_to_num(x).astype(dtype) for x in sample.inputs]
                attempt(name, inputs, {**sample.params, field: value})
