"""ROIAlign, ROIPooling and the position-sensitive poolings, against plain statements of them."""

import itertools
import math

import numpy as np
import pytest

import ophost
from ophost import autograd, nd

RAMP = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
BOX = np.array([[0, 0, 0, 3, 3]], np.float32)
OPS = {
    "align": nd.contrib.ROIAlign,
    "max": nd.ROIPooling,
    "ps": nd.contrib.PSROIPooling,
    "deformable": nd.contrib.DeformablePSROIPooling,
}


def train(op, inputs, head, **params):
    """The output, and the gradient of each input."""
    arrays = [nd.array(each, dtype=each.dtype) for each in inputs]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        out = op(*arrays, **params)
    out.backward(nd.array(np.broadcast_to(head, out.shape), dtype=out.dtype))
    return out.asnumpy(), *(array.grad.asnumpy() for array in arrays)


def rounded(x):
    return math.copysign(math.floor(abs(x) + 0.5), x)


def tent(position, extent):
    return np.maximum(1 - abs(np.arange(extent) - np.clip(position, 0, extent - 1)), 0)


def whole_pixels(start, end, extent):
    covered = (np.arange(extent) >= math.floor(start)) & (np.arange(extent) < math.ceil(end))
    return covered / max(covered.sum(), 1)


def axis_weights(kind, first, last, index, bins, extent, offset, params):
    """What each pixel along one axis weighs in a bin."""
    scale, nothing = params["spatial_scale"], np.zeros(extent)
    if kind == "align":
        aligned, side = params.get("aligned", False), (last - first) * scale
        size = (side if aligned else max(side, 1)) / bins
        count = params.get("sample_ratio", math.ceil(size))
        start = first * scale - 0.5 * aligned
        points = [start + (index + (k + 0.5) / count) * size for k in range(count)]
        return sum((tent(p, extent) / count for p in points if -1 <= p <= extent), nothing)
    if kind == "max":
        start = rounded(first * scale)
        size = max(rounded(last * scale) - start + 1, 1) / bins
        low, high = math.floor(index * size), math.ceil((index + 1) * size)
        return whole_pixels(start + low, start + high, extent)
    start = rounded(first) * scale
    side = max((rounded(last) + 1) * scale - start, 0.1)
    size = side / bins
    if kind == "ps":
        return whole_pixels(index * size + start, (index + 1) * size + start, extent)
    count = params["sample_per_part"]
    edge = index * size + (start - 0.5) + offset * params.get("trans_std", 0) * side
    points = [edge + k * (size / count) for k in range(count)]
    points = [p for p in points if -0.5 <= p <= extent - 0.5]
    return sum((tent(p, extent) / len(points) for p in points), nothing)


def reference(kind, inputs, head, params):
    """The output and the data's gradient, one bin at a time."""
    data, rois, *trans = (each.astype(np.float64) for each in inputs)
    out, d_data = np.zeros(head.shape), np.zeros(data.shape)
    _, channels, down, across = out.shape
    cells = (down, across) if params.get("position_sensitive") else (1, 1)
    if kind in ("ps", "deformable"):
        cells = (params.get("group_size", down),) * 2
    offsets = trans[0] if trans else np.zeros((len(rois), 2, 1, 1))
    classes, parts = offsets.shape[1] // 2, offsets.shape[2]
    for r, k, i, j in itertools.product(*map(range, (len(rois), classes, down, across))):
        image, x1, y1, x2, y2 = rois[r]
        if image < 0:
            continue
        dx, dy = offsets[r, 2 * k : 2 * k + 2, i * parts // down, j * parts // across]
        weights = np.outer(
            axis_weights(kind, y1, y2, i, down, data.shape[2], dy, params),
            axis_weights(kind, x1, x2, j, across, data.shape[3], dx, params),
        )
        outputs = np.split(np.arange(channels), classes)[k]
        read = (outputs * cells[0] + i * cells[0] // down) * cells[1] + j * cells[1] // across
        planes = data[int(image), read]
        if kind == "max" and weights.any():
            inside = np.where(weights > 0, planes, -np.inf).reshape(len(read), -1)
            weights = (
                np.arange(weights.size).reshape(weights.shape) == inside.argmax(1)[:, None, None]
            )
        out[r, outputs, i, j] = (planes * weights).sum((1, 2))
        d_data[int(image), read] += head[r, outputs, i, j, None, None] * weights
    return out, d_data


def problem(kind, channels, params, extents=(11, 14), regions=20, dtype=np.float64):
    """Inputs, an incoming gradient and parameters. The middle one of three images has no region."""
    rng = np.random.default_rng(channels)
    params = {"spatial_scale": 0.5} | params
    classes = params.pop("classes", 0)
    bins = np.broadcast_to(params["pooled_size"], 2)
    cells = bins.prod() if params.get("position_sensitive") else 1
    if kind in ("ps", "deformable"):
        params["output_dim"], cells = channels, params.get("group_size", bins[0]) ** 2
    # Few distinct values, so that maxima tie.
    data = rng.integers(-9, 9, (3, channels * cells, *extents))
    sides = 2 * np.array(extents[::-1])
    corner = rng.uniform(-0.2, 1, (regions, 2)) * sides
    other = corner + rng.uniform(-0.1, 0.9, (regions, 2)) * sides
    inputs = [data, np.column_stack((rng.choice([-1, 0, 0, 2, 2], regions), corner, other))]
    if classes:
        parts = params.get("part_size", bins[0])
        inputs.append(rng.normal(size=(regions, 2 * classes, parts, parts)))
    head = rng.normal(size=(regions, channels, *bins))
    return [each.astype(dtype) for each in inputs], head, params


MOVED = {"group_size": 2, "pooled_size": 4, "sample_per_part": 2, "trans_std": 0.25}
# Bins that are a power of two put no edge where float32 and float64 would round apart.
CASES = [
    *(("align", c, {"pooled_size": (3, 2)}) for c in (1, 2, 3, 7, 8, 12, 16, 21, 32, 37, 70)),
    ("align", 33, {"pooled_size": (7, 7), "sample_ratio": 2}),
    ("align", 17, {"pooled_size": (9, 10), "sample_ratio": 3, "aligned": True}),
    ("align", 16, {"pooled_size": (2, 67), "aligned": True}),
    ("align", 18, {"pooled_size": (2, 3), "position_sensitive": True}),
    *(("max", c, {"pooled_size": (4, 2)}) for c in (1, 6, 11, 21, 37, 64)),
    *(("ps", c, {"pooled_size": 2}) for c in (1, 5, 21, 35)),
    ("ps", 17, {"pooled_size": 4, "group_size": 3}),
    ("ps", 17, {"pooled_size": 2, "group_size": 3}),
    ("ps", 17, {"pooled_size": 4, "group_size": 1}),
    ("deformable", 21, MOVED | {"classes": 1}),
    ("deformable", 3, MOVED | {"classes": 3, "part_size": 3}),
    ("deformable", 34, MOVED | {"classes": 2, "group_size": 1}),
    ("deformable", 18, MOVED | {"no_trans": True}),
]


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("kind, channels, params", CASES, ids=str)
def test_values_and_gradients(kind, channels, params, dtype, tolerance):
    inputs, head, params = problem(kind, channels, params, dtype=dtype)
    expected = reference(kind, inputs, head, params)
    for variant in ophost.instruction_sets():
        with ophost.instruction_set(variant):
            found = train(OPS[kind], inputs, head, **params)
        for each, wanted in zip(found[:2], expected, strict=True):
            np.testing.assert_allclose(each, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("extents", [(1, 1), (3, 256), (5, 601), (130, 3)])
@pytest.mark.parametrize("kind", ["align", "max"])
def test_few_regions_on_long_and_thin_maps(kind, extents):
    inputs, head, params = problem(kind, 19, {"pooled_size": (4, 4)}, extents, regions=5)
    params |= {"sample_ratio": 2} if kind == "align" else {}
    found = train(OPS[kind], inputs, head, **params)
    for each, wanted in zip(found[:2], reference(kind, inputs, head, params), strict=True):
        np.testing.assert_allclose(each, wanted, atol=1e-11)


def test_gradient_of_the_offsets():
    params = MOVED | {"classes": 2, "part_size": 3}
    (data, rois, trans), head, params = problem("deformable", 34, params)
    d_trans = train(OPS["deformable"], [data, rois, trans], head, **params)[3]
    step = 1e-7 * np.random.default_rng(0).normal(size=trans.shape)
    after, before = (OPS["deformable"](data, rois, trans + s, **params) for s in (step, -step))
    change = ((after - before) * head).sum((1, 2, 3)) / 2
    np.testing.assert_allclose((d_trans * step).sum((1, 2, 3)), change, rtol=1e-5, atol=1e-12)


LARGE = [
    ("align", 70, {"pooled_size": (7, 7)}),
    ("align", 3, {"pooled_size": (7, 7)}),
    ("max", 70, {"pooled_size": (7, 7)}),
    ("ps", 21, {"pooled_size": 3}),
    ("deformable", 21, MOVED | {"classes": 1}),
]


@pytest.mark.parametrize("kind, channels, params", LARGE, ids=str)
def test_same_bits_on_any_number_of_threads(kind, channels, params):
    inputs, head, params = problem(kind, channels, params, regions=200, dtype=np.float32)
    results, before = set(), ophost.get_num_threads()
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.add(tuple(x.tobytes() for x in train(OPS[kind], inputs, head, **params)))
    finally:
        ophost.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize("kind, channels, params", LARGE, ids=str)
def test_a_region_gives_the_same_bits_alone(kind, channels, params):
    (data, *rest), _, params = problem(kind, channels, params, regions=40, dtype=np.float32)
    alone = [OPS[kind](data, *(x[r : r + 1] for x in rest), **params) for r in range(40)]
    np.testing.assert_array_equal(np.concatenate(alone), OPS[kind](data, *rest, **params))


def test_roi_align_adds_nothing_to_the_width():
    plain = nd.contrib.ROIAlign(RAMP, BOX, (2, 2), 1, 2)
    aligned = nd.contrib.ROIAlign(RAMP, BOX, (2, 2), 1, 2, aligned=True)
    assert plain.ravel().tolist() == [3.75, 5.25, 9.75, 11.25]
    assert aligned.ravel().tolist() == [1.5625, 3, 7.3125, 8.75]


def test_roi_align_takes_a_sample_for_each_pixel_by_default():
    assert nd.contrib.ROIAlign(RAMP**2, BOX, (1, 1), 1).item() == pytest.approx(71.8333, abs=1e-4)
    assert nd.contrib.ROIAlign(RAMP**2, BOX, (1, 1), 1, sample_ratio=2).item() == 69


@pytest.mark.parametrize("reach", [3000.0, 1e9])
def test_roi_align_of_a_region_far_larger_than_the_map(reach):
    # Samples fall on halves, and the 5 x 5 from -0.5 to 3.5 count.
    box = np.array([[0, -reach, -reach, reach, reach]])
    out = nd.contrib.ROIAlign(np.ones((1, 1, 4, 4)), box, (1, 1), 1)
    assert out.item() == pytest.approx(25 / (2 * reach) ** 2, rel=1e-9, abs=0)


@pytest.mark.parametrize("column, value", [(0, -1), (0, np.nan), (1, np.nan), (4, np.inf)])
@pytest.mark.parametrize("kind, channels, params", LARGE, ids=str)
def test_padding_and_nan_give_zeros_and_no_gradient(kind, channels, params, column, value):
    inputs, head, params = problem(kind, channels, params)
    inputs[0][:], inputs[1][:, column] = np.nan, value
    assert not any(each.any() for each in train(OPS[kind], inputs, head, **params))


def test_roi_pooling_of_infinities_nan_and_ties():
    row = np.array([[[[-np.inf, -np.inf, np.nan, -3, 5, 5]]]], np.float32).repeat(16, 1)
    box = np.array([[0, 0, 0, 5, 0]] * 4, np.float32)
    out, d_row, _ = train(nd.ROIPooling, [row, box], 1, pooled_size=(1, 3), spatial_scale=1)
    assert (out == [-np.inf, -3, 5]).all()
    assert (d_row == [4, 0, 0, 4, 4, 0]).all()


@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float64])
def test_regions_may_have_any_dtype(dtype):
    assert nd.ROIPooling(RAMP, BOX.astype(dtype), (1, 1), 1).item() == 15
