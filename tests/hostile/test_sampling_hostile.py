"""The sampling operators answer any values and sizes with a result or an OphostError."""

import contextlib

import numpy as np
import pytest

import ophost
from ophost import autograd, nd

HOSTILE = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e18, -1e18, 2.0**31, -(2.0**31), 1e7, -1e7, -1, 0]
ROUNDS = 60


def spoilt(rng, values, dtype):
    spoil = rng.random(values.shape) < rng.choice([0, 0.1, 0.5])
    return np.where(spoil, rng.choice(HOSTILE, values.shape), values).astype(dtype)


def extents(rng):
    return rng.choice([0, 1, 2, 5, 17, 260], 2, p=[0.04, 0.2, 0.2, 0.26, 0.25, 0.05]).tolist()


def attempt(op, inputs, **params):
    """Whether the operator gave a result, forward and backward."""
    arrays = [nd.array(each, dtype=each.dtype) for each in inputs]
    for array in arrays:
        array.attach_grad()
    with contextlib.suppress(ophost.ShapeError, ophost.BoundsError, ophost.ParameterError):
        with autograd.record():
            out = op(*arrays, **params)
        out.backward()
        return True
    return False


def region_call(name, rng, dtype):
    bins, groups, classes = rng.integers(1, 4, 3).tolist()
    channels, regions = classes * int(rng.choice([1, 5, 17])), int(rng.choice([0, 1, 30]))
    params = {"spatial_scale": rng.choice([0, 1e-30, 0.25, 1]), "pooled_size": (bins, groups)}
    cells, trans = 1, []
    if name == "ROIAlign":
        sensitive, aligned = (rng.random(2) < 0.5).tolist()
        cells = bins * groups if sensitive else 1
        params |= {"position_sensitive": sensitive, "aligned": aligned}
        params["sample_ratio"] = int(rng.choice([-1, 0, 2, 1024]))
    elif name != "ROIPooling":
        cells = groups**2
        params |= {"pooled_size": bins, "group_size": groups, "output_dim": channels}
    if name == "DeformablePSROIPooling":
        params |= {"sample_per_part": int(rng.choice([1, 4])), "trans_std": rng.choice([0, 0.1, 1])}
        trans = [spoilt(rng, rng.normal(size=(regions, 2 * classes, bins, bins)), dtype)]
    data = spoilt(rng, rng.normal(size=(2, channels * cells, *extents(rng))), dtype)
    rois = spoilt(rng, rng.uniform(-5, 40, (regions, 5)), dtype)
    rois[:, 0] = rng.choice([0, 1, 1.5, -0.5, -1, np.nan, -np.inf], regions)
    if rng.random() < 0.15:
        rois[:1, 0] = rng.choice([2, 2.0**31, np.inf])
    return [data[: 0 if rng.random() < 0.05 else 2], rois, *trans], params


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["ROIAlign", "ROIPooling", "PSROIPooling", "DeformablePSROIPooling"]
)
def test_regions(name, dtype):
    rng, op = np.random.default_rng(0), getattr(nd if name == "ROIPooling" else nd.contrib, name)
    calls = (region_call(name, rng, dtype) for _ in range(ROUNDS))
    assert sum(attempt(op, inputs, **params) for inputs, params in calls) > ROUNDS / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_planes_and_grids(dtype):
    rng, results = np.random.default_rng(1), []
    for _ in range(ROUNDS):
        images, size = int(rng.choice([0, 1, 3])), extents(rng)
        shapes = (
            (images, int(rng.choice([0, 1, 11])), *extents(rng)),
            (images, 2, *size),
            (images, 6),
        )
        data, grid, matrices = (spoilt(rng, rng.normal(size=shape), dtype) for shape in shapes)
        results += [
            attempt(nd.contrib.AdaptiveAvgPooling2D, [data], output_size=size),
            attempt(nd.contrib.BilinearResize2D, [data, grid], mode="like"),
            attempt(nd.BilinearSampler, [data, grid]),
            attempt(nd.GridGenerator, [grid], transform_type="warp"),
            attempt(nd.GridGenerator, [matrices], transform_type="affine", target_shape=size),
        ]
    assert np.mean(results) > 0.5


@pytest.mark.parametrize("huge", [2**31, 2**62])
def test_huge_parameters_are_refused(huge):
    data, rois = np.zeros((1, 1, 4, 4)), np.zeros((1, 5))
    for call in (
        lambda: nd.contrib.ROIAlign(data, rois, (huge, huge), 1),
        lambda: nd.contrib.ROIAlign(data, rois, (1, 1), 1, sample_ratio=huge),
        lambda: nd.contrib.PSROIPooling(data, rois, 1, 1, huge, 1),
        lambda: nd.contrib.AdaptiveAvgPooling2D(data, (huge, 1)),
        lambda: nd.contrib.BilinearResize2D(data, width=huge),
        lambda: nd.contrib.BilinearResize2D(data, scale_width=huge),
        lambda: nd.GridGenerator(np.zeros((1, 6)), "affine", (huge - 1, huge - 1)),
    ):
        with pytest.raises(ophost.OphostError):
            call()
