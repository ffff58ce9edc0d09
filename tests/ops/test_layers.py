"""Rectifiers, dropout, resizing, normalisations and loss layers, against plain NumPy."""

import math

import numpy as np
import pytest

import ophost
from ophost import autograd, nd


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def train(op, inputs, head=None, **params):
    """The first output, then the gradient of each input."""
    arrays = [nd.array(x, dtype=x.dtype) for x in inputs]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        out = getattr(nd, op)(*arrays, **params)
    out = out[0] if isinstance(out, list | tuple) else out
    head = normal(*out.shape, seed=9) if head is None else head
    out.backward(nd.array(head, dtype=out.dtype))
    return [out.asnumpy(), *(array.grad.asnumpy() for array in arrays)]


def close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(5, 3), (700, 37), (3, 5, 63), (3, 5, 64), (2, 3, 91, 93)])
@pytest.mark.parametrize("shared", [False, True])
def test_prelu(shape, shared):
    x, head = normal(*shape), normal(*shape, seed=1)
    gamma = normal(1 if shared else shape[1], seed=2)
    slopes = gamma.reshape(-1, *[1] * (len(shape) - 2))
    out, d_x, d_gamma = train("LeakyReLU", [x, gamma], head, act_type="prelu")
    assert np.array_equal(out, np.where(x > 0, x, x * slopes))
    assert np.array_equal(d_x, np.where(x > 0, head, head * slopes))
    terms = (head.astype(float) * np.minimum(x, 0)).swapaxes(0, 1)
    close(d_gamma, terms.reshape(len(gamma), -1).sum(axis=1))


def test_elu_keeps_its_digits_near_zero_and_saturates():
    x = np.float32([-np.inf, -100, -3, -1e-3, -1e-12, 0, 2, 1e30, np.inf])
    expected = np.where(x > 0, x, 0.5 * np.expm1(np.minimum(x, 0)))
    np.testing.assert_allclose(nd.LeakyReLU(x, act_type="elu", slope=0.5), expected, rtol=1e-6)


def test_gelu_and_selu():
    x = normal(8192 + 37) * 3
    close(nd.LeakyReLU(x, act_type="gelu"), [v * (1 + math.erf(v / 2**0.5)) / 2 for v in x])
    close(nd.LeakyReLU(np.float32([-50, 1]), act_type="selu"), [-1.7580993, 1.050701])


def test_rrelu_draws_slopes_only_in_training():
    x, params = np.float32([2] + [-1] * 999), {"lower_bound": 0.25, "upper_bound": 0.75}
    assert nd.LeakyReLU(x, act_type="rrelu", **params)[0].tolist() == [2] + [-0.5] * 999
    out, d_x = train("LeakyReLU", [x], np.ones(1000), act_type="rrelu", **params)
    assert np.array_equal(out, x * d_x)
    assert 0.25 <= d_x[1:].min() < 0.3 and 0.7 < d_x[1:].max() <= 0.75


def test_dropout_rate_scale_and_seed():
    ones = np.ones((200, 100), np.float32)
    ophost.random.seed(1)
    out, d_x = train("Dropout", [ones], ones, p=0.75)
    assert set(np.unique(out)) == {0, 4} and abs(out.mean() - 1) < 0.05
    assert np.array_equal(d_x, out)
    assert not np.array_equal(nd.Dropout(ones, p=0.75, mode="always"), out)
    ophost.random.seed(1)
    assert np.array_equal(nd.Dropout(ones, p=0.75, mode="always"), out)


def test_dropout_shares_a_fate_along_axes():
    out = nd.Dropout(np.ones((50, 3, 4), np.float32), mode="always", axes=(1,))
    assert (out == out[:, :1]).all() and not (out == out[:, :, :1]).all()


def test_dropout_passes_data_and_gradient_outside_training():
    x = nd.array([1, 2])
    x.attach_grad()
    with autograd.record(train_mode=False):
        out = nd.Dropout(x, p=0.9)
    out.backward()
    assert (out.asnumpy().tolist(), x.grad.asnumpy().tolist()) == ([1, 2], [1, 1])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("widths", [(0, 2, 3, 0), (2, 2, 3, 3), (0, 0, 0, 0), (1, 0, 0, 2, 3, 1)])
def test_pad_is_numpys(mode, widths):
    x = np.arange(144).reshape((2, 6, 3, 4) if len(widths) == 4 else (2, 3, 2, 3, 4))
    pad_width = (0, 0, 0, 0, *widths)
    options = {"constant_values": -7} if mode == "constant" else {}
    expected = np.pad(x, np.reshape(pad_width, (-1, 2)), mode, **options)
    assert np.array_equal(nd.pad(x, mode, pad_width, -7), expected)


def test_centred_crop_leans_to_the_top_left():
    out = nd.Crop(np.arange(25).reshape(1, 1, 5, 5), h_w=(2, 2), center_crop=True)
    assert out.ravel().tolist() == [6, 7, 11, 12]


def test_lrn_over_several_strips():
    x = normal(2, 7, 23, 29)
    squares = np.pad(x.astype(float) ** 2, [(0, 0), (2, 2), (0, 0), (0, 0)])
    sums = sum(squares[:, i : i + 7] for i in range(5))
    close(nd.LRN(x, alpha=0.9, nsize=5), x * (2 + 0.9 / 5 * sums) ** -0.75)


def test_lrn_keeps_a_nan_inside_its_window():
    x = np.float32([np.nan, 1, 1, 1]).reshape(1, 4, 1, 1)
    assert np.isnan(nd.LRN(x, nsize=3)).ravel().tolist() == [True, True, False, False]


@pytest.mark.parametrize("mode, axes", [("instance", (1, 2)), ("channel", 1), ("spatial", 2)])
@pytest.mark.parametrize("shape", [(3, 37, 1), (5, 7, 515)])
def test_l2_normalization(mode, axes, shape):
    x = normal(*shape)
    expected = x / np.sqrt((x.astype(float) ** 2).sum(axes, keepdims=True) + 0.01)
    close(nd.L2Normalization(x, 0.01, mode), expected)


def standardised(x, axes, eps):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_layer_norm_and_its_weight_gradients(axis):
    x, head = normal(9, 70, 67), normal(9, 70, 67, seed=1)
    gamma, beta = normal(2, x.shape[axis], seed=2)
    out, _, d_gamma, d_beta = train("LayerNorm", [x, gamma, beta], head, axis=axis)
    unit, head = np.moveaxis(standardised(x, axis, 1e-5), axis, -1), np.moveaxis(head, axis, -1)
    close(np.moveaxis(out, axis, -1), unit * gamma + beta)
    close(d_gamma, (head * unit).sum((0, 1)), 2e-4)
    close(d_beta, head.sum((0, 1), dtype=float), 2e-4)


def test_instance_and_group_norm():
    x, (gamma, beta) = normal(3, 6, 41), normal(2, 6, 1, seed=1)
    close(nd.InstanceNorm(x, gamma[:, 0], beta[:, 0]), standardised(x, 2, 1e-3) * gamma + beta)
    unit = standardised(x.reshape(3, 2, -1), 2, 1e-5)
    close(nd.GroupNorm(x, gamma[:, 0], beta[:, 0], 2), unit.reshape(x.shape) * gamma + beta)
    by_group = (unit * gamma[:2] + beta[:2]).reshape(x.shape)
    close(nd.GroupNorm(x, gamma[:2, 0], beta[:2, 0], 2), by_group)


@pytest.mark.parametrize("dtype, offset", [(np.float32, 1e6), (np.float64, 1e14)])
def test_variance_survives_a_large_mean(dtype, offset):
    x, ones = (offset + np.tile([-1, 1], (1, 50))).astype(dtype), np.ones(100, dtype)
    _, mean, std = nd.LayerNorm(x, ones, ones, eps=0, output_mean_var=True)
    assert (mean.item(), std.item()) == (offset, 1)


@pytest.mark.parametrize(
    "op, expected",
    [
        ("LinearRegressionOutput", [[-1.5, 0]]),
        ("MAERegressionOutput", [[-1.5, 0]]),
        ("LogisticRegressionOutput", [[-0.75, 0.75]]),
    ],
)
def test_regression_gradient_is_per_sample_and_ignores_the_head(op, expected):
    inputs = [np.float32([[0, 0]]), np.float32([[1, 0]])]
    _, d_data, d_label = train(op, inputs, grad_scale=3)
    assert (d_data.tolist(), d_label.tolist()) == (expected, [[0, 0]])


def test_make_loss_with_nothing_valid():
    _, d_x = train("MakeLoss", [np.float32([0, -1])], normalization="valid", grad_scale=2)
    assert d_x.tolist() == [2, 2]


def test_softmax_output_with_labels_that_are_no_class():
    inputs = [np.zeros((4, 2), np.float32), np.float32([1, -1, 7, np.nan])]
    assert train("SoftmaxOutput", inputs)[1].tolist() == [[0.5, -0.5]] + [[0.5, 0.5]] * 3
    assert train("Softmax", inputs, use_ignore=True)[1][:2].tolist() == [[0.5, -0.5], [0, 0]]


def test_softmax_output_with_out_grad_is_weighted_by_the_head():
    inputs = [np.zeros((1, 2), np.float32), np.float32([0])]
    assert train("SoftmaxOutput", inputs, [[2, 6]], out_grad=True)[1].tolist() == [[-1, 3]]


def test_softmax_output_flattens_a_sample_unless_told_otherwise():
    data, labels = np.zeros((1, 2, 4), np.float32), np.zeros((1, 2), np.float32)
    assert (nd.SoftmaxOutput(data, labels) == 1 / 8).all()
    assert (nd.SoftmaxOutput(data, labels, preserve_shape=True) == 1 / 4).all()
    assert train("SoftmaxOutput", [data, np.float32([5])])[1][0, 1, 1] == -7 / 8
    with pytest.raises(ophost.ShapeError, match="preserve_shape"):
        train("SoftmaxOutput", [data, labels])


def test_softmax_cross_entropy_sums_the_batch():
    inputs = [np.log(np.float32([[1, 3], [1, 1]])), np.float32([0, 1])]
    out, d_data, _ = train("softmax_cross_entropy", inputs, [2])
    close(out, [math.log(8)])
    close(d_data, [[-1.5, 1.5], [1, -1]])


@pytest.mark.parametrize("mode", ["concat", "sum"])
@pytest.mark.parametrize("scale", [2, 4, 6])
def test_nearest_upsampling(mode, scale):
    coarse, fine = normal(2, 3, 5, 37), normal(2, 3, 10, 74)
    parts = [np.kron(x, np.ones((k, k), x.dtype)) for x, k in [(coarse, scale), (fine, scale // 2)]]
    out = nd.UpSampling(coarse, fine, scale=scale, sample_type="nearest", multi_input_mode=mode)
    assert np.array_equal(out, sum(parts) if mode == "sum" else np.concatenate(parts, axis=1))


def test_bilinear_upsampling_interpolates_with_a_tent_filter():
    tent = np.float32([1, 3, 3, 1]) / 4
    data, weight = np.float32([[[[0, 4]] * 2]]), np.outer(tent, tent)[None, None]
    out = nd.UpSampling(data=data, weight=weight, scale=2, sample_type="bilinear")
    assert out[0, 0, 1].tolist() == [0, 1, 3, 3]


LARGE = [
    ("UpSampling", [(3, 5, 41, 67)], {"scale": 2, "sample_type": "nearest"}),
    ("LeakyReLU", [(6, 9, 51, 53), (9,)], {"act_type": "prelu"}),
    ("LeakyReLU", [(70001,)], {"act_type": "gelu"}),
    ("LeakyReLU", [(70001,)], {"act_type": "elu"}),
    ("LRN", [(3, 7, 41, 43)], {"nsize": 3, "alpha": 0.5}),
    ("L2Normalization", [(5, 37, 601)], {"mode": "channel"}),
    ("L2Normalization", [(5, 37, 601)], {"mode": "spatial"}),
    ("LayerNorm", [(901, 131), (131,), (131,)], {}),
    ("GroupNorm", [(23, 6, 901), (6,), (6,)], {"num_groups": 3}),
]


@pytest.mark.parametrize("op, shapes, params", LARGE)
def test_same_bits_on_any_number_of_threads(op, shapes, params):
    inputs = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    before, results = ophost.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.append([array.tobytes() for array in train(op, inputs, **params)])
    finally:
        ophost.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("op, shapes, params", LARGE)
def test_gradient_along_a_direction_over_many_tasks(op, shapes, params):
    inputs = [normal(*shape, seed=i, dtype=float) for i, shape in enumerate(shapes)]
    steps = [1e-7 * x * normal(*x.shape, seed=7) for x in inputs]  # too short to cross zero
    up = getattr(nd, op)(*map(np.add, inputs, steps), **params)
    down = getattr(nd, op)(*map(np.subtract, inputs, steps), **params)
    head = normal(*up.shape, seed=5, dtype=float)
    grads = train(op, inputs, head, **params)[1:]
    expected = np.vdot(head, up - down) / 2
    assert sum(map(np.vdot, grads, steps)) == pytest.approx(expected, rel=1e-5)
