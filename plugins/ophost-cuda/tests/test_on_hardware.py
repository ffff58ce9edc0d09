"""What only a GPU can show. `make test-gpu` runs these, and `test_kernels.py` too."""

import numpy as np
import pytest
import stand_in
import torch
from ophost_torch import ops
from test_kernels import agree, crowded_boxes

import ophost
from ophost import nd
from ophost.testing import all_samples, check_on_device

GPU = ophost.gpu()
_REPEATABLE = [op for op in stand_in.gpu_operators() if op != "Dropout" and "_random_" not in op]


@pytest.mark.filterwarnings("ignore::ophost.DeviceFallbackWarning")
@pytest.mark.parametrize(("op", "sample"), list(all_samples(_REPEATABLE)), ids=str)
def test_operators_agree_with_the_cpu(op, sample):
    check_on_device(op, sample, GPU)


def test_detector_sizes():
    rng = np.random.default_rng(0)
    agree("box_nms", [crowded_boxes(rng, 3, 6000)], id_index=0)
    corners = np.sort(rng.uniform(0, 200, (300, 2, 2)), axis=1).reshape(-1, 4)
    rois = np.column_stack([rng.integers(0, 2, 300), corners])
    data = rng.normal(size=(2, 70, 50, 50))
    agree("ROIAlign", [data, rois], np.float64, pooled_size=(7, 7), spatial_scale=0.25)
    inputs = [data, rng.normal(size=(2, 18, 50, 50)), rng.normal(size=(8, 70, 3, 3))]
    params = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 8, "no_bias": True}
    agree("DeformableConvolution", inputs, np.float64, **params)
    agree("BatchNorm", [data, *np.ones((4, 70))], fix_gamma=False)


def test_indexing_and_waiting():
    x = nd.arange(6, ctx=GPU).reshape(2, 3)
    x[1, 1:] = x[1, :-1]
    x[[0], [2]] = -1
    nd.waitall()
    assert x[[1, 0]].asnumpy().tolist() == [[3, 3, 4], [0, 1, -1]]
    with pytest.raises(ophost.BoundsError):
        x[[2]]


def test_too_large_an_array_is_refused():
    with pytest.raises(ophost.AllocationError):
        nd.zeros(2**45, GPU)


def test_the_seed_repeats_the_gpus_numbers():
    draws = []
    for seed in (1, 1, 2):
        ophost.random.seed(seed)
        draws.append(nd.random.normal(shape=(8,), ctx=GPU).asnumpy().tolist())
    assert draws[0] == draws[1] != draws[2]


def test_tensors_are_shared():
    tensor = torch.zeros(3, device="cuda")
    array = nd.from_dlpack(tensor)
    array += 1
    assert array.context is GPU
    assert torch.from_dlpack(array).data_ptr() == tensor.data_ptr()
    assert tensor.tolist() == [1, 1, 1]


def test_operators_follow_the_callers_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1, 1, 4, device="cuda", requires_grad=True)
        torch.cuda._sleep(100_000_000)  # work on any other stream would overtake the next line
        y = ops.Pooling(x + torch.arange(4, device="cuda"), kernel=(2,), stride=(2,))
        y.sum().backward()
        assert (y.tolist(), x.grad.tolist()) == ([[[1, 3]]], [[[0, 1, 0, 1]]])
