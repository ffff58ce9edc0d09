"""Whatever the values, the sequence and signal operators give a result or an OphostError."""

import contextlib

import numpy as np
import pytest

import ophost
from ophost import autograd, nd

HOSTILE = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e20, -1e20, -1e7, 2.0**31, -1, 0, 0.5, 1e-42]
pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def spoiled(rng, array, dtype):
    rate = rng.choice([0, 0, 0.02, 0.5])
    values = rng.choice(rng.choice(HOSTILE, 3), array.shape)
    return np.where(rng.random(array.shape) < rate, values, array).astype(dtype)


def train(operator, *inputs, **params):
    arrays = [nd.array(each, dtype=each.dtype) for each in inputs]
    arrays[0].attach_grad()
    with autograd.record():
        out = operator(*arrays, **params)
    out.backward()
    return out.asnumpy(), arrays[0].grad.asnumpy()


@pytest.mark.parametrize("variant", ophost.instruction_sets())
def test_transforms(dtype, variant):
    rng = np.random.default_rng(0)
    for width in [*range(70), 131, 254, 262, 524]:
        data = spoiled(rng, rng.normal(size=(rng.integers(20), width)), dtype)
        for operator in (nd.contrib.fft, nd.contrib.ifft):
            with contextlib.suppress(ophost.ShapeError), ophost.instruction_set(variant):
                out, _ = train(operator, data)
                assert np.isfinite(out[(np.abs(data) < 1e30).all(axis=1)]).all()


def test_count_sketch(dtype):
    rng = np.random.default_rng(1)
    for _ in range(150):
        rows, width, out_dim = rng.integers(6), rng.integers(12), int(rng.integers(1, 9))
        h, s = rng.integers(out_dim, size=(1, width)), rng.normal(size=(1, width))
        inputs = [spoiled(rng, each, dtype) for each in (rng.normal(size=(rows, width)), h, s)]
        with contextlib.suppress(ophost.BoundsError):
            assert train(nd.contrib.count_sketch, *inputs, out_dim=out_dim)[0].shape[1] == out_dim


def test_div_sqrt_dim(dtype):
    rng = np.random.default_rng(2)
    for _ in range(40):
        data = spoiled(rng, rng.normal(size=rng.integers(5, size=3)), dtype)
        out, _ = train(nd.contrib.div_sqrt_dim, data)
        np.testing.assert_array_equal(np.isfinite(out), np.isfinite(data))


@pytest.mark.parametrize("variant", ophost.instruction_sets())
def test_ctc_loss(dtype, variant):
    rng = np.random.default_rng(3)
    for _ in range(400):
        frames, samples, letters, width = rng.integers([40, 4, 20, 20])
        data = rng.normal(size=(frames, samples, letters))
        inputs = [data, rng.integers(1, max(letters - 1, 2), size=(samples, width))]
        params = {"blank_label": rng.choice(["first", "last"])}
        for flag, longest in (("use_data_lengths", frames), ("use_label_lengths", width)):
            if rng.random() < 0.5:
                params[flag] = True
                inputs.append(rng.integers(longest + 1, size=samples))
        inputs = [spoiled(rng, each, dtype) for each in inputs]
        refusals = contextlib.suppress(ophost.BoundsError, ophost.ShapeError)
        with refusals, ophost.instruction_set(variant):
            loss, grad = train(nd.CTCLoss, *inputs, **params)
            assert not (loss < 0).any()
            assert np.isfinite(grad[:, ~np.isnan(loss)]).all()
            assert not grad[:, np.isinf(loss)].any()
