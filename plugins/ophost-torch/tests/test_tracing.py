"""Calls under torch.compile, torch.export and fake tensors."""

import io

import ophost_torch
import pytest
import torch
from ophost_torch import ops
from torch._dynamo.testing import CompileCounterWithBackend

import ophost

ROI_PARAMS = {"pooled_size": (2, 2), "spatial_scale": 1.0}


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True, **options})


def with_gradient(function, x, *others):
    x = x.clone().requires_grad_()
    y = function(x, *others)
    return y, torch.autograd.grad((y * y).sum(), x)


def rois(count):
    return torch.tensor([[0, 0.5, 1, 4, 3.5]]).repeat(count, 1)


def detect(x, regions, scores):
    values, indices = ops.Custom(scores * x.mean(), op_type="positives")
    pooled = ops.contrib.ROIAlign(x.sin(), regions[indices], **ROI_PARAMS)
    return ops.exp_of_double(ops.cube(x)).sum() + pooled.sum() + values.sum()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_with_integer_and_data_dependent_outputs(backend):
    function, x = compiled(detect, backend), torch.rand(1, 2, 5, 6)
    for scores in ([1.0, -1, 2], [-1.0, 1, -1], [-1.0, -1, -1]):
        arguments = x, rois(3), torch.tensor(scores)
        expected = with_gradient(detect, *arguments)
        torch.testing.assert_close(with_gradient(function, *arguments), expected)


def test_a_break_in_the_graph_runs_the_operator_as_it_is():
    function = compiled(lambda x: ops.positives(x + 1)[0] * 2, fullgraph=False)
    assert function(torch.tensor([1.0, -3])).tolist() == [4]


def test_one_graph_serves_any_number_of_regions():
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(1, 2, 5, 6)

    def pool(x, regions):
        return ops.contrib.ROIAlign(x, regions, pooled_size=(2, 2), spatial_scale=1.0)

    function = compiled(pool, counter, dynamic=True)
    for count in (3, 4, 9):
        expected = with_gradient(pool, x, rois(count))
        torch.testing.assert_close(with_gradient(function, x, rois(count)), expected)
    assert counter.frame_count == 1


def test_changing_shapes_and_parameters_stay_right():
    def function(x, slope):
        flat = ops.reshape(ops.exp_of_double(x), shape=(x.shape[0] * 2,))
        return ops.contrib.quadratic(flat, b=slope)

    traced = compiled(function)
    for rows, slope in ((2, 1.0), (3, 2.0), (4, 3.0), (4, 4.0)):
        x = torch.randn(rows, 2)
        torch.testing.assert_close(traced(x, slope), function(x, slope))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_classic_operator_is_replayed_with_its_seed_and_old_state(backend):
    function, count = compiled(lambda x, count: ops.noisy(x, count), backend), torch.zeros(1)
    x = torch.ones(5, requires_grad=True)
    first, second = function(x, count), function(x, count)
    for y in (first, second):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert count == 2 and not torch.allclose(2 * first, second)


def test_two_dropouts_draw_two_masks():
    x = torch.ones(64, requires_grad=True)
    first, second = compiled(lambda x: (ops.Dropout(x), ops.Dropout(x)))(x)
    first.sum().backward()
    assert torch.equal(x.grad, first) and not torch.equal(first, second)


def test_batch_norm_updates_its_states_as_in_an_eager_call():
    def run(function):
        mean, var = torch.zeros(3), torch.ones(3)
        return with_gradient(function, x, torch.ones(3), torch.zeros(3), mean, var), mean, var

    x = torch.randn(6, 3)
    torch.testing.assert_close(run(compiled(ops.BatchNorm)), run(ops.BatchNorm))


def test_autocast_and_func_inside_a_compiled_function():
    x = torch.randn(2, 2)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(lambda x: ops.sq(x @ x))(x), (x @ x).float() ** 2)
    slopes = compiled(torch.func.grad(lambda x: ops.cube(x).sum()))(x)
    torch.testing.assert_close(slopes, 3 * x**2)
    with pytest.raises(RuntimeError, match="forward-mode"):
        compiled(lambda x: torch.func.jvp(ops.sq, (x,), (x,)))(x)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("op_type", "others", "params"),
    [
        ("cube", [], {}),
        ("positives", [], {}),
        ("exp_of_double", [], {}),
        ("noisy", [torch.ones(1)], {}),
        ("Dropout", [], {"training": True}),
        ("topk", [], {"k": 2, "ret_typ": "both", "dtype": "int32"}),
    ],
)
def test_opcheck(op_type, others, params, requires_grad):
    x = torch.randn(5, requires_grad=requires_grad)
    assert set(ophost_torch.opcheck(op_type, x, *others, **params).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_survives_a_file(strict):
    layer = ophost_torch.Operator(
        "FullyConnected", num_hidden=2, weight=torch.randn(2, 3), bias=torch.randn(2)
    )
    batch, file = {0: torch.export.Dim("batch")}, io.BytesIO()
    program = torch.export.export(
        torch.nn.Sequential(layer), (torch.ones(4, 3),), dynamic_shapes=[batch], strict=strict
    )
    torch.export.save(program, file)
    loaded, x = torch.export.load(file).module(), torch.randn(7, 3)
    torch.testing.assert_close(loaded(x), layer(x))
    loaded(x).sum().backward()
    torch.testing.assert_close(loaded.get_parameter("0.bias").grad, torch.full((2,), 7.0))
    with pytest.raises(ophost.GradientError, match="data needed no gradient"):
        loaded(x.requires_grad_()).sum().backward()


def test_meta_tensors_get_shapes_and_real_tracers_see_the_call():
    y = ops.sum(torch.empty(2, 3, device="meta"), axis=1)
    assert y.is_meta and y.shape == (2,)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: ops.sq(x))(torch.ones(1))
    assert graph(torch.tensor([3.0])) == 9


def test_a_compiled_backward_finds_the_host_of_its_forward():
    x = torch.tensor([3.0], requires_grad=True)
    y = compiled(lambda x: ops.sq(x))(x)
    with ophost.Host(plugins=[]):
        y.backward()
    assert x.grad == 6
