"""Both deformable convolutions, against answers by hand and a dense NumPy statement of them."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ophost
from ophost import autograd, nd
from ophost_ops.vision.deformable import geometry

either = pytest.mark.parametrize("modulated", [False, True], ids=["plain", "modulated"])
SAME = {"kernel": (3, 3), "pad": (1, 1)}


def operator(modulated):
    contrib = nd.contrib
    return contrib.ModulatedDeformableConvolution if modulated else contrib.DeformableConvolution


def unmoved(extent, axis, params):
    """The coordinates along one axis, as (tap, output position)."""
    size, step, gap, pad = (
        params.get(name, (default, default))[axis]
        for name, default in (("kernel", 1), ("stride", 1), ("dilate", 1), ("pad", 0))
    )
    starts = np.arange(-pad, extent + pad - (size - 1) * gap, step)
    return np.arange(size)[:, None] * gap + starts


def draw(shape, params, modulated, dtype=np.float64):
    """Inputs by name, and an incoming gradient."""
    rng = np.random.default_rng(0)
    (rows, height), (columns, width) = (unmoved(shape[2 + i], i, params).shape for i in (0, 1))
    points, filters = params.get("num_deformable_group", 1) * rows * columns, params["num_filter"]
    inputs = {
        "data": rng.normal(size=shape),
        # Multiples of 1/8 are exact in float32, and often land on a pixel or a border.
        "offset": rng.integers(-20, 21, (shape[0], 2 * points, height, width)) / 8,
        "mask": rng.normal(size=(shape[0], points, height, width)),
        "weight": rng.normal(size=(filters, shape[1] // params.get("num_group", 1), rows, columns)),
        "bias": rng.normal(size=filters),
    }
    if not modulated:
        del inputs["mask"]
    grad = rng.normal(size=(shape[0], filters, height, width))
    return {name: array.astype(dtype) for name, array in inputs.items()}, grad.astype(dtype)


def train(inputs, grad, params, wanted=None):
    arrays = {name: nd.array(array, dtype=array.dtype) for name, array in inputs.items()}
    for name in wanted or arrays:
        arrays[name].attach_grad()
    with autograd.record():
        out = operator("mask" in inputs)(**arrays, **params)
    out.backward(nd.array(grad, dtype=grad.dtype))
    return {"out": out.asnumpy()} | {name: arrays[name].grad.asnumpy() for name in wanted or arrays}


def tents(coordinate, extent, modulated):
    """The weight of every pixel of an axis for each coordinate, and its slope to the right."""
    at = coordinate[..., None]
    inside = ((at > -1) if modulated else (at >= 0)) & (at < extent)
    moves = inside if modulated else inside & (at < extent - 1)
    distance = (at if modulated else np.minimum(at, extent - 1)) - np.arange(extent)
    slope = (np.floor(distance) == -1) * 1.0 - (np.floor(distance) == 0)
    return np.maximum(1 - abs(distance), 0) * inside, slope * moves


def reference(inputs, grad, params):
    data, offset, weight = inputs["data"], inputs["offset"], inputs["weight"]
    n, _, height, width = data.shape
    groups, deformable = params.get("num_group", 1), params.get("num_deformable_group", 1)
    positions, modulated = grad[0, 0].size, "mask" in inputs
    moves = offset.reshape(n, deformable, *weight.shape[2:], 2, *grad.shape[2:])
    y = unmoved(height, 0, params)[:, None, :, None] + moves[:, :, :, :, 0]
    x = unmoved(width, 1, params)[None, :, None, :] + moves[:, :, :, :, 1]
    y_weight, y_slope = tents(y.reshape(n, deformable, -1), height, modulated)
    x_weight, x_slope = tents(x.reshape(n, deformable, -1), width, modulated)
    mask = inputs["mask"].reshape(n, deformable, 1, -1) if modulated else 1
    planes = data.reshape(n, deformable, -1, height * width)

    def spread(by_y, by_x):
        return (by_y[..., :, None] * by_x[..., None, :]).reshape(n, deformable, -1, height * width)

    def sample(by_y, by_x):
        return planes @ spread(by_y, by_x).mT

    samples = sample(y_weight, x_weight)
    columns = (samples * mask).reshape(n, groups, -1, positions)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    grads = grad.reshape(n, groups, -1, positions)
    d_columns = (filters.mT @ grads).reshape(samples.shape)
    slopes = sample(y_slope, x_weight), sample(y_weight, x_slope)
    d_moves = [(d_columns * mask * each).sum(2).reshape(n, -1, positions) for each in slopes]
    results = {
        "out": (filters @ columns).reshape(grad.shape) + inputs["bias"][:, None, None],
        "data": ((d_columns * mask) @ spread(y_weight, x_weight)).reshape(data.shape),
        "offset": np.stack(d_moves, 2).reshape(offset.shape),
        "weight": (grads @ columns.mT).sum(0).reshape(weight.shape),
        "bias": grad.sum((0, 2, 3)),
    }
    if modulated:
        results["mask"] = (d_columns * samples).sum(2).reshape(inputs["mask"].shape)
    return results


def check(shape, params, modulated):
    inputs, grad = draw(shape, params, modulated)
    expected = reference(inputs, grad, params)
    for variant in ophost.instruction_sets():
        for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 1e-5)):
            with ophost.instruction_set(variant):
                found = train(*draw(shape, params, modulated, dtype), params)
            for name, array in expected.items():
                error = abs(found[name] - array).max()
                assert error <= tolerance * max(abs(array).max(), 1), (name, variant, dtype)


def grouped(filters, groups, deformable):
    return {"num_filter": filters, "num_group": groups, "num_deformable_group": deformable}


CASES = {
    "one pixel": ((1, 1, 1, 1), SAME | {"num_filter": 1}),
    "three channels, in parts": ((1, 3, 19, 23), SAME | {"num_filter": 5}),
    "whole chunks": ((2, 64, 9, 13), SAME | {"num_filter": 19}),
    "a ragged last chunk": ((1, 67, 7, 15), SAME | {"num_filter": 9}),
    "depthwise": ((2, 37, 5, 11), SAME | grouped(37, 37, 1)),
    "offsets for each channel": ((1, 35, 6, 7), SAME | grouped(10, 5, 35)),
    "groups across chunks": ((2, 90, 5, 10), SAME | grouped(14, 2, 3)),
    "blocks within groups": ((1, 128, 4, 5), SAME | grouped(8, 4, 2)),
    "the widest chunk": ((2, 270, 3, 7), {"kernel": (1, 1), "num_filter": 7}),
    "the most products": ((1, 512, 3, 3), {"kernel": (1, 1)} | grouped(512, 512, 1)),
    "many filters": ((1, 2, 4, 5), {"kernel": (2, 1), "num_filter": 700}),
    "many taps": ((1, 21, 8, 9), {"kernel": (7, 6), "pad": (2, 1), "num_filter": 3}),
    "stride and dilation": (
        (3, 14, 11, 8),
        {"kernel": (2, 3), "stride": (3, 2), "dilate": (2, 3), "pad": (1, 4)} | grouped(6, 2, 2),
    ),
}


@either
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(case, modulated):
    check(*CASES[case], modulated)


@either
@pytest.mark.parametrize("shape", [(2, 40, 21, 20), (5, 40, 10, 13)], ids=["positions", "images"])
@pytest.mark.usefixtures("host")
def test_several_bands(shape, modulated, monkeypatch):
    monkeypatch.setattr(geometry, "_BAND_POINTS", 1)
    check(shape, {"kernel": (3, 3), "pad": (1, 1)} | grouped(4, 1, 2), modulated)


def shifted(modulated, row, dx):
    data = np.array(row, np.float32).reshape(1, 1, 1, -1)
    offset = np.concatenate([np.zeros_like(data), np.full_like(data, dx)], axis=1)
    inputs = [data, offset, *[np.ones_like(data)] * modulated, np.ones((1, 1, 1, 1), np.float32)]
    return operator(modulated)(*inputs, kernel=(1, 1), num_filter=1, no_bias=True).ravel().tolist()


def test_the_two_borders():
    assert shifted(False, [1, 2], -0.5) == [0, 1.5]
    assert shifted(False, [1, 2], 0.5) == [1.5, 2]
    assert shifted(True, [1, 2], -0.5) == [0.5, 1.5]
    assert shifted(True, [1, 2], 0.5) == [1.5, 1]


@either
@pytest.mark.parametrize("dx", [2, -2, np.nan, np.inf, -np.inf, 3e38])
def test_a_sample_outside_is_zero_whatever_the_pixels(dx, modulated):
    assert shifted(modulated, [np.nan, np.inf], dx) == [0, 0]


@either
@pytest.mark.parametrize(
    "params, error",
    [
        ({"num_group": 0}, ophost.ParameterError),
        ({"num_deformable_group": 0}, ophost.ParameterError),
        ({"num_filter": 0}, ophost.ParameterError),
        ({"num_group": 3}, ophost.ParameterError),
        ({"stride": (0, 1)}, ophost.ParameterError),
        ({"dilate": (1,)}, ophost.ParameterError),
        ({"kernel": (3, 3, 3)}, ophost.ParameterError),
        ({"layout": "NCW"}, ophost.ParameterError),
        ({"num_group": 4}, ophost.ShapeError),
        ({"num_deformable_group": 4}, ophost.ShapeError),
        ({"num_deformable_group": 2}, ophost.ShapeError),
        ({"dilate": (9, 1)}, ophost.ShapeError),
    ],
)
def test_refusals(params, error, modulated):
    valid = SAME | {"num_filter": 4}
    inputs, _ = draw((1, 6, 4, 5), valid, modulated)
    with pytest.raises(error):
        operator(modulated)(**inputs, **valid | params)


@either
def test_an_empty_batch_has_zero_gradients(modulated):
    params = SAME | {"num_filter": 2}
    found = train(*draw((0, 3, 4, 5), params, modulated), params)
    assert found["out"].shape == (0, 2, 4, 5)
    assert not found["weight"].any() and not found["bias"].any()


@either
def test_each_gradient_alone(modulated):
    params = SAME | grouped(6, 2, 2)
    inputs, grad = draw((2, 10, 5, 7), params, modulated)
    together = train(inputs, grad, params)
    for name in inputs:
        assert np.array_equal(train(inputs, grad, params, [name])[name], together[name])


@either
@pytest.mark.parametrize("shape", [(1, 3, 40, 41), (1, 80, 20, 21), (3, 32, 15, 17)])
def test_same_bits_on_any_number_of_threads(shape, modulated):
    params = SAME | {"num_filter": 12}
    inputs, grad = draw(shape, params, modulated, np.float32)
    before, results = ophost.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.append(train(inputs, grad, params))
    finally:
        ophost.set_num_threads(before)
    for name, array in results[0].items():
        assert all(np.array_equal(other[name], array) for other in results[1:]), name


@either
def test_an_image_does_not_depend_on_its_batch(modulated):
    params = SAME | {"num_filter": 4}
    inputs, grad = draw((3, 5, 19, 21), params, modulated, np.float32)
    inputs["data"][::2] = grad[::2] = np.nan
    alone = {name: x if name in ("weight", "bias") else x[1:2] for name, x in inputs.items()}
    batch, single = train(inputs, grad, params), train(alone, grad[1:2], params)
    for name in single.keys() - {"weight", "bias"}:
        assert np.array_equal(batch[name][1:2], single[name]), name


def test_a_nan_stays_in_its_group():
    params = SAME | grouped(2, 2, 2)
    inputs, grad = draw((1, 6, 5, 7), params, True, np.float32)
    inputs["data"][:, 3:] = inputs["mask"][:, 9:] = grad[:, 1] = np.nan
    found = train(inputs, grad, params)
    for name in ("out", "data", "offset", "mask"):
        assert np.isfinite(np.split(found[name], 2, axis=1)[0]).all(), name
    assert np.isfinite(found["weight"][0]).all()


def test_no_column_buffer_for_a_whole_image():
    # In a process of its own, whose peak also counts what C allocates.
    script = """
        import resource, sys
        from ophost import autograd, nd

        def peak_after(side):
            shapes = (1, 128, side, side), (1, 98, side, side), (1, 128, 7, 7)
            inputs = [nd.ones(shape) for shape in shapes]
            for array in inputs:
                array.attach_grad()
            with autograd.record():
                out = nd.contrib.DeformableConvolution(
                    *inputs, kernel=(7, 7), pad=(3, 3), num_filter=1, no_bias=True
                )
            out.backward()
            unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

        small = peak_after(8)
        print(peak_after(128) - small)
    """
    growth = int(subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)]))
    column_buffer = 128 * 49 * 128 * 128 * 4
    assert growth < column_buffer / 4
