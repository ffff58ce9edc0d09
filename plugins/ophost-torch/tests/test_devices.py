"""The route of CUDA tensors, with CPU tensors that pretend to be on a device of sealed arrays."""

import contextlib

import pytest
import torch
from ophost_torch import Network, devices, ops
from torch._subclasses import FakeTensorMode

import ophost
from ophost import sym
from ophost.testing import SealedDevice

DEVICE, STREAM = ophost.Context("streamed"), 7


class Streamed(SealedDevice):
    stream = None

    @contextlib.contextmanager
    def on_stream(self, handle):
        outer, self.stream = self.stream, handle
        yield
        self.stream = outer


class Probe(ophost.ArrayOp):
    """Squares, and notes where its arrays are and on which stream it runs."""

    any_device = True
    seen = []  # noqa: RUF012

    def _note(self, *arrays):
        self.seen.append((DEVICE.device.stream, *map(DEVICE.device.address, arrays)))

    def forward(self, data):
        self._note(data, out := data * data)
        return out

    def backward(self, grad, data):
        self._note(data, d_data := 2 * grad * data)
        return d_data


@pytest.fixture
def pretend(monkeypatch):
    def refuse(tensor, force=False):
        raise TypeError("a tensor on a device is no NumPy array")

    monkeypatch.setattr(torch.Tensor, "numpy", refuse)
    monkeypatch.setattr(devices, "context_of", lambda tensor: DEVICE)
    monkeypatch.setattr(devices, "current_stream", lambda ctx: STREAM)
    with ophost.Host() as host:
        host.register(ophost.Device("streamed", Streamed))
        host.register("probe", Probe)
        Probe.seen.clear()
        yield DEVICE.device


def test_nothing_is_copied_and_both_passes_use_the_callers_stream(pretend):
    x, before = torch.tensor([1.0, 3.0], requires_grad=True), (pretend.uploads, pretend.downloads)
    y = ops.Custom(x, op_type="probe")
    (grad,) = torch.autograd.grad(y.sum(), x)
    assert (y.tolist(), grad.tolist()) == ([1, 9], [2, 6])
    assert Probe.seen == [(STREAM, x.data_ptr(), each.data_ptr()) for each in (y, grad)]
    assert (pretend.uploads, pretend.downloads) == before


def test_strided_inputs_scalars_and_states(pretend):
    weight, momentum = torch.ones(2, 3), torch.ones(3, 2).T
    new = ops.sgd_mom_update(weight, torch.ones(3, 2).T, momentum, lr=2, momentum=1)
    assert (new.unique().tolist(), momentum.unique().tolist()) == ([0], [-1])
    assert ops.square(torch.tensor(3.0)).item() == 9


def test_a_transform_takes_the_same_route(pretend):
    grad = torch.func.grad(lambda x: ops.Custom(x, op_type="probe").sum())(torch.tensor([3.0]))
    assert grad.tolist() == [6]
    assert [stream for stream, *_ in Probe.seen] == [STREAM, STREAM]


def test_a_whole_graph_stays_on_the_device(pretend):
    module = Network(sym.Custom(sym.Variable("data"), op_type="probe") * 2, {}, {})
    x, before = torch.tensor([3.0], requires_grad=True), pretend.downloads
    module(x).sum().backward()
    assert (x.grad.tolist(), pretend.downloads) == ([12], before)


def test_a_traced_call_on_cuda_gives_a_cuda_tensor():
    with FakeTensorMode():
        y = ops.square(torch.empty(2, 3, device="cuda"))
    assert (y.device.type, y.shape) == ("cuda", (2, 3))


def test_mixed_devices_are_refused(pretend, monkeypatch):
    here, there = torch.ones(1), torch.ones(2)
    monkeypatch.setattr(devices, "context_of", lambda x: DEVICE if len(x) == 1 else ophost.cpu())
    with pytest.raises(ophost.DeviceError, match="Move them"):
        ops.broadcast_add(here, there)


def test_a_classic_operator_with_a_state_is_replayed_on_the_device(pretend):
    class Scale(ophost.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            aux[0][:] = self.factor = aux[0] + 1
            self.assign(out_data[0], req[0], in_data[0] * self.factor)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_grad[0] * self.factor)

    @ophost.register("scale")
    class ScaleProp(ophost.CustomOpProp):
        def list_auxiliary_states(self):
            return ["count"]

        def infer_shape(self, in_shape):
            return in_shape, in_shape, in_shape

        def create_operator(self, ctx, shapes, dtypes):
            return Scale()

    def loss(x):
        return ops.Custom(x, torch.full((1,), 2.0), op_type="scale").sum()

    assert torch.func.grad(loss)(torch.ones(1)).tolist() == [3]
