"""Random float32 layers, large enough for every block to have a remainder, against float64."""

import numpy as np
import pytest

import ophost
from ophost import ShapeError, nd, sym
from training_pass import assert_all_close, train


def random_layer(rng):
    groups, is_winograd = int(rng.choice([1, 1, 1, 2, 17])), rng.random() < 0.4
    channels, filters = (groups * int(rng.integers(1, 80 // groups**2 + 2)) for _ in range(2))

    def pair(*choices):
        return tuple(rng.choice(choices, 2).tolist())

    params = {"kernel": (3, 3), "pad": pair(0, 1, 1, 4), "num_filter": filters, "num_group": groups}
    if not is_winograd:
        params |= {"kernel": pair(1, 2, 3, 5), "stride": pair(1, 2, 3), "dilate": pair(1, 1, 3)}
    return (int(rng.integers(1, 4)), channels, *pair(*range(1, 30))), params | {"no_bias": False}


@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize("filters", [64, 131, 300])
@pytest.mark.parametrize("kernel, stride, side", [(1, 1, 17), (1, 2, 9), (3, 2, 13)])
def test_skipping_zeros_changes_no_result(kernel, stride, side, filters, name, variant):
    params = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "pad": (kernel // 2,) * 2}
    layer = getattr(sym, name)(sym.Variable("data"), num_filter=filters, no_bias=True, **params)
    rng, (shapes, _, _) = np.random.default_rng(0), layer.infer_shape(data=(2, 128, side, side))
    data, weight = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    data = np.maximum(data, 0)
    data[1, 5, 2, 2] = np.nan

    def run(data):
        with ophost.instruction_set(variant):
            return layer.bind(ophost.cpu(), [data, weight]).forward()[0].asnumpy()

    # Values that are too small to count, but that cannot be skipped.
    np.testing.assert_allclose(run(data), run(data + np.float32(1e-20)), rtol=0, atol=1e-15)
    assert np.isnan(run(data)[1]).any() and not np.isnan(run(data)[0]).any()
    weight[0, 0] = np.inf
    assert np.isnan(run(np.zeros_like(data))[:, 0, 0, 0]).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
def test_random_layers(name, variant, seed):
    rng, tried = np.random.default_rng(seed), 0
    while tried < 12:
        shape, params = random_layer(rng)
        layer = getattr(sym, name)(sym.Variable("data"), **params)
        try:
            shapes, (out_shape,), _ = layer.infer_shape(data=shape)
        except ShapeError:
            continue
        *inputs, head = (rng.normal(size=s).astype(np.float32) for s in (*shapes, out_shape))
        wide = [x.astype(np.float64) for x in (*inputs, head)]
        expected = train(getattr(nd, name), wide[:-1], wide[-1], **params)
        with ophost.instruction_set(variant):
            found = train(getattr(nd, name), inputs, head, **params)
            (fused,) = layer.bind(ophost.cpu(), inputs).forward()
        assert_all_close([*found, fused.asnumpy()], [*expected, expected[0]], 2e-5)
        tried += 1
