"""The 8-bit operators give a result or an OphostError, whatever they are handed."""

import contextlib

import numpy as np
import pytest

import ophost
from ophost import OphostError, nd

VALUES = np.array([np.nan, np.inf, -np.inf, 0, 1e-44, -1e-38, 1, -1, 3e38, -3e38], np.float32)
ROUNDS = 150


@pytest.fixture(params=ophost.instruction_sets())
def rng(request):
    with ophost.instruction_set(request.param):
        yield np.random.default_rng(0)


def ends(rng, pairs):
    hostile = np.sort(rng.choice(VALUES, (pairs, 2)))
    chosen = np.where(rng.random((pairs, 1)) < 0.3, hostile, np.float32([-1, 2]))
    return list(chosen.reshape(-1, 1))


def levels(rng, shape, dtype=None):
    return rng.integers(-(2**31), 2**31, shape).astype(dtype or rng.choice(["int8", "uint8"]))


def test_conversions(rng):
    for _ in range(ROUNDS):
        count, out_type = rng.choice([0, 1, 33, 8200]), str(rng.choice(["int8", "uint8"]))
        reals = rng.choice(VALUES, count).astype(rng.choice(["float32", "float64"]))
        assert nd.contrib.quantize_v2(reals, out_type)[0].shape == reals.shape
        with contextlib.suppress(OphostError):
            nd.contrib.quantize(reals, *ends(rng, 1), out_type)
        with contextlib.suppress(OphostError):
            nd.contrib.requantize(levels(rng, count, "int32"), *ends(rng, 1), out_type)
        with contextlib.suppress(OphostError):
            assert not np.isnan(nd.contrib.dequantize(levels(rng, count), *ends(rng, 1))).any()


def test_dense(rng):
    for _ in range(ROUNDS):
        rows, units, depth = rng.integers(14), rng.integers(14), rng.choice([0, 1, 7, 63, 2050])
        weights = levels(rng, (units, depth), "int8"), levels(rng, units, "int8")
        with contextlib.suppress(OphostError):
            data = levels(rng, (rows, depth))
            nd.contrib.quantized_fully_connected(data, *weights, *ends(rng, 3), num_hidden=units)


def window(rng, rank):
    """Some axes have enormous strides and pads, which leave the output small."""
    far = np.where(rng.random(rank) < 0.2, 2**31 - 1, 0)
    stride, pad = (np.maximum(far, rng.integers(low, 4, rank)) for low in (1, 0))
    parts = {"kernel": rng.integers(1, 5, rank), "stride": stride, "pad": pad}
    return {name: tuple(part.tolist()) for name, part in parts.items()}


def test_convolution(rng):
    for _ in range(ROUNDS):
        rank, groups = rng.integers(1, 4), rng.integers(1, 3)
        params = window(rng, rank) | {"dilate": tuple(rng.choice([1, 1, 1, 2, 2**30], rank))}
        channels, filters = rng.integers(6), groups * rng.integers(1, 8)
        if rank == 2 and rng.random() < 0.5:
            params, channels, filters = {"kernel": (3, 3), "pad": (1, 1)}, 37, groups * 17
        data = levels(rng, (rng.integers(3), groups * channels, *rng.integers(20, size=rank)))
        weight = levels(rng, (filters, channels, *params["kernel"]), "int8")
        inputs = data, weight, levels(rng, filters, "int8"), *ends(rng, 3)
        with contextlib.suppress(OphostError):
            nd.contrib.quantized_conv(*inputs, num_filter=filters, num_group=groups, **params)


def test_pooling_and_flatten(rng):
    for _ in range(ROUNDS):
        rank = rng.integers(1, 4)
        inputs = levels(rng, rng.integers(7, size=rank + 2)), *ends(rng, 1)
        params = window(rng, rank) | {"pooling_convention": rng.choice(["valid", "full"])}
        with contextlib.suppress(OphostError):
            nd.contrib.quantized_pooling(*inputs, pool_type=rng.choice(["max", "avg"]), **params)
        with contextlib.suppress(OphostError):
            nd.contrib.quantized_flatten(*inputs)


def test_add_concat_and_channels_last_pooling(rng):
    for _ in range(ROUNDS):
        shape = rng.integers(6, size=4) * [1, 1, 1, rng.choice([1, 17])]
        inputs = levels(rng, shape), levels(rng, shape), *ends(rng, 2)
        with contextlib.suppress(OphostError):
            nd.contrib.quantized_elemwise_add(*inputs)
        with contextlib.suppress(OphostError):
            nd.contrib.quantized_concat(*inputs, dim=rng.integers(-5, 5))
        params = window(rng, 2) | {"pooling_convention": rng.choice(["valid", "full"])}
        with contextlib.suppress(OphostError):
            nd.contrib.quantized_pooling(*inputs[1:4], layout="NHWC", **params)


def test_fused_convolution(rng):
    for _ in range(ROUNDS):
        groups, reach = rng.choice([1, 1, 2, 19]), abs(rng.choice(VALUES[3:]))
        params = window(rng, 2) | {"dilate": tuple(rng.choice([1, 1, 1, 2, 2**30], 2))}
        channels, filters = rng.choice([0, 1, 1, 5]), groups * rng.choice([1, 1, 18])
        if rng.random() < 0.3:
            params, channels = {"kernel": (3, 3), "pad": (1, 1)}, 17
        data = levels(rng, (rng.integers(3), groups * channels, *rng.integers(9, size=2)))
        weight = levels(rng, (filters, channels, *params["kernel"]), "int8")
        inputs = [data, weight, levels(rng, filters, "int8"), *ends(rng, 3)]
        params |= {"num_filter": filters, "num_group": groups, "reach": reach}
        with contextlib.suppress(OphostError):
            out = nd._internal._fused_quantized_conv(*inputs, **params)[0]
            params |= {"sum_type": "uint8", "sum_reach": abs(rng.choice(VALUES[3:]))}
            nd._internal._fused_quantized_conv(*inputs, out, *ends(rng, 1), **params)
