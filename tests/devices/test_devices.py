"""The host on a device whose memory it cannot touch."""

import pickle
import warnings

import numpy as np
import pytest

import ophost
from ophost import autograd, nd, sym
from ophost.testing import SealedDevice
from support import classic, listed, square_backward, square_forward

DEVICE, OTHER = ophost.Context("sealed", 0), ophost.Context("sealed", 1)
pytestmark = pytest.mark.filterwarnings("error::ophost.DeviceFallbackWarning")


@pytest.fixture(autouse=True)
def host():
    with ophost.Host() as host:
        host.register(ophost.Device("sealed", SealedDevice))
        yield host


def variable(values, grad_req="write"):
    array = nd.array(values, DEVICE)
    array.attach_grad(grad_req)
    return array


def copies():
    return DEVICE.device.uploads + DEVICE.device.downloads


class Double(ophost.ArrayOp):
    def forward(self, data):
        return np.asarray(data) * 2

    def backward(self, grad):
        return np.asarray(grad) * 2


class DoubleOnDevice:
    def forward(self, data, *, call):
        return call.xp.add(data, data, out=call.output())


def test_arrays_are_made_on_the_context():
    with DEVICE:
        made = [
            nd.zeros(2),
            nd.ones(2),
            nd.full(2, 7),
            nd.arange(2),
            nd.eye(2, 3, 1),
            nd.array([5]),
        ]
    assert {array.context for array in made} == {DEVICE}
    assert [*map(listed, made)] == [[0, 0], [1, 1], [7, 7], [0, 1], [[0, 1, 0], [0, 0, 1]], [5]]
    assert made[-1].asscalar() == 5
    assert repr(made[-1]) == "\n[5.]\n<NDArray 1 @sealed(0)>"


def test_copies_between_all_devices_are_independent():
    x = nd.array([1, 2])
    first = x.as_in_context(DEVICE)
    second = first.copyto(OTHER)
    x[:] = 0
    first += 1
    first.asnumpy()[:] = 9
    assert first.as_in_context(DEVICE) is first
    assert (listed(first), listed(second), second.context) == ([2, 3], [1, 2], OTHER)
    assert listed(second.copyto(x)) == [1, 2]
    assert listed(first.astype("int32").copyto(second)) == [2, 3]


def test_numpy_reads_a_copy_that_it_cannot_write():
    x = nd.array([1, 2], DEVICE)
    assert np.mean(x) == 1.5
    with pytest.raises(ValueError, match="read-only"):
        np.add(1, 1, out=np.asarray(x))


@pytest.mark.parametrize(
    "key", [1, -1, slice(1, None), (1, 2), (..., 1), (slice(None, None, -1), None), [2, 0, 2]]
)
def test_indexing_agrees_with_the_cpu(key):
    results = []
    for ctx in (ophost.cpu(), DEVICE):
        x = nd.arange(12, ctx=ctx).reshape(3, 4)
        x.attach_grad()
        with autograd.record():
            part = x[key]
        part.backward()
        read = listed(part)
        x[key] = -1
        assert part.context is x.grad.context is ctx
        results.append((read, listed(x.grad), listed(x)))
    assert results[0] == results[1]


def test_views_masks_and_overlapping_writes():
    x = nd.arange(5, ctx=DEVICE)
    x[1:] = x[:-1]
    x[3:][:] = np.array([[8, 9]])
    assert listed(x[nd.array([4, 2], DEVICE)]) == [9, 1]
    assert listed(x[(x > 1).astype(bool)]) == [8, 9]
    for bad in (5, [0, 5], nd.array([-6], DEVICE)):
        with pytest.raises(ophost.BoundsError):
            x[bad]
    with pytest.raises(ophost.ShapeError):
        x[:] = nd.ones(2, DEVICE)


def test_a_recorded_assignment_and_a_move_carry_gradients():
    x, row = nd.array([[1, 2], [3, 4]]), variable([5])
    x.attach_grad()
    with autograd.record():
        moved = x.as_in_context(DEVICE)
        moved[0, :] = row
        y = (moved * moved).as_in_context(ophost.cpu())
    y.backward()
    assert (listed(x.grad), listed(row.grad)) == ([[0, 0], [6, 8]], [20])


def test_a_training_step_never_leaves_the_device():
    w, x = variable([[1, 2]], "add"), nd.array([[3], [4]], DEVICE)
    before = copies()
    for _ in range(2):
        with autograd.record():
            loss = (nd.dot(w, x) + w.sum()).square()
        loss.backward()
    nd.sgd_update(w, w.grad, lr=1 / 56, out=w)
    assert copies() == before
    assert listed(w.grad) == [[224, 280]]
    np.testing.assert_allclose(w.asnumpy(), [[-3, -3]], rtol=1e-6)


def test_results_never_alias_inputs_and_overwrites_are_noticed():
    x = variable([3])
    same = nd.identity(x)
    with autograd.record():
        y = nd.square(x)
    x[:] = 4
    assert listed(same) == [3]
    with pytest.raises(ophost.GradientError, match="overwritten"):
        y.backward()


def test_mixed_devices_are_refused():
    here, there, cpu = (nd.ones(2, ctx) for ctx in (DEVICE, OTHER, ophost.cpu()))
    for other in (there, cpu):
        with pytest.raises(ophost.DeviceError, match="as_in_context"):
            here + other
        with pytest.raises(ophost.DeviceError, match="out is on"):
            nd.negative(here, out=other)
        with pytest.raises(ophost.DeviceError, match="out is on"):
            nd.negative(other, out=here)


def test_an_operator_without_a_kernel_runs_on_the_cpu_and_warns_once(host):
    host.register("double", Double)
    with pytest.warns(ophost.DeviceFallbackWarning, match="double") as caught:
        for values in ([1], [1, 2]):
            x = variable(values)
            with autograd.record():
                y = nd.Custom(x, op_type="double")
            y.backward()
    assert len(caught) == 1
    assert (y.context, listed(y), listed(x.grad)) == (DEVICE, [2, 4], [2, 2])


def test_states_are_updated_through_the_cpu(host):
    class Count(ophost.ArrayOp):
        auxiliary_states = ("count",)

        def infer_shape(self, in_shape):
            return in_shape, in_shape, [(1,)]

        def forward(self, data, count):
            count += 1
            return data

    host.register("count", Count)
    count = nd.zeros(1, DEVICE)
    with pytest.warns(ophost.DeviceFallbackWarning):
        nd.Custom(nd.ones(2, DEVICE), count, op_type="count")
    assert listed(count) == [1]


@pytest.mark.parametrize("device", ["sealed", "*"])
def test_a_kernel_serves_only_its_device(host, device):
    host.register("double", Double)
    host.register(ophost.Kernel("double", DoubleOnDevice, device=device))
    x, before = nd.ones(2, DEVICE), copies()
    y = nd.Custom(x, op_type="double")
    assert copies() == before
    assert listed(y) == listed(nd.Custom(nd.ones(2), op_type="double")) == [2, 2]


def test_a_result_left_on_the_cpu_is_refused(host):
    members = {"any_device": True, "forward": lambda self, data: np.ones(2, np.float32)}
    host.register("stray", type("Stray", (ophost.ArrayOp,), members))
    with pytest.raises(ophost.ContractError, match=r"array on sealed\(0\)"):
        nd.Custom(nd.ones(2, DEVICE), op_type="stray")


def test_classic_and_composite_operators_run_in_the_context():
    def forward(self, is_train, req, in_data, out_data, aux):
        assert in_data[0].context is ophost.current_context() is DEVICE
        with pytest.raises(ophost.ReadOnlyError):
            in_data[0][:] = 0
        square_forward(self, is_train, req, in_data, out_data, aux)
        self.assign(out_data[0], "add", np.ones(1))

    classic("square_plus_one", forward, square_backward)

    @ophost.composite
    def outer(data):
        return nd.Custom(data, op_type="square_plus_one") + nd.ones(data.shape)

    x = variable([3])
    with autograd.record():
        y = outer(x)
    y.backward()
    assert (y.context, listed(y), listed(x.grad)) == (DEVICE, [11], [6])


def test_an_array_op_driven_through_create_operator():
    op, x, y = Double().create_operator(DEVICE, [], []), nd.ones(1, DEVICE), nd.zeros(1, DEVICE)
    op.forward(True, ["write"], [x], [y], [])
    op.backward(["add"], [y], [x], [y], [x], [])
    assert (listed(y), listed(x)) == ([2], [5])


def test_an_executor_runs_on_the_device():
    data, weight = sym.Variable("data"), sym.Variable("weight")
    hidden = sym.relu(sym.broadcast_mul(data, weight))
    executor = (hidden + hidden).sum().simple_bind(DEVICE, data=(1, 2), weight=(1, 2))
    executor.copy_params_from({"weight": nd.array([[2, -1]])})
    (y,) = executor.forward(True, data=np.array([[3, 4]], np.float32))
    executor.backward()
    assert (y.context, listed(y), listed(executor.grad_dict["weight"])) == (DEVICE, [12], [[6, 0]])
    assert listed(executor.forward(data=nd.ones((3, 2)))[0]) == [12]
    with pytest.raises(ophost.DeviceError, match="as_in_context"):
        data.bind(DEVICE, {"data": nd.ones(1)})


@pytest.mark.parametrize("suffix", ["params", "npz", "safetensors"])
def test_saved_arrays_load_on_the_cpu(tmp_path, suffix):
    nd.save(tmp_path / f"x.{suffix}", {"x": nd.array([1, 2], DEVICE)})
    loaded = nd.load(tmp_path / f"x.{suffix}")["x"]
    assert (loaded.context, listed(loaded)) == (ophost.cpu(), [1, 2])


def test_pickling_keeps_the_device():
    x = pickle.loads(pickle.dumps(nd.array([1, 2], OTHER, "int32")))
    assert (x.context, x.dtype, listed(x)) == (OTHER, np.int32, [1, 2])


def test_dlpack_shares_the_device_memory():
    x = variable([1, 2])
    with autograd.record():
        y = nd.square(x)
    shared = nd.from_dlpack(x)
    shared[0] = 7
    assert (shared.context, listed(x)) == (DEVICE, [7, 2])
    with pytest.raises(ophost.GradientError, match="overwritten"):
        y.backward()


def test_the_seed_governs_the_device_stream(host):
    class Noise(ophost.ArrayOp):
        any_device = True

        def forward(self, data, *, call):
            return call.rng.random(data.shape, data.dtype)

    def draws(seed):
        ophost.random.seed(seed)
        return [listed(nd.Custom(nd.ones(4, DEVICE), op_type="noise")) for _ in range(2)]

    host.register("noise", Noise)
    first, second = draws(1)
    assert first != second
    assert draws(1) == [first, second] != draws(2)


def test_a_gradient_that_would_be_sparse_is_dense():
    table = variable([[1], [2]])
    with pytest.warns(ophost.DeviceFallbackWarning), autograd.record():
        y = nd.Embedding(nd.ones(2, DEVICE), table, input_dim=2, output_dim=1, sparse_grad=True)
    y.backward()
    assert listed(table.grad) == [[0], [2]]


def test_a_module_learns_the_same_on_two_devices():
    weight = sym.Variable("the_weight", shape=(2, 1))
    net = sym.MakeLoss(sym.square(sym.dot(sym.Variable("data"), weight) - 1))
    learnt = []
    for context in (ophost.cpu(), [DEVICE, OTHER]):
        module = ophost.mod.Module(net, label_names=None, context=context)
        batches = ophost.io.NDArrayIter(np.arange(8, dtype="f").reshape(4, 2), batch_size=4)
        with warnings.catch_warnings(action="ignore", category=ophost.DeviceFallbackWarning):
            module.fit(batches, num_epoch=2, eval_metric="loss", initializer=ophost.init.Zero())
        learnt.append(module.get_params()[0]["the_weight"].asnumpy())
    assert learnt[0].all()
    np.testing.assert_allclose(*learnt, rtol=1e-6)


def test_waiting_reaches_the_device():
    x, before = nd.ones(1, DEVICE), DEVICE.device.waits
    x.wait_to_read()
    nd.waitall()
    assert DEVICE.device.waits == before + 2


def test_the_error_says_whether_the_plugin_or_the_device_is_missing():
    class Absent(SealedDevice):
        @classmethod
        def count(cls):
            raise ophost.DeviceError("no driver")

    with ophost.Host(plugins=[]) as host:
        with pytest.raises(ophost.DeviceError, match=r"no installed plugin.*ophost-cuda"):
            nd.ones(1, ophost.gpu(7))
        assert ophost.num_gpus() == 0
        host.register(ophost.Device("gpu", Absent))
        with pytest.raises(ophost.DeviceError, match="no driver"):
            nd.ones(1, ophost.gpu(7))
        assert ophost.num_gpus() == 0
        host.register(ophost.Device("gpu", SealedDevice))
        with pytest.raises(ophost.DeviceError, match=r"no gpu\(7\): this machine has 2"):
            nd.ones(1, ophost.gpu(7))
        assert ophost.num_gpus() == 2
