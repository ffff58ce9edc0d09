"""Hostile values and geometry give a deformable convolution a result or a clear error."""

import numpy as np
import pytest

import ophost
from ophost import autograd, nd

HOSTILE = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**63, -1, -1e-30, 1e-40]
OPERATORS = ["DeformableConvolution", "ModulatedDeformableConvolution"]


def train(name, rng, shape, params, out, dtype):
    points = params["num_deformable_group"] * int(np.prod(params["kernel"]))
    shapes = [
        shape,
        (shape[0], 2 * points, *out),
        *[(shape[0], points, *out)] * name.startswith("Modulated"),
        (params["num_filter"], shape[1] // params["num_group"], *params["kernel"]),
        (params["num_filter"],),
    ]
    inputs = []
    for each in shapes:
        values = np.where(rng.random(each) < 0.2, rng.choice(HOSTILE, each), rng.normal(0, 3, each))
        with np.errstate(over="ignore"):
            inputs.append(nd.array(values.astype(dtype), dtype=dtype))
        inputs[-1].attach_grad()
    with autograd.record():
        result = getattr(nd.contrib, name)(*inputs, **params)
    result.backward()
    assert result.shape == (shape[0], params["num_filter"], *out)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("variant", ophost.instruction_sets())
def test_hostile_values_on_random_shapes(name, variant):
    rng = np.random.default_rng(0)
    for _ in range(60):
        groups, deformable, filters = rng.integers(1, 4, 3).tolist()
        channels = groups * deformable * int(rng.choice([0, 1, 2, 5, 8, 17, 32]))
        extents, pad = rng.integers(0, 14, 2), rng.integers(0, 3, 2)
        kernel, stride, dilate = rng.integers(1, 4, (3, 2))
        out = np.maximum((extents + 2 * pad - (kernel - 1) * dilate - 1) // stride + 1, 0)
        window = {"kernel": kernel, "stride": stride, "dilate": dilate, "pad": pad}
        params = {key: tuple(value.tolist()) for key, value in window.items()}
        params |= {"num_filter": filters * groups, "num_group": groups}
        params["num_deformable_group"] = deformable
        shape = (int(rng.integers(0, 4)), channels, *extents.tolist())
        arguments = name, rng, shape, params, tuple(out.tolist()), rng.choice(["f4", "f8"])
        with ophost.instruction_set(variant):
            if channels and extents.all() and out.all():
                train(*arguments)
            else:
                with pytest.raises(ophost.ShapeError):
                    train(*arguments)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_largest_steps_and_padding(name):
    most = (2**31 - 1,) * 2
    params = {"kernel": (2, 2), "stride": most, "dilate": most, "pad": most}
    params |= {"num_filter": 2, "num_group": 1, "num_deformable_group": 1}
    train(name, np.random.default_rng(0), (2, 3, 4, 5), params, (2, 2), "f4")


@pytest.mark.parametrize("name", OPERATORS)
def test_an_empty_batch_of_vast_outputs(name):
    params = {"kernel": (1, 1), "pad": (2**26, 2**26)}
    params |= {"num_filter": 2, "num_group": 1, "num_deformable_group": 1}
    train(name, np.random.default_rng(0), (0, 3, 1, 1), params, (2**27 + 1,) * 2, "f4")
