"""Adaptive pooling, resizing and sampling along a grid, against dense matrices."""

import itertools
import math

import numpy as np
import pytest

import ophost
from ophost import autograd, nd

resize, adaptive = nd.contrib.BilinearResize2D, nd.contrib.AdaptiveAvgPooling2D


def train(op, inputs, head, **params):
    """The output, and the gradient of each input."""
    arrays = [nd.array(each, dtype=each.dtype) for each in inputs]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        out = op(*arrays, **params)
    out.backward(nd.array(head, dtype=out.dtype))
    return out.asnumpy(), *(array.grad.asnumpy() for array in arrays)


def tents(positions, extent):
    return np.maximum(1 - abs(np.arange(extent) - positions[..., None]), 0)


def axis_matrix(kind, old, new):
    if kind == "corners":
        return tents(np.linspace(0, old - 1, new), old)
    if kind == "edges":
        return tents(np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1), old)
    matrix = np.zeros((new, old))
    for i in range(new):
        matrix[i, i * old // new : math.ceil((i + 1) * old / new)] = 1
    return matrix / matrix.sum(1, keepdims=True)


def resample(data, kind, size):
    if kind == "means":
        return adaptive(data, size)
    return resize(data, *size, align_corners=kind == "corners")


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("kind", ["means", "corners", "edges"])
def test_every_pair_of_sizes(kind, dtype, tolerance):
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (1, 37), (3, 2), (7, 7), (7, 16), (20, 7), (33, 69), (150, 5)]
    for old, new, planes in itertools.product(sizes, sizes, (1, 11)):
        data, head = (rng.normal(size=(1, planes, *size)).astype(dtype) for size in (old, new))
        y, x = (axis_matrix(kind, *pair) for pair in zip(old, new, strict=True))
        for variant in ophost.instruction_sets():
            with ophost.instruction_set(variant):
                out, d_data = train(resample, [data], head, kind=kind, size=new)
            np.testing.assert_allclose(out, y @ data @ x.T, rtol=tolerance, atol=tolerance)
            np.testing.assert_allclose(d_data, y.T @ head @ x, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (30, 2)])
@pytest.mark.parametrize("kind", ["means", "edges"])
def test_a_plane_gives_the_same_bits_alone(kind, size):
    data = np.random.default_rng(0).normal(size=(40, 1, 3, 70)).astype(np.float32)
    alone = [resample(image[None], kind, size) for image in data]
    np.testing.assert_array_equal(np.concatenate(alone), resample(data, kind, size))


def test_resizing_to_one_pixel_samples_the_middle():
    assert resize(np.array([[[[1.0, 2], [3, 4]]]]), align_corners=False).item() == 2.5


def test_resize_gradient_keeps_the_axes_apart():
    head = np.arange(32.0).reshape(1, 1, 8, 4)
    _, d_data = train(resample, [np.zeros((1, 1, 4, 2))], head, kind="edges", size=(8, 4))
    assert d_data.ravel()[:4].tolist() == [12.5, 19.5, 42.5, 49.5]


def test_an_infinite_pixel_spares_its_exact_neighbour():
    out = resize(np.array([[[[1, np.inf]]]]), 1, 3)
    assert out.ravel().tolist() == [1, np.inf, np.inf]


@pytest.mark.parametrize(
    "params, size",
    [
        ({"scale_width": 0.29, "height": 4}, (4, 29)),
        ({"scale_height": 1.5, "width": 3}, (7, 3)),
        ({"scale_height": 2, "scale_width": 2, "mode": "odd_scale"}, (9, 200)),
        ({"mode": "to_even_down"}, (4, 100)),
        ({"mode": "to_even_up"}, (6, 100)),
        ({"mode": "to_odd_down"}, (5, 99)),
        ({"mode": "to_odd_up"}, (5, 101)),
    ],
)
def test_sizes_of_each_mode(params, size):
    assert resize(np.zeros((1, 1, 5, 100)), **params).shape[2:] == size


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-4), (np.float64, 1e-12)])
def test_sampling_along_a_grid(dtype, tolerance):
    rng = np.random.default_rng(1)
    data, head = rng.normal(size=(2, 19, 5, 8)), rng.normal(size=(2, 19, 17, 23))
    grid = rng.uniform(-1.7, 1.7, (2, 2, 17, 23))
    x_at, y_at = (grid[:, 0] + 1) * 3.5, (grid[:, 1] + 1) * 2
    x, y = tents(x_at, 8), tents(y_at, 5)
    x_slope = (x > 0) * np.sign(np.arange(8) - x_at[..., None]) * 3.5
    y_slope = (y > 0) * np.sign(np.arange(5) - y_at[..., None]) * 2
    pairs = ((y, x_slope), (y_slope, x))
    expected = (
        np.einsum("ncyx,nijy,nijx->ncij", data, y, x),
        np.einsum("ncij,nijy,nijx->ncyx", head, y, x),
        np.stack([np.einsum("ncij,ncyx,nijy,nijx->nij", head, data, *p) for p in pairs], 1),
    )
    found = train(nd.BilinearSampler, [data.astype(dtype), grid.astype(dtype)], head)
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, rtol=tolerance, atol=tolerance)


def test_an_affine_grid():
    grid = nd.GridGenerator(np.array([[1.0, 2, 3, 4, 5, 6]]), "affine", (2, 3))
    assert grid.tolist() == [[[[0, 1, 2], [4, 5, 6]], [[-3, 1, 5], [7, 11, 15]]]]


def test_a_flow_of_one_pixel_shifts_the_map():
    data, flow = np.arange(1.0, 16).reshape(1, 1, 3, 5), np.zeros((1, 2, 3, 5))
    flow[:, 0] = 1
    out = nd.BilinearSampler(data, nd.GridGenerator(flow, "warp"))
    assert out[0, 0].tolist() == [[2, 3, 4, 5, 0], [7, 8, 9, 10, 0], [12, 13, 14, 15, 0]]


@pytest.mark.parametrize(
    "op, shapes, params",
    [
        (adaptive, [(2, 40, 31, 45)], {"output_size": 6}),
        (resize, [(2, 9, 31, 45)], {"height": 70, "width": 99}),
        (nd.BilinearSampler, [(2, 20, 9, 11), (2, 2, 30, 31)], {}),
        (nd.GridGenerator, [(4, 6)], {"transform_type": "affine", "target_shape": (70, 99)}),
    ],
)
def test_same_bits_on_any_number_of_threads(op, shapes, params):
    rng = np.random.default_rng(2)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    head = rng.normal(size=op(*inputs, **params).shape)
    results, before = set(), ophost.get_num_threads()
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.add(tuple(x.tobytes() for x in train(op, inputs, head, **params)))
    finally:
        ophost.set_num_threads(before)
    assert len(results) == 1
