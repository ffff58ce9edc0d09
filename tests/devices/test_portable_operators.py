"""Every built-in operator that claims to run on any device gives the CPU's results on one."""

import numpy as np
import pytest

import ophost
from ophost.testing import SealedDevice, all_samples, check_on_device

pytestmark = pytest.mark.filterwarnings("error::ophost.DeviceFallbackWarning")


_RANDOM = ("Dropout", "_random_uniform", "_random_normal")


def _is_portable(name, sample):
    described = ophost.current_host().describe(name)
    has_kernel = any(kernel.device == "*" for kernel in described.kernels)
    if name in _RANDOM or ("softmax" in name and sample.params.keys() & {"use_length", "dtype"}):
        return False
    return has_kernel or getattr(described.cls, "any_device", False)


@pytest.fixture(scope="module")
def host():
    host = ophost.Host()
    host.register(ophost.Device("sealed", SealedDevice))
    return host


@pytest.mark.parametrize(
    ("op", "sample"), [pair for pair in all_samples() if _is_portable(*pair)], ids=str
)
def test_the_device_agrees_with_the_cpu(host, op, sample):
    with host:
        check_on_device(op, sample, ophost.Context("sealed"))


def test_random_operators_draw_on_the_device(host):
    with host, ophost.Context("sealed") as ctx, ophost.autograd.train_mode():
        ophost.random.seed(0)
        ones, before = ophost.nd.ones(4000), ctx.device.uploads
        uniform = ophost.nd.random.uniform(2, 4, shape=4000, dtype="float16").asnumpy()
        normal = ophost.nd.random.normal(5, 2, shape=4000).asnumpy()
        dropped = ophost.nd.Dropout(ones, p=0.75).asnumpy()
        assert ctx.device.uploads == before
        with pytest.raises(ophost.ParameterError):
            ophost.nd.random.normal(0, -1)
    assert uniform.min() >= 2 and uniform.max() < 4 and set(dropped) == {0, 4}
    moments = [uniform.mean(dtype=float), normal.mean(), normal.std(), dropped.mean()]
    np.testing.assert_allclose(moments, [3, 5, 2, 1], atol=0.1)


def test_a_wrong_kernel_is_caught():
    class Wrong:
        def backward(self, grad, data):
            return grad * data

    with ophost.Host() as host:
        host.register(ophost.Device("sealed", SealedDevice))
        host.register(ophost.Kernel("square", Wrong, device="sealed"))
        with pytest.raises(AssertionError, match="gradient"):
            check_on_device("square", ophost.Sample("one", [[1.0, 2.0]]), ophost.Context("sealed"))
