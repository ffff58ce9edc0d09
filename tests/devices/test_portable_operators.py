"""Every built-in operator that claims to run on any device gives the CPU's results on one."""

import pytest

import ophost
from ophost.testing import SealedDevice, all_samples, check_on_device

pytestmark = pytest.mark.filterwarnings("error::ophost.DeviceFallbackWarning")


def _is_portable(name):
    described = ophost.current_host().describe(name)
    has_kernel = any(kernel.device == "*" for kernel in described.kernels)
    return has_kernel or getattr(described.cls, "any_device", False)


@pytest.fixture(scope="module")
def host():
    host = ophost.Host()
    host.register(ophost.Device("sealed", SealedDevice))
    return host


@pytest.mark.parametrize(
    ("op", "sample"), [pair for pair in all_samples() if _is_portable(pair[0])], ids=str
)
def test_the_device_agrees_with_the_cpu(host, op, sample):
    with host:
        check_on_device(op, sample, ophost.Context("sealed"))


def test_a_wrong_kernel_is_caught():
    class Wrong:
        def backward(self, grad, data):
            return grad * data

    with ophost.Host() as host:
        host.register(ophost.Device("sealed", SealedDevice))
        host.register(ophost.Kernel("square", Wrong, device="sealed"))
        with pytest.raises(AssertionError, match="gradient"):
            check_on_device("square", ophost.Sample("one", [[1.0, 2.0]]), ophost.Context("sealed"))
