"""The plugin's operators against the CPU's, forward and backward: simulated, or on a GPU."""

import formulas
import numpy as np
import pytest
from stand_in import samples

import ophost
from ophost import Sample, nd, sym
from ophost.testing import all_samples, check_on_device

GPU = ophost.gpu()
pytestmark = pytest.mark.filterwarnings("error::ophost.DeviceFallbackWarning")


def agree(op, inputs, dtype=np.float32, **params):
    check_on_device(op, Sample("case", inputs, params), GPU, [dtype])


def crowded_boxes(rng, images, count):
    """Rows of a class, a score with ties, and a box."""
    corners = rng.integers(0, 12, (images, count, 2))
    classes, scores = rng.integers(0, 3, (2, images, count, 1)) * [[[[1]]], [[[0.25]]]]
    sizes = rng.integers(0, 6, corners.shape)
    return np.concatenate([classes, scores, corners, corners + sizes], -1)


@pytest.mark.parametrize(("op", "sample"), samples(), ids=str)
def test_samples(op, sample):
    check_on_device(op, sample, GPU, [np.float32])


def test_integers_go_to_the_cpu():
    with pytest.warns(ophost.DeviceFallbackWarning, match="im2col"):
        agree("im2col", [np.arange(4).reshape(1, 1, 4)], kernel=(2,))


def test_elementwise_operators():
    for name, sample in all_samples(formulas.register()):
        check_on_device(name, sample, GPU)


def test_an_elementwise_constant_has_the_arrays_precision():
    formulas.register()
    tenth = nd.array([0.1], GPU)
    assert nd.Custom(tenth, op_type="leaky", slope=0).asscalar() == 0


@pytest.mark.parametrize(
    "params",
    [
        {"force_suppress": True, "overlap_thresh": 0.25},
        {"id_index": 0, "background_id": 1, "valid_thresh": -1, "topk": 70},
        {"topk": 0},
    ],
    ids=str,
)
def test_nms_over_several_words_and_stripes(monkeypatch, params):
    monkeypatch.setattr("ophost_cuda.boxes._MOST_WORDS", 1)
    rows = crowded_boxes(np.random.default_rng(0), 2, 105)
    rows[0, :3, 1], rows[0, 5, 2] = (np.nan, np.inf, -0.0), np.nan
    rows[1, 9:, 1] = -2
    agree("box_nms", [rows], **params)


def test_nms_keeps_a_box_that_ties_with_the_threshold():
    rows = nd.array([[0, 2, 0, 0, 2, 1], [0, 1, 0, 0, 1, 1]], GPU)
    assert nd.contrib.box_nms(rows, overlap_thresh=0.5).asnumpy()[:, 1].tolist() == [2, 1]
    assert nd.contrib.box_nms(rows, overlap_thresh=0.49).asnumpy()[:, 1].tolist() == [2, -1]


def test_regions_that_are_huge_reversed_or_not_numbers():
    data = np.random.default_rng(0).normal(size=(1, 5, 3, 4))
    rois = [[0, -3e3, 0, 3e3, 1], [0, 3, 2, 0, 0], [0, np.nan, 0, 1, 1], [np.nan, 0, 0, 1, 1]]
    agree("ROIAlign", [data, rois], np.float64, pooled_size=(1, 2), spatial_scale=1, aligned=True)


@pytest.mark.parametrize("op", ["DeformableConvolution", "ModulatedDeformableConvolution"])
def test_deformable_runs_of_channels_and_wild_offsets(monkeypatch, op):
    monkeypatch.setattr("ophost_cuda.convolution._MOST_COLUMNS", 1)
    rng = np.random.default_rng(0)
    data, offset, mask = (rng.normal(size=(2, c, 2, 2)) for c in (36, 4, 2))
    offset[0, 0] = [[np.nan, np.inf], [-1e30, -0.5]]
    inputs = [data, offset, *([mask] if op[0] == "M" else []), rng.normal(size=(3, 12, 1, 1))]
    params = {"num_group": 3, "num_deformable_group": 2, "no_bias": True}
    agree(op, inputs, np.float64, kernel=(1, 1), num_filter=3, **params)


@pytest.mark.parametrize("is_global", [False, True])
def test_max_pooling_of_ties_nan_and_infinity(is_global):
    data = np.array([[[1, 1, np.nan, np.nan, 2], [-np.inf] * 5]])
    agree("Pooling", [data], kernel=(2,), pad=(1,), global_pool=is_global)


def test_average_pooling_of_a_window_outside_the_data():
    params = {"stride": (4,), "pooling_convention": "full", "count_include_pad": False}
    agree("Pooling", [np.ones((1, 1, 8))], kernel=(3,), pool_type="avg", **params)


def test_batch_norm_far_from_zero(monkeypatch):
    monkeypatch.setattr("ophost_cuda.batch_norm._SUMMING_THREADS", 128)
    data = np.random.default_rng(0).normal(1e4, size=(3, 2, 40))
    agree("BatchNorm", [data, *np.ones((4, 2))], fix_gamma=False)


def test_float16_is_computed_in_float32():
    rng = np.random.default_rng(0)
    agree("BatchNorm", [rng.normal(size=(3, 2)), *np.ones((4, 2))], np.float16)
    agree("Pooling", [rng.normal(size=(1, 2, 4))], np.float16, kernel=(2,))


def test_a_backbone_trains_without_leaving_the_gpu():
    data = sym.Variable("data")
    body = sym.Convolution(data, kernel=(3, 3), pad=(1, 1), num_filter=2, name="conv")
    body = sym.Activation(sym.BatchNorm(body, fix_gamma=False, name="norm"), act_type="relu")
    body = sym.Pooling(body + data, kernel=(2, 2), stride=(2, 2))
    net = sym.FullyConnected(sym.Flatten(body), num_hidden=3, name="dense")
    results = []
    for ctx in (ophost.cpu(), GPU):
        rng, executor = np.random.default_rng(0), net.simple_bind(ctx, data=(2, 2, 4, 4))
        for array in executor.arg_arrays:
            array[:] = rng.normal(size=array.shape)
        trained = executor.forward(True)
        executor.backward()
        results.append([*trained, *executor.grad_arrays, *executor.aux_arrays, *executor.forward()])
    for expected, found in zip(*results, strict=True):
        assert found.context is GPU
        np.testing.assert_allclose(found.asnumpy(), expected.asnumpy(), rtol=1e-4, atol=1e-4)
