"""Pooling, im2col and col2im against a reference that visits every window."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ophost
from ophost import autograd, nd

RAMP = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)


def run(op, data, head=None, **params):
    x = nd.array(data, dtype=data.dtype)
    x.attach_grad()
    with autograd.record():
        y = op(x, **params)
    y.backward(head)
    return y.asnumpy(), x.grad.asnumpy()


def reference_pool(data, kind, kernel, stride, pad, full, count_pad, rng):
    extents = data.shape[2:]
    axes = list(zip(extents, kernel, stride, pad, strict=True))
    rounding = np.ceil if full else np.floor
    counts = [1 + int(rounding((n + 2 * p - k) / s)) for n, k, s, p in axes]
    out, grad = np.zeros((*data.shape[:2], *counts)), np.zeros(data.shape)
    head = rng.integers(1, 9, out.shape).astype(data.dtype)
    for at in np.ndindex(*counts):
        starts = [o * s - p for o, (_, _, s, p) in zip(at, axes, strict=True)]
        box = [slice(max(b, 0), b + k) for b, k in zip(starts, kernel, strict=True)]
        cells, target = data[(..., *box)], grad[(..., *box)]
        if not cells.size:
            continue
        flat, g = cells.reshape(*data.shape[:2], -1), head[(..., *at)][..., None]
        if kind == "max":
            out[(..., *at)] = flat.max(-1)
            shares = (np.arange(flat.shape[-1]) == flat.argmax(-1)[..., None]) * g
        else:
            padded = np.prod(
                [min(b + k, n + p) - b for b, (n, k, _, p) in zip(starts, axes, strict=True)]
            )
            divisor = 1 if kind == "sum" else padded if count_pad else flat.shape[-1]
            out[(..., *at)] = flat.sum(-1) / divisor
            shares = np.broadcast_to(g / divisor, flat.shape)
        target += shares.reshape(cells.shape)
    return out, head, grad


@st.composite
def windows(draw, dilated=False):
    rank = draw(st.integers(1, 3))
    axes = []
    for axis in range(rank):
        most = 40 if axis == rank - 1 else 6
        extent = draw(st.integers(1, most))
        dilate = draw(st.integers(1, 3)) if dilated else 1
        kernel = draw(st.integers(1, 4 if dilated else most) | st.integers(1, 3))
        span = (kernel - 1) * dilate + 1
        pad = draw(st.integers(max(0, (span - extent + 1) // 2), span - 1 + dilated))
        axes.append((extent, kernel, draw(st.integers(1, 4)), pad, dilate))
    return tuple(zip(*axes, strict=True))


@settings(max_examples=150)
@given(
    windows(),
    st.sampled_from(["max", "avg", "sum"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([1, 3, 17]),
    st.sampled_from([np.float32, np.float64]),
)
def test_pooling_agrees_with_the_reference(window, kind, flags, channels, dtype):
    (extents, kernel, stride, pad, _), (full, count_pad, last) = window, flags
    rng = np.random.default_rng(0)
    data = rng.integers(-3, 3, (2, channels, *extents)).astype(dtype)  # with many ties
    out, head, grad = reference_pool(data, kind, kernel, stride, pad, full, count_pad, rng)
    layout = "N" + "DHW"[-len(kernel) :] + "C" if last else None
    if last:
        data, out, head, grad = (np.moveaxis(x, 1, -1) for x in (data, out, head, grad))
    params = {"kernel": kernel, "stride": stride, "pad": pad, "pool_type": kind, "layout": layout}
    params |= {"pooling_convention": "full" if full else "valid", "count_include_pad": count_pad}
    for variant in ophost.instruction_sets():
        with ophost.instruction_set(variant):
            found, found_grad = run(nd.Pooling, data, head, **params)
            np.testing.assert_array_equal(nd.Pooling(data, **params), found)
        np.testing.assert_allclose(found, out, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(found_grad, grad, rtol=1e-5)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("extents", [(1, 1), (2, 3), (7, 7), (8, 8), (70, 90)])
def test_global_pooling(extents, last):
    data = np.random.default_rng(0).normal(size=(3, 5, *extents)).astype(np.float32)
    given = np.moveaxis(data, 1, -1) if last else data
    layout = "NHWC" if last else "NCHW"
    for kind, reduce in (("max", np.max), ("avg", np.mean), ("sum", np.sum)):
        found = nd.Pooling(given, global_pool=True, pool_type=kind, kernel=(9, 9), layout=layout)
        expected = reduce(data.astype(np.float64), axis=(2, 3))
        np.testing.assert_allclose(found.reshape(3, 5), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_padding_never_wins_a_max(dtype):
    found = nd.Pooling((-RAMP - 1).astype(dtype), kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    assert found.ravel().tolist() == [-1, -2, -5, -6]
    out, grad = run(nd.Pooling, np.full((1, 1, 2, 2), -np.inf, dtype), kernel=(3, 3), pad=(1, 1))
    assert (out == -np.inf).all()
    assert grad.ravel().tolist() == [4, 0, 0, 0]


@pytest.mark.parametrize("place", range(4))
def test_nan_wins_only_its_own_window(place):
    data = np.ones((2, 1, 2, 4), np.float32)
    data[0, 0, place // 2, place % 2] = np.nan
    out, grad = run(nd.Pooling, data, kernel=(2, 2), stride=(2, 2))
    np.testing.assert_array_equal(out.ravel(), [np.nan, 1, 1, 1])
    assert grad[0, 0, place // 2, place % 2] == 1


def test_average_conventions():
    ones = np.ones((1, 1, 8, 8), np.float32)
    full = {"pooling_convention": "full", "count_include_pad": False, "pool_type": "avg"}
    assert nd.Pooling(ones, kernel=(3, 3), stride=(3, 4), **full)[0, 0].tolist() == [[1, 1, 0]] * 3
    corner = nd.Pooling(ones[..., :2, :2], kernel=(3, 3), pad=(1, 1), pool_type="avg")
    np.testing.assert_allclose(corner, 4 / 9)


def test_lp_by_hand():
    data = np.array([[[3, -4, 0, 0]]], np.float32)
    out, grad = run(nd.Pooling, data, kernel=2, stride=2, pool_type="lp", p_value=2)
    assert out.ravel().tolist() == [5, 0]
    np.testing.assert_allclose(grad.ravel(), [0.6, -0.8, 0, 0])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "op, params",
    [
        ("Pooling", {"kernel": (2, 2), "pad": (2, 2)}),
        ("Pooling", {"kernel": (2, 2), "stride": (0, 1)}),
        ("Pooling", {"kernel": (2**31 - 1, 1), "pad": (2**31 - 2, 0)}),
        ("Pooling", {}),
        ("im2col", {"kernel": (5, 5)}),
        ("im2col", {"kernel": (2, 2), "dilate": (0, 1)}),
        ("im2col", {"kernel": (1, 1), "pad": (2**31 - 1, 2**31 - 1)}),
    ],
)
def test_bad_windows_are_refused(op, params, dtype):
    with pytest.raises(ophost.OphostError, match=op):
        getattr(nd, op)(RAMP.astype(dtype), **params)


@settings(max_examples=80)
@given(windows(dilated=True), st.booleans())
def test_columns_agree_with_the_reference(window, keep_size):
    extents, kernel, stride, pad, dilate = window
    if keep_size:  # the case that is copied whole
        kernel, stride = tuple(k | 1 for k in kernel), (1,) * len(kernel)
        pad = tuple(k // 2 * d for k, d in zip(kernel, dilate, strict=True))
    rng = np.random.default_rng(0)
    data = rng.integers(1, 99, (2, 3, *extents)).astype(np.float32)
    numbers = np.arange(1, data.size + 1).reshape(data.shape)
    padded = np.pad(numbers, [(0, 0), (0, 0), *((p, p) for p in pad)])
    taps = []
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, kernel, stride, dilate, padded.shape[2:], strict=True)
        box = [slice(t * d, n - (k - 1 - t) * d, s) for t, k, s, d, n in axes]
        taps.append(padded[(..., *box)].reshape(2, 3, -1))
    sources = np.stack(taps, 2).reshape(2, 3 * len(taps), -1)
    head = rng.integers(1, 9, sources.shape).astype(np.float32)
    folded = np.bincount(sources.ravel(), head.ravel(), data.size + 1)[1:].reshape(data.shape)

    params = {"kernel": kernel, "stride": stride, "dilate": dilate, "pad": pad}
    out = nd.full(sources.shape, np.nan)
    nd.im2col(nd.array(data), out=out, **params)
    np.testing.assert_array_equal(out.asnumpy(), np.append(0, data)[sources])
    np.testing.assert_array_equal(run(nd.im2col, data, head, **params)[1], folded)
    np.testing.assert_array_equal(nd.col2im(head, output_size=extents, **params), folded)


@pytest.mark.parametrize(
    "op, params",
    [
        ("Pooling", {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}),
        ("Pooling", {"kernel": (3, 3), "pool_type": "avg", "layout": "NHWC"}),
        ("im2col", {"kernel": (3, 2)}),
        ("_contrib_quadratic", {"a": 0.3, "b": 2}),
    ],
)
def test_any_number_of_threads_gives_the_same_bits(op, params):
    data = np.random.default_rng(0).normal(size=(3, 11, 45, 53)).astype(np.float32)
    before, results = ophost.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.append([x.tobytes() for x in run(getattr(nd, op), data, **params)])
    finally:
        ophost.set_num_threads(before)
    assert results[0] == results[1] == results[2]


def test_quadratic_by_hand():
    out, grad = run(nd.contrib.quadratic, np.array([-1, 0, 2], np.float32), a=2, b=-3, c=0.5)
    assert out.tolist() == [5.5, 0.5, 2.5]
    assert grad.tolist() == [-7, -3, 5]
    slope = nd.contrib.backward_quadratic(np.array([2.0]), np.array([5.0]), a=1, b=1)
    assert slope.tolist() == [22]
