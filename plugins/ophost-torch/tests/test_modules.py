"""Operators and checkpoints as modules."""

import copy
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ophost_torch import Network, Operator
from torch.utils.data import DataLoader

import ophost
from ophost import nd, sym


@pytest.fixture
def prefix(tmp_path):
    net = sym.BatchNorm(sym.var("data"), fix_gamma=False, name="norm")
    net = sym.FullyConnected(sym.tanh(net), num_hidden=2, name="head.fc")
    net = sym.SoftmaxOutput(net, name="softmax")
    rng = np.random.default_rng(0)
    shapes = {"norm_gamma": 3, "norm_beta": 3, "head.fc_weight": (2, 3), "head.fc_bias": 2}
    weights = {name: nd.array(rng.normal(size=shape)) for name, shape in shapes.items()}
    states = {"norm_moving_mean": nd.zeros(3), "norm_moving_var": nd.ones(3)}
    ophost.model.save_checkpoint(tmp_path / "net", 0, net, weights, states)
    return tmp_path / "net"


def logits(net, x):
    states = net.norm_moving_mean.clone(), net.norm_moving_var.clone()
    normed = F.batch_norm(x, *states, net.norm_gamma, net.norm_beta, net.training, eps=1e-3)
    return F.linear(normed.tanh(), net.head_fc_weight, net.head_fc_bias)


def batch_norm():
    ones, zeros = torch.ones(3), torch.zeros(3)
    return Operator("BatchNorm", gamma=ones, beta=zeros, moving_mean=zeros, moving_var=ones)


def test_an_operator_has_parameters_buffers_and_modes():
    layer, x = batch_norm(), torch.randn(8, 3) + 5
    assert [name for name, _ in layer.named_parameters()] == ["gamma", "beta"]
    layer.eval()(x)
    assert not layer.moving_mean.any()
    layer.train()(x).sum().backward()
    torch.testing.assert_close(layer.moving_mean, 0.1 * x.mean(0))
    assert layer.beta.grad.tolist() == [8] * 3 and not layer.beta.any()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_checkpoints_gradients_are_pytorchs(prefix, training, is_compiled):
    net = Network.load_checkpoint(prefix, 0, outputs="head.fc_output").train(training)
    run = torch.compile(net, backend="aot_eager", fullgraph=True) if is_compiled else net
    x, labels = torch.randn(8, 3, requires_grad=True), torch.randint(2, (8,))
    losses = [F.cross_entropy(y, labels) for y in (logits(net, x), run(x))]
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, *net.parameters()]) for y in losses))
    torch.testing.assert_close(net.norm_moving_mean, 0.1 * x.detach().mean(0) * training)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_loss_layer_infers_without_labels_but_trains_only_with_them(prefix, is_compiled):
    net, x, labels = Network.load_checkpoint(prefix, 0), torch.randn(8, 3), torch.randint(2, (8,))
    run = torch.compile(net, backend="aot_eager", fullgraph=True) if is_compiled else net
    torch.testing.assert_close(run(x), logits(net, x).softmax(1))
    with pytest.raises(ophost.GradientError, match="softmax_label"):
        run(x).sum().backward()
    run(x, softmax_label=labels.float()).sum().backward()
    loss = F.cross_entropy(logits(net, x), labels, reduction="sum")
    torch.testing.assert_close(net.norm_beta.grad, torch.autograd.grad(loss, net.norm_beta)[0])


def test_an_exported_network_updates_its_states(prefix):
    net, x = Network.load_checkpoint(prefix, 0, outputs="head.fc_output"), torch.randn(8, 3)
    exported = torch.export.export(copy.deepcopy(net), (x,)).run_decompositions({}).module()
    torch.testing.assert_close(exported(x), net(x))
    torch.testing.assert_close(exported.norm_moving_mean, 0.1 * x.mean(0))


def test_per_sample_gradients_of_a_network(prefix):
    net = Network.load_checkpoint(prefix, 0, outputs="head.fc_output").eval()
    weights, x = dict(net.named_parameters()), torch.randn(4, 3)
    grad = torch.func.grad(lambda w, row: torch.func.functional_call(net, w, row[None]).sum())
    found = torch.func.vmap(grad, (None, 0))(weights, x)["norm_gamma"]
    expected = [torch.autograd.grad(net(row[None]).sum(), net.norm_gamma)[0] for row in x]
    torch.testing.assert_close(found, torch.stack(expected))


def test_fine_tuning_lowers_the_loss_and_can_be_saved(prefix):
    net, x = Network.load_checkpoint(prefix, 0, outputs="head.fc_output"), torch.randn(64, 3)
    labels, optimizer = (x[:, 0] > 0).long(), torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x), labels)
        loss.backward()
        optimizer.step()
    assert loss < 0.1
    net.save_checkpoint(prefix, 1)
    torch.testing.assert_close(Network.load_checkpoint(prefix, 1).eval()(x), net.eval()(x))


def test_modules_survive_deepcopy_and_torch_save(prefix):
    model = torch.nn.Sequential(batch_norm(), Network.load_checkpoint(prefix, 0)).eval()
    x, file = torch.randn(4, 3), io.BytesIO()
    expected = model(x)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model[1].head_fc_weight.data.zero_()
    for other in copies:
        assert torch.equal(other(x), expected)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_module_runs_in_a_dataloaders_worker(prefix, start):
    net = Network.load_checkpoint(prefix, 0).eval().requires_grad_(False)
    x = torch.randn(2, 4, 3)
    expected = [net(batch) for batch in x]
    loader = DataLoader(x, None, collate_fn=net, num_workers=1, multiprocessing_context=start)
    torch.testing.assert_close(list(loader), expected)


def test_missing_weights_and_inputs_are_named(prefix):
    symbol, weights, states = ophost.model.load_checkpoint(prefix, 0)
    with pytest.raises(ophost.InputError, match="norm_moving_mean"):
        Network(symbol, weights)
    net = Network(symbol, weights, states)
    for keywords in ({}, {"image": torch.ones(1, 3)}, {"data": np.ones((1, 3))}):
        with pytest.raises(ophost.InputError, match="data"):
            net(**keywords)


def test_the_readme_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parent.parent / "README.md").read_text()
    blocks, namespace = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        exec(block, namespace)
    assert namespace["x"].grad is not None
