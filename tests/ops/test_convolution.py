"""Convolution and Deconvolution, against a sum over the taps."""

import itertools

import numpy as np
import pytest

import ophost
from ophost import ParameterError, ShapeError, autograd, nd
from ophost_ops.common.window import Window
from ophost_ops.nn import convolution_columns
from ophost_ops.nn.tiled import winograd
from ophost_ops.nn.tiled.direct import Layer
from ophost_ops.nn.tiled.winograd import Winograd
from training_pass import assert_all_close, assert_same_bits_on_any_threads, noise, train

# The images' shape, filters, groups, kernel, stride, dilate, pad.
CASES = [
    ((2, 3, 11), 4, 1, (3,), (2,), (2,), (3,)),
    ((3, 4, 7, 9), 6, 2, (3, 2), (1, 2), (1, 1), (1, 0)),
    ((2, 2, 8, 5), 3, 1, (2, 3), (3, 1), (2, 1), (7, 1)),
    ((2, 4, 4, 5, 6), 2, 2, (2, 3, 1), (1, 2, 2), (2, 1, 1), (1, 1, 0)),
    ((5, 6, 3, 4), 4, 2, (1, 1), (1, 1), (1, 1), (0, 0)),
    ((2, 3, 5, 4), 2, 1, (1, 1), (2, 2), (1, 1), (0, 0)),
    ((4, 2, 3, 3), 9, 1, (3, 2), (1, 1), (1, 1), (0, 0)),  # more filters than positions
    ((2, 3, 6, 5), 6, 3, (3, 3), (1, 1), (1, 1), (1, 1)),
    # Depthwise.
    ((2, 3, 70), 3, 3, (4,), (1,), (1,), (2,)),
    ((3, 5, 9, 37), 5, 5, (3, 3), (1, 1), (1, 1), (1, 1)),
    ((1, 2, 15, 21), 2, 2, (5, 5), (1, 1), (1, 1), (1, 6)),
    ((2, 3, 12, 71), 3, 3, (3, 3), (2, 2), (1, 1), (1, 1)),
    ((2, 2, 13, 17), 2, 2, (5, 5), (1, 3), (2, 1), (4, 0)),
    ((1, 2, 9, 8), 2, 2, (1, 2), (3, 4), (1, 2), (0, 3)),
    ((2, 2, 5, 6, 7), 2, 2, (3, 2, 3), (2, 1, 2), (1, 2, 1), (1, 0, 2)),
    ((1, 2, 3, 2), 2, 2, (2, 2), (1, 3), (1, 1), (0, 1)),
    ((1, 2, 3, 4), 2, 2, (3, 3), (1, 1), (40, 40), (40, 40)),  # nearly all padding
]
DTYPES = [(np.float32, 2e-5), (np.float64, 1e-12)]


def by_taps(images, weight, groups, stride, dilate, pad):
    """The convolution; noise of its shape; and for that gradient, those of images and weight."""
    padded = np.pad(images.astype(float), [(0, 0), (0, 0), *((p, p) for p in pad)])
    axes = list(zip(padded.shape[2:], weight.shape[2:], stride, dilate, strict=True))
    extents = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]
    head = noise((len(images), len(weight), *extents), images.dtype, seed=2)
    out, d_padded, d_weight = np.zeros(head.shape), np.zeros(padded.shape), np.zeros(weight.shape)
    filters, channels = len(weight) // groups, weight.shape[1]
    for group, *tap in np.ndindex(groups, *weight.shape[2:]):
        f, c = (slice(group * n, (group + 1) * n) for n in (filters, channels))
        steps = zip(tap, extents, stride, dilate, strict=True)
        seen = (slice(None), c, *(slice(t * d, t * d + n * s, s) for t, n, s, d in steps))
        matrix, others = weight[f, :, *tap].astype(float), [0, *range(2, head.ndim)]
        out[:, f] += np.einsum("nc...,fc->nf...", padded[seen], matrix)
        d_padded[seen] += np.einsum("nf...,fc->nc...", head[:, f], matrix)
        d_weight[f, :, *tap] = np.tensordot(head[:, f], padded[seen], (others, others))
    inside = [slice(p, p + n) for p, n in zip(pad, images.shape[2:], strict=True)]
    return out, head, d_padded[:, :, *inside], d_weight


def check_both(case, dtype, tolerance, channels_last=False):
    shape, filters, groups, kernel, stride, dilate, pad = case
    images = noise(shape, dtype)
    weight = noise((filters, shape[1] // groups, *kernel), dtype, seed=1)
    features, head, d_images, d_weight = by_taps(images, weight, groups, stride, dilate, pad)
    params = {"kernel": kernel, "stride": stride, "dilate": dilate, "pad": pad, "num_group": groups}
    if channels_last:
        params["layout"] = f"N{'DHW'[-len(kernel) :]}C"
    axes = zip(shape[2:], kernel, stride, dilate, pad, strict=True)
    adj = tuple((n + 2 * p - (k - 1) * d - 1) % s for n, k, s, d, p in axes)

    def arranged(*arrays):
        return [np.moveaxis(x, 1, -1) if channels_last and x.ndim > 1 else x for x in arrays]

    for op, data, incoming, out, d_data, own in [
        (nd.Convolution, images, head, features, d_images, {}),
        (nd.Deconvolution, head, images, d_images, features, {"adj": adj, "no_bias": False}),
    ]:
        bias = noise(out.shape[1:2], dtype)
        biased = out + bias.reshape(-1, *[1] * len(kernel))
        d_bias = incoming.sum(axis=(0, *range(2, out.ndim)), dtype=float)
        *inputs, incoming = arranged(data, weight, bias, incoming)
        found = train(op, inputs, incoming, num_filter=len(bias), **params, **own)
        assert_all_close(found, arranged(biased, d_data, d_weight, d_bias), tolerance)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("dtype, tolerance", DTYPES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_values_and_gradients(case, dtype, tolerance, channels_last):
    check_both(case, dtype, tolerance, channels_last)


# Sizes at which tiles, panels and blocks of channels are several, and have remainders.
ONES = (1, 1)
LARGER = [
    ((2, 19, 13, 18), 37, 1, (3, 3), ONES, ONES, ONES),
    ((1, 70, 9, 11), 21, 1, (3, 3), ONES, ONES, (0, 3)),
    ((3, 16, 47, 50), 16, 1, (3, 3), ONES, ONES, (1, 0)),
    ((1, 150, 8, 12), 24, 1, (3, 3), ONES, ONES, ONES),
    ((2, 27, 11, 9), 70, 1, (3, 3), (2, 2), ONES, ONES),
    ((2, 3, 41, 37), 20, 1, (7, 7), (2, 2), ONES, (3, 3)),
    ((2, 66, 5, 6), 42, 2, (2, 3), ONES, (2, 1), ONES),
    ((3, 200, 11, 13), 19, 1, ONES, ONES, ONES, (0, 0)),
    ((2, 40, 15, 14), 18, 2, ONES, ONES, ONES, (0, 0)),
    ((1, 5, 2, 2), 9, 1, (3, 3), (4, 4), ONES, ONES),
]


@pytest.mark.parametrize("case", LARGER, ids=str)
@pytest.mark.parametrize("variant", ophost.instruction_sets())
def test_float32_on_each_instruction_set(case, variant):
    with ophost.instruction_set(variant):
        check_both(case, np.float32, 2e-5)
        check_both(case, np.float32, 2e-5, channels_last=True)


@pytest.mark.parametrize("case", LARGER[:4], ids=str)
def test_the_first_larger_cases_take_winograds_method(case):
    (count, channels, *extents), filters, _, *rest = case
    assert Winograd.pays(Window.over(extents, *rest), count, Layer(1, channels, filters, 9), False)


def test_a_gradient_of_many_tiles_is_summed_in_parts(monkeypatch, host):
    monkeypatch.setattr(winograd, "_GRADIENT_FLOATS", 1)
    check_both(LARGER[2], np.float32, 2e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(value):
    data, weight = np.ones((2, 32, 16, 16), np.float32), np.ones((32, 32, 3, 3), np.float32)
    data[1, 5, 8, 3] = value
    out, _, d_weight = train(
        nd.Convolution,
        [data, weight],
        np.ones((2, 32, 14, 14), np.float32),
        kernel=(3, 3),
        num_filter=32,
        no_bias=True,
    )
    expected, d_expected = np.full(out.shape, 288.0), np.full(weight.shape, 392.0)
    expected[1, :, 6:9, 1:4] = d_expected[:, 5] = value
    np.testing.assert_allclose(out, expected, rtol=1e-5)
    np.testing.assert_allclose(d_weight, d_expected, rtol=1e-5)


def test_one_array_serves_as_the_weight_of_different_layers():
    data, weight = noise((1, 3, 3, 3), np.float32), noise((3, 3, 3, 3), np.float32, seed=1)
    kept = nd.array(weight)
    for op, layout in itertools.product((nd.Convolution, nd.Deconvolution), ("NCHW", "NHWC")):
        params = {"kernel": (3, 3), "num_filter": 3, "no_bias": True, "layout": layout}
        found = op(nd.array(data), kept, **params).asnumpy()
        assert np.array_equal(found, op(data, weight, **params))


@pytest.mark.parametrize("case", CASES[:8], ids=str)
@pytest.mark.parametrize("most_columns", [1, 200, 1500])
def test_a_small_column_buffer_changes_nothing(case, most_columns, monkeypatch, host):
    monkeypatch.setattr(convolution_columns, "_MOST_COLUMNS", most_columns)
    check_both(case, np.float64, 1e-12)


@pytest.mark.parametrize("target, first", [((5,), 1), ((4,), 2), ((3,), 2), ((2,), 13), ((0,), 1)])
def test_target_shape_crops_the_start_first(target, first):
    data, weight = np.array([[[1.0, 10]]]), np.array([[[1.0, 2, 3]]])
    out = nd.Deconvolution(data, weight, kernel=3, stride=2, target_shape=target, num_filter=1)
    assert (out.shape[2], out[0, 0, 0]) == (target[0] or 5, first)


@pytest.mark.parametrize(
    "params, error",
    [
        ({"target_shape": (9, 9)}, ShapeError),
        ({"target_shape": (3,)}, ParameterError),
        ({"pad": (2, 0)}, ShapeError),
        ({"stride": (0, 1)}, ParameterError),
        ({"stride": (1,)}, ParameterError),
        ({"layout": "NCW"}, ParameterError),
    ],
)
def test_deconvolution_refuses(params, error):
    with pytest.raises(error):
        nd.Deconvolution(*nd.ones((2, 1, 1, 2, 2)), kernel=(2, 2), num_filter=1, **params)


@pytest.mark.parametrize("op", [nd.Convolution, nd.Deconvolution], ids=["conv", "deconv"])
@pytest.mark.parametrize("groups", [1, 2])
def test_an_empty_batch_has_zero_gradients(op, groups):
    inputs = [np.ones((0, 2, 5)), np.ones((2, 2 // groups, 3)), np.ones(2)]
    out, _, *grads = train(op, inputs, kernel=3, num_filter=2, num_group=groups, no_bias=False)
    assert out.size == 0 and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("groups", [1, 2, 24])
def test_threads_do_not_change_the_bits(groups):
    inputs = [noise(shape, np.float32) for shape in [(3, 24, 33, 35), (24, 24 // groups, 3, 3)]]
    params = {"kernel": (3, 3), "num_filter": 24, "num_group": groups, "no_bias": True}
    assert_same_bits_on_any_threads(lambda: train(nd.Convolution, inputs, **params))


def test_an_infinity_reaches_only_the_depthwise_gradients_that_it_enters():
    def gradients(data, weight):
        arrays = [nd.array(data), nd.array(weight)]
        for array in arrays:
            array.attach_grad()
        with autograd.record():
            out = nd.Convolution(*arrays, kernel=(2, 2), num_filter=2, num_group=2, no_bias=True)
        out.backward()
        return [array.grad.asnumpy() for array in arrays]

    data, weight, inf = np.ones((1, 2, 3, 3)), np.ones((2, 1, 2, 2)), np.inf
    spoilt_data, spoilt_weight = data.copy(), weight.copy()
    spoilt_data[0, 0, 0, 2] = spoilt_weight[0, 0, 0, 0] = inf
    assert gradients(spoilt_data, weight)[1][:, 0].tolist() == [[[4, inf], [4, 4]], [[4, 4]] * 2]
    assert gradients(data, spoilt_weight)[0][0, 0].tolist() == [
        [inf, inf, 1],
        [inf, inf, 2],
        [1, 2, 1],
    ]
