"""The 8-bit operators, against plain int64 and float64 NumPy."""

import itertools

import numpy as np
import pytest

import ophost
from ophost import DataError, ParameterError, ShapeError, nd

BYTES = [np.int8, np.uint8]
TOP = 2**31 - 1


@pytest.fixture(params=ophost.instruction_sets())
def variant(request):
    with ophost.instruction_set(request.param):
        yield


def ends(*values):
    return [np.array([value], np.float32) for value in values]


def levels(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def rounded(x):
    return np.trunc(x + np.copysign(0.5, x))


def listed(outputs):
    return [output.tolist() for output in outputs]


def product(operator, data, weight, bias=None, **params):
    """The sums, with ranges in which every level is worth 1."""
    ranges = ends(0, np.iinfo(data.dtype).max, -127, 127)
    if bias is None:
        return operator(data, weight, *ranges, no_bias=True, **params)[0]
    return operator(data, weight, bias, *ranges, *ends(-127, 127), **params)[0]


def dense(data, weight, bias=None):
    return product(nd.contrib.quantized_fully_connected, data, weight, bias, num_hidden=len(weight))


def conv(data, weight, bias=None, **params):
    params |= {"kernel": weight.shape[2:], "num_filter": len(weight)}
    return product(nd.contrib.quantized_conv, data, weight, bias, **params)


def plain_conv(data, weight, bias, stride=None, dilate=None, pad=None, num_group=1):
    rank = data.ndim - 2
    stride, dilate, pad = stride or (1,) * rank, dilate or (1,) * rank, pad or (0,) * rank
    padded = np.pad(data.astype(np.int64), [(0, 0), (0, 0), *((p, p) for p in pad)])
    spans = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilate, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + rank))
    windows = windows[:, :, *(slice(None, None, step) for step in (*stride, *dilate))]
    summed = [1, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank)
    groups = zip(np.split(windows, num_group, 1), np.split(weight, num_group), strict=True)
    sums = np.concatenate([np.tensordot(x, w, summed) for x, w in groups], axis=-1)
    return np.moveaxis(sums + bias, -1, 1)


def test_int8_saturates_at_127_and_an_empty_range_gives_zeros(variant):
    x = np.array([-2, 0, 2], np.float32)
    assert listed(nd.contrib.quantize(x, *ends(-1, 1), "int8")) == [[-127, 0, 127], [-1], [1]]
    for out_type in ("int8", "uint8"):
        assert nd.contrib.quantize(x * 0, *ends(0, 0), out_type)[0].tolist() == [0, 0, 0]
        assert listed(nd.contrib.quantize_v2(x * 0, out_type)) == [[0, 0, 0], [0], [0]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("count", [0, 1, 31, 33, 65, 8191, 8193])
def test_quantize_rounds_halves_away_from_zero(variant, dtype, count):
    x = (np.random.default_rng(count).integers(-600, 1200, count) / 4).astype(dtype)
    signed = nd.contrib.quantize(x, *ends(-5, 127), "int8")[0]
    unsigned = nd.contrib.quantize(x, *ends(-5, 250))[0]
    np.testing.assert_array_equal(signed, rounded(x.astype(float)).clip(-127, 127))
    np.testing.assert_array_equal(unsigned, rounded(x.astype(float) + 5).clip(0, 255))


@pytest.mark.parametrize("reach", [2.0**-140, 1e-30, 0.3, 0.7, 1.1, 5.3, 1e30, 3e38])
def test_ranges_of_any_size(variant, reach):
    x = np.float32(reach) * np.array([-1, -0.5, 0, 0.5, 1], np.float32)
    signed = nd.contrib.quantize(x, *ends(-reach, reach), "int8")
    unsigned = nd.contrib.quantize(x, *ends(-reach, reach))
    assert signed[0].tolist() == [-127, -64, 0, 64, 127]
    assert unsigned[0].tolist() == [0, 64, 128, 191, 255]
    for outputs in (signed, unsigned):
        assert nd.contrib.dequantize(*outputs)[[0, -1]].tolist() == x[[0, -1]].tolist()


@pytest.mark.parametrize("count", [5, 100, 20_001, 600_001])
def test_own_range_is_that_of_the_finite_values(variant, count):
    x = np.zeros(count, np.float32)
    x[[0, 1, 2, count // 2 + 1, -1]] = np.nan, np.inf, -np.inf, -3, 2
    out, low, high = nd.contrib.quantize_v2(x, "uint8")
    assert (low.item(), high.item(), out[:3].tolist()) == (-3, 2, [0, 255, 0])
    assert nd.contrib.quantize_v2(x)[0][:3].tolist() == [0, 127, -127]
    assert nd.contrib.quantize_v2(-x)[0][:3].tolist() == [0, -127, 127]


def test_dequantize_inverts_quantize(variant):
    for every in (np.arange(-127, 128, dtype=np.int8), np.arange(256).astype(np.uint8)):
        values = nd.contrib.dequantize(every, *ends(-0.3, 1.7))
        again = nd.contrib.quantize(values, *ends(-0.3, 1.7), every.dtype.name)[0]
        np.testing.assert_array_equal(again, every)


def test_requantize_at_the_ends_of_int32(variant):
    def requantize(sums, **params):
        return listed(nd.contrib.requantize(np.array(sums, np.int32), *ends(-1, 1), **params))

    assert requantize([TOP, -5]) == [[127, 0], [-1], [1]]
    assert requantize([-TOP - 1, 5]) == [[-127, 0], [-1], [1]]
    assert requantize([0, 0]) == [[0, 0], [0], [0]]
    calibrated = {"out_type": "auto", "min_calib_range": 0.25, "max_calib_range": 0.5}
    assert requantize([-TOP, TOP // 10, TOP], **calibrated) == [[0, 51, 255], [0], [0.5]]


@pytest.mark.parametrize("low, high", [(1, -1), (np.nan, 1), (0, np.inf)])
def test_bad_ranges_are_refused(low, high):
    with pytest.raises(DataError, match="finite and in order"):
        nd.contrib.quantize(np.zeros(2), *ends(low, high))
    with pytest.raises(ParameterError, match="finite and in order"):
        nd.contrib.quantize_v2(np.zeros(2), "int8", low, high)


@pytest.mark.parametrize("dtype", BYTES)
def test_dense_is_exact(variant, dtype):
    small = itertools.product([1, 2, 5, 11], [1, 6, 13, 31], [1, 15, 16, 65])
    for rows, units, depth in [*small, (1, 25, 4100), (99, 7, 1025), (10, 50, 2049)]:
        x, w, b = levels(dtype, rows, depth), levels(np.int8, units, depth), levels(np.int8, units)
        np.testing.assert_array_equal(dense(x, w, b), x.astype(np.int64) @ w.T + b)


@pytest.mark.parametrize("dtype", BYTES)
def test_packed_weights_are_exact_and_follow_writes(variant, dtype):
    def kept(*arrays):
        return [nd.array(array, dtype=array.dtype) for array in arrays]

    for rows, units, depth in [(1, 1, 1), (5, 31, 15), (13, 65, 66), (67, 130, 1301)]:
        x, w, b = levels(dtype, rows, depth), levels(np.int8, units, depth), levels(np.int8, units)
        inputs = kept(x, w, b)
        for _ in range(2):
            for _ in range(3):  # as they lie, packing them, and packed
                assert (dense(*inputs).asnumpy() == x.astype(np.int64) @ w.T + b).all()
            inputs[1][:], inputs[2][:] = w, b = ~w, ~b
    x, w, b = levels(dtype, 1, 33, 13, 19), levels(np.int8, 23, 33, 3, 3), levels(np.int8, 23)
    inputs = kept(x, w, b)
    for stride in [(1, 1), (2, 1), (1, 1), (1, 1)]:
        assert (conv(*inputs, stride=stride).asnumpy() == plain_conv(x, w, b, stride)).all()
        if stride == (1, 1):
            inputs[1][:] = w = ~w


@pytest.mark.parametrize("dtype, value, depth", [(np.uint8, 255, 65_793), (np.int8, -128, 131_071)])
def test_the_longest_sum_is_exact_and_a_longer_one_is_refused(variant, dtype, value, depth):
    x, w = np.full((1, depth + 1, 1), value, dtype), np.full((1, depth + 1, 1), -128, np.int8)
    assert dense(x[:, 1:], w[:, 1:, 0]).item() == depth * value * -128
    assert conv(x[:, 1:], w[:, 1:]).item() == depth * value * -128
    with pytest.raises(ShapeError, match="fits in int32"):
        dense(x, w[..., 0])
    with pytest.raises(ShapeError, match="fits in int32"):
        conv(x, w)


def test_the_bias_is_converted_to_the_levels_of_the_output(variant):
    x, w, b = np.array([[2]], np.uint8), np.array([[3], [3]], np.int8), np.array([5, -5], np.int8)

    def layer(data_reach, bias):
        ranges = ends(0, data_reach, -127 / 4, 1, 0, 127 / 16)
        return nd.contrib.quantized_fully_connected(x, w, bias, *ranges, num_hidden=2)

    assert listed(layer(255 / 2, b)) == [[[6 + 3, 6 - 3]], [-(2**28)], [2**28]]
    assert listed(layer(0, b * 0)) == [[[6, 6]], [0], [0]]
    for reach in (0, 1e-8):  # too fine a level for the bias
        sums, _, high = layer(reach, b)
        np.testing.assert_allclose(sums * (high.item() / TOP), [b / 16], rtol=1e-6)


CONVOLUTIONS = [
    ((2, 3, 9, 37), (7, 3, 3, 3), {"pad": (1, 1)}),
    ((2, 33, 13, 19), (23, 33, 3, 3), {"pad": (1, 2)}),
    ((1, 32, 12, 70), (101, 32, 3, 3), {}),
    ((3, 50, 40, 4), (34, 25, 3, 3), {"pad": (0, 1), "num_group": 2}),
    ((1, 24, 5, 14, 14), (16, 24, 1, 3, 3), {"stride": (2, 1, 1), "pad": (1, 1, 1)}),
    ((2, 70, 7, 11), (100, 70, 1, 1), {}),
    ((1, 5, 9, 71), (3, 5, 1, 1), {"stride": (2, 2)}),
    ((1, 3, 21, 75), (5, 3, 7, 7), {"stride": (2, 2), "pad": (3, 3)}),
    ((2, 6, 11, 40), (6, 1, 3, 3), {"pad": (1, 1), "num_group": 6}),
    ((1, 2, 9, 8), (2, 2, 3, 3), {"dilate": (12, 20), "pad": (12, 20)}),
    ((2, 7, 130), (4, 7, 5), {"stride": (3,), "dilate": (2,), "pad": (9,)}),
    ((2, 5, 4, 5, 6), (8, 5, 2, 3, 2), {"stride": (1, 2, 1), "pad": (1, 0, 2)}),
    ((1, 1, 1, 1), (1, 1, 1, 1), {}),
]


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("data, weight, params", CONVOLUTIONS, ids=str)
def test_convolution_is_exact(variant, dtype, data, weight, params):
    x, w, b = levels(dtype, *data), levels(np.int8, *weight), levels(np.int8, weight[0])
    np.testing.assert_array_equal(conv(x, w, b, **params), plain_conv(x, w, b, **params))


@pytest.mark.parametrize("channels", [1827, 1828])
def test_3x3_is_exact_on_both_sides_of_the_limit_of_winograds_method(variant, channels):
    x, w = np.full((1, channels, 16, 16), 255, np.uint8), np.full((12, channels, 3, 3), -128)
    assert (conv(x, w.astype(np.int8)) == channels * 9 * 255 * -128).all()


def test_far_apart_taps_need_no_padded_copy(variant):
    x, w, far = levels(np.uint8, 1, 2, 3, 4), levels(np.int8, 5, 2, 3, 3), (2**30, 2**30)
    np.testing.assert_array_equal(conv(x, w, dilate=far, pad=far), conv(x, w[..., 1:2, 1:2]))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize(
    "shape, params",
    [
        ((2, 3, 7, 19), {"kernel": (3, 3), "stride": (2, 1), "pad": (1, 1)}),
        ((2, 3, 7, 19), {"kernel": (1, 1)}),
        ((3, 7, 101, 203), {"kernel": (3, 5), "stride": (2, 2)}),
        ((3, 201, 203, 3), {"kernel": (3, 1), "layout": "NHWC"}),
        ((2, 7, 9, 70), {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1), "layout": "NHWC"}),
        (
            (1, 8, 8, 3),
            {"kernel": (3, 3), "stride": (3, 4), "pooling_convention": "full", "layout": "NHWC"},
        ),
        ((2, 3, 4, 5, 6), {"kernel": (3, 1, 3)}),
        ((2, 3, 301, 299), {"global_pool": True}),
    ],
    ids=str,
)
def test_pooling_is_float_pooling_to_the_nearest_level(variant, dtype, pool_type, shape, params):
    x, params = levels(dtype, *shape), params | {"pool_type": pool_type}
    out, low, high = nd.contrib.quantized_pooling(x, *ends(-1, 2), **params)
    assert (out.dtype, low.item(), high.item()) == (dtype, -1, 2)
    np.testing.assert_array_equal(out, rounded(nd.Pooling(x.astype(float), **params)))


@pytest.mark.parametrize("left, right", list(itertools.product(BYTES, BYTES)))
def test_add_is_the_sum_of_the_values(variant, left, right):
    x, y = levels(left, 3, 7001), levels(right, 7001, 3).T
    values = x * (2 / np.iinfo(left).max) + y * (5 / np.iinfo(right).max)
    sums, low, high = nd.contrib.quantized_elemwise_add(x, y, *ends(0, 2, -5, 1))
    assert (sums.dtype, low.item(), high.item()) == (np.int32, -7, 7)
    np.testing.assert_allclose(sums * (7 / TOP), values.clip(-7), atol=1e-6)
    narrow = nd.contrib.quantized_elemwise_add(x, y, *ends(0, 2, -5, 1), 0, 4)
    assert narrow[0].dtype == (np.uint8 if left == right == np.uint8 else np.int8)
    np.testing.assert_allclose(nd.contrib.dequantize(*narrow), values.clip(-4, 4), atol=2.001 / 127)


def test_concat_rescales_to_the_widest_range(variant):
    x, y = np.array([[-127, 0, 64, 127]], np.int8), np.array([[0, 10, 128, 255]], np.uint8)
    mixed = nd.contrib.quantized_concat(x, y, *ends(-1, 1, 0, 2), num_args=2)
    assert listed(mixed) == [[[-64, 0, 32, 64, 0, 5, 64, 127]], [-1], [2]]
    unsigned = nd.contrib.quantized_concat(y, y, *ends(0, 1, 0, 2), dim=0)
    assert listed(unsigned) == [[[0, 5, 64, 128], [0, 10, 128, 255]], [0], [2]]


def test_a_chain_of_operators_comes_near_the_float_result():
    rng = np.random.default_rng(0)
    x, w, b = rng.uniform(size=(4, 3, 10)), rng.normal(size=(7, 30)), rng.normal(size=7)
    flat = nd.contrib.quantized_flatten(*nd.contrib.quantize_v2(x, "auto", 0, 1))
    parts = flat, nd.contrib.quantize_v2(w), nd.contrib.quantize_v2(b)
    inputs = [part[0] for part in parts] + [end for part in parts for end in part[1:]]
    sums = nd.contrib.quantized_fully_connected(*inputs, num_hidden=7)
    out = nd.contrib.dequantize(*nd.contrib.requantize(*sums))
    np.testing.assert_allclose(out, x.reshape(4, 30) @ w.T + b, atol=0.1)


def test_results_do_not_depend_on_the_threads():
    x, w = levels(np.uint8, 3, 40, 31, 33), levels(np.int8, 50, 40, 3, 3)

    def run():
        sums = conv(x, w)
        narrow = nd.contrib.requantize(sums, *ends(-1, 1))
        rows = dense(x.reshape(120, -1), levels(np.int8, 50, 31 * 33))
        return sums, conv(x, w, stride=(2, 1)), rows, *narrow, nd.contrib.dequantize(*narrow)

    before, results = ophost.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.append([each.tobytes() for each in run()])
    finally:
        ophost.set_num_threads(before)
    assert results[0] == results[1] == results[2]
