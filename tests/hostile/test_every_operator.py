"""Hostile values and empty axes, through each sample of each operator, forward and backward."""

import itertools

import numpy as np
import pytest

from attempts import SAMPLES, attempt

FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0, -1, -2, 99, 2**31, 2**63, -(2**63)]


def spoilt(rng, values, share):
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            hostile = np.array(FLOATS).astype(values.dtype)
    elif values.dtype.kind == "b":
        hostile = np.array([False, True])
    else:
        limits = np.iinfo(values.dtype)
        hostile = np.array([limits.min, limits.max, 0, 99, max(limits.min, -1)], values.dtype)
    return np.where(rng.random(values.shape) < share, rng.choice(hostile, values.shape), values)


@pytest.mark.parametrize("name", SAMPLES)
def test_hostile_values(name):
    rng = np.random.default_rng(0)
    for inputs, params in SAMPLES[name]:
        # One input at a time as well, or the check of one would shield the kernel from the others.
        every = range(len(inputs))
        for chosen, share in itertools.product([every, *([i] for i in every)], (0.2, 1)):
            mixed = [spoilt(rng, x, share * (i in chosen)) for i, x in enumerate(inputs)]
            attempt(name, mixed, params, lambda head: spoilt(rng, head, 0.2))


@pytest.mark.parametrize("name", SAMPLES)
def test_empty_axes(name):
    for inputs, params in SAMPLES[name]:
        for extent in {extent for x in inputs for extent in x.shape}:
            cuts = [tuple(slice(0 if n == extent else n) for n in x.shape) for x in inputs]
            attempt(name, [x[cut] for x, cut in zip(inputs, cuts, strict=True)], params)
        for position, x in enumerate(inputs):
            for axis in range(x.ndim):
                emptied = [*inputs[:position], x.take([], axis), *inputs[position + 1 :]]
                attempt(name, emptied, params)


@pytest.mark.filterwarnings("ignore::ophost.StorageFallbackWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_hostile_values_in_sparse_arrays(name):
    rng = np.random.default_rng(0)
    for inputs, params in SAMPLES[name][:2]:
        choices = [["default", "row_sparse", *["csr"] * (x.ndim == 2)] for x in inputs[:2]]
        for stypes in list(itertools.product(*choices))[1:]:
            for kept in (0, 0.6):
                mixed = [spoilt(rng, x, 0.2) for x in inputs]
                for x in mixed[:2]:
                    x[rng.random(len(x)) >= kept] = 0
                attempt(name, mixed, params, stypes=stypes)
