"""Ordinary calls and autograd."""

import inspect
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ophost_torch import ops
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ophost


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def test_ops_mirrors_nd():
    assert "ROIAlign" in dir(ops.contrib) and "gemm2" in dir(ops.linalg)
    assert ops.contrib.ROIAlign.__doc__ == ophost.nd.contrib.ROIAlign.__doc__
    assert {"rois", "training"} <= inspect.signature(ops.contrib.ROIAlign).parameters.keys()
    with pytest.raises(ophost.UnknownOperatorError, match="Did you mean"):
        ops.softmaxx(torch.ones(1))


def test_roi_align_equals_nd_and_has_the_right_gradient():
    x, rois = leaf(1, 2, 5, 6), torch.tensor([[0, 0.5, 1, 4, 3.5]], dtype=torch.float64)
    params = {"pooled_size": (2, 3), "spatial_scale": 1.0}
    expected = ophost.nd.contrib.ROIAlign(x.detach().numpy(), rois.numpy(), **params)
    assert np.array_equal(ops.contrib.ROIAlign(x, rois=rois, **params).detach(), expected)
    assert torch.autograd.gradcheck(lambda x: ops.contrib.ROIAlign(x, rois, **params), x)


@pytest.mark.parametrize("op_type", ["sq", "cube", "exp_of_double", "softmax", "Flatten"])
def test_gradients_of_each_kind_of_operator(op_type):
    assert torch.autograd.gradcheck(lambda x: ops.Custom(x.T, op_type=op_type), leaf(3, 2))


def test_integer_and_data_dependent_outputs():
    x = torch.tensor([1.0, -2, 3], requires_grad=True)
    values, indices = ops.positives(x)
    values.sum().backward()
    assert indices.tolist() == [0, 2] and x.grad.tolist() == [1, 0, 1]


def test_memory_is_shared_both_ways(host):
    addresses = []

    @host.register("spy")
    class Spy(ophost.ArrayOp):
        def forward(self, data):
            result = data + 1
            addresses.extend([data.ctypes.data, result.ctypes.data])
            return result

    x = torch.ones(3)
    y = ops.spy(x)
    assert addresses == [x.data_ptr(), y.data_ptr()]


def test_only_declared_dependencies_are_saved():
    saved, x = [], leaf(3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ops.negative(x)
        assert not saved
        ops.cube(x)
    assert len(saved) == 1 and torch.allclose(saved[0], 3 * x**2)


def test_overwriting_what_backward_needs_is_refused_or_harmless():
    x = leaf(3)
    inner = x * 1
    y = ops.sq(inner)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    ops.exp_of_double(x).zero_().add_(ops.exp_of_double(x).mul_(3)).sum().backward()
    assert torch.allclose(x.grad, 6 * (2 * x).exp())


def test_results_and_gradients_are_the_callers_own():
    a, b, head = leaf(200, 100), leaf(200, 100), torch.ones(200, 100, dtype=torch.float64)
    assert ops.Flatten(a).data_ptr() != a.data_ptr()
    ops.elemwise_add(a, b).backward(head)
    assert len({a.grad.data_ptr(), b.grad.data_ptr(), head.data_ptr()}) == 3


def test_a_result_with_a_reversed_axis_of_length_one(host):
    host.register("flipped", type("Flipped", (ophost.ArrayOp,), {"forward": _flipped}))
    assert ops.flipped(torch.ones(1, 2)).tolist() == [[2, 2]]


def _flipped(self, data):
    return (data * 2)[::-1]


def test_tensors_without_axes_and_operators_without_inputs():
    x = torch.tensor(3.0, requires_grad=True)
    ops.sq(x).sum().backward()
    assert x.grad.shape == () and x.grad == 6
    assert ops.random.uniform(2, 3, shape=(4,)).floor().tolist() == [2] * 4


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_follows_the_mode_and_updates_its_states(training):
    x, gamma, beta = leaf(6, 3), leaf(3), leaf(3)
    mean, var = torch.zeros(6, dtype=torch.float64)[::2], torch.ones(3, dtype=torch.float64)
    expected = F.batch_norm(x, mean.clone(), var.clone(), gamma, beta, training, eps=1e-3)
    ys = [
        ops.BatchNorm(x, gamma, beta, mean, var, fix_gamma=False, training=training) for _ in "12"
    ]
    head = torch.randn_like(x)
    torch.testing.assert_close(ys[0], expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, head) for y in (ys[0], expected)))
    torch.testing.assert_close(mean, x.detach().mean(0) * 0.19 * training)


def test_a_recorded_call_is_a_training_call_by_default():
    count = torch.zeros(1)
    ops.noisy(torch.ones(2), count)
    with torch.no_grad():
        ops.noisy(leaf(2, dtype=torch.float32), count)
    assert count == 0
    ops.noisy(leaf(2, dtype=torch.float32), count)
    assert count == 1


def test_an_operators_own_training_parameter_reaches_it(host):
    @host.register("flagged")
    class Flagged(ophost.ArrayOp):
        training: bool

        def forward(self, data):
            return data + self.training

    assert ops.flagged(torch.zeros(1), training=True) == 1


def test_each_call_keeps_its_own_state_until_its_last_backward():
    x, count = torch.ones(4, requires_grad=True), torch.zeros(1)
    first, second = ops.noisy(x, count), ops.noisy(x, count)
    for y in (first, first, second):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y)
    state = weakref.ref(second.grad_fn.call[1])
    second.sum().backward()
    assert state() is None
    with pytest.raises(RuntimeError, match="a second time"):
        second.sum().backward()


def test_torchs_seed_governs_random_operators_and_others_leave_it_alone():
    def sample():
        torch.manual_seed(3)
        return torch.stack([ops.Dropout(torch.ones(64), training=True) for _ in range(2)])

    first = sample()
    assert torch.equal(first, sample()) and not torch.equal(*first)
    before = torch.get_rng_state()
    ops.sq(torch.ones(2))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_repeats_the_mask(reentrant):
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(lambda x: ops.Dropout(x, training=True), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_inputs_are_widened(dtype):
    x, weight = leaf(2, 3, dtype=torch.float32), leaf(4, 3, dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        narrow = x @ torch.eye(3)
        y = ops.FullyConnected(narrow, weight, num_hidden=4, no_bias=True)
    torch.testing.assert_close(y, narrow.float() @ weight.T)
    y.sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).to(dtype).float().expand(2, 3))


def test_bfloat16_inputs_and_states():
    x, count = leaf(3, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.bfloat16)
    y = ops.noisy(x, count)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, count.item()) == (torch.float32, torch.bfloat16, 1)
    assert ops.sq(torch.ones(1, dtype=torch.float16)).dtype == torch.float16


@pytest.mark.parametrize("op_type", ["sq", "cube", "exp", "exp_of_double"])
def test_second_derivatives_are_refused_even_beside_another_path(op_type):
    x = leaf(2)
    with pytest.raises(ophost.GradientError, match="no second derivative"):
        y = ops.Custom(x, op_type=op_type) + x**3
        (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        torch.autograd.grad(grad.sum(), x)


def test_create_graph_still_gives_the_first_derivative():
    x = leaf(2)
    assert torch.equal(torch.autograd.grad(ops.sq(x).sum(), x, create_graph=True)[0], 2 * x)


def test_dual_tensors_are_refused():
    with forward_ad.dual_level():
        assert ops.sq(torch.tensor([3.0])) == 9
        with pytest.raises(ophost.GradientError, match="forward-mode"):
            ops.sq(forward_ad.make_dual(torch.ones(1), torch.ones(1)))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ops.sq(x.to(torch.complex64)), ophost.DTypeError, "sq: .*complex64"),
        (lambda x: ops.sq(x.to_sparse()), ophost.DTypeError, "sq: .*sparse_coo"),
        (lambda x: ops.sq(x.numpy()), ophost.InputError, "sq: .*Tensor"),
        (lambda x: ops.dot(x, x.numpy()), ophost.InputError, "dot: "),
        (lambda x: ops.dot(x, rhs=x.numpy()), ophost.InputError, "dot: .*Tensor"),
        (lambda x: ops.dot(x, x[:1]), ophost.ShapeError, "dot: "),
        (lambda x: ops.sq(x, out=x), ophost.ParameterError, "sq: .*out="),
        (lambda x: ops.sq(x, training="no"), ophost.ParameterError, "sq: training"),
        (lambda x: ops.clip(x, a_min=x, a_max=1), ophost.ParameterError, "clip: a_min"),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call(torch.ones(2))


def test_another_device_is_named():
    with torch._subclasses.FakeTensorMode(), pytest.raises(ophost.DeviceError, match=r"sq: .*xpu"):
        ops.sq(torch.empty(2, device="xpu"))


def test_backward_runs_on_the_host_of_forward_and_off_its_tape():
    x = leaf(2)
    with ophost.autograd.record():
        y = ops.exp_of_double(x)
        assert ophost.autograd.is_recording()
    with ophost.Host(plugins=[]):
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y)


def test_states_are_updated_in_inference_mode():
    with torch.inference_mode():
        count = torch.zeros(1)
        ops.noisy(torch.ones(2), count, training=True)
    assert count == 1
