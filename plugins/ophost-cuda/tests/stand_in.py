"""A GPU with no hardware: sealed NumPy arrays for CuPy's, and another way to start a kernel."""

import numpy as np
import ophost_cuda
from ophost_cuda.device import CudaDevice

import ophost
from ophost.testing import SealedDevice, all_samples
from ophost.testing.sealed import SealedArray

OPERATORS = [kernel.operator for kernel in ophost_cuda.ophost_kernels()]


class StandIn(SealedDevice):
    kernel_for = CudaDevice.kernel_for


def new_host():
    host = ophost.Host()
    host.register(ophost.Device("gpu", StandIn))
    return host


def opened(arguments):
    """A kernel's arguments, with the NumPy array behind each of the device's."""
    assert not any(isinstance(each, np.ndarray) for each in arguments), "an array is on the CPU"
    values = [each._values if isinstance(each, SealedArray) else each for each in arguments]
    assert all(x.flags.c_contiguous and x.size for x in values if isinstance(x, np.ndarray))
    return values


def gpu_operators():
    """The plugin's operators, and the built-in ones that run on any device."""
    host = ophost.current_host()
    described = [host.describe(name) for name in host.operators()]
    return sorted(
        {
            each.name
            for each in described
            if getattr(each.cls, "any_device", False)
            or any(kernel.device in ("gpu", "*") for kernel in each.kernels)
        }
    )


def train_once(op, sample, dtype=None):
    arrays = [np.asarray(values, dtype) for values in sample.inputs]
    inputs = [ophost.nd.array(array, ophost.gpu(), array.dtype) for array in arrays]
    floats = [x for x in inputs if np.dtype(x.dtype).kind == "f"]
    for array in floats:
        array.attach_grad()
    with ophost.gpu(), ophost.autograd.record():
        outputs = ophost.nd.Custom(*inputs, op_type=op, **sample.params)
    if floats:
        ophost.autograd.backward(outputs)


def samples():
    """Those of the plugin's operators, but for integer data, which goes to the CPU."""
    every = all_samples(OPERATORS)
    return [(op, each) for op, each in every if np.asarray(each.inputs[0]).dtype.kind == "f"]
