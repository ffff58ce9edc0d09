"""What can be learnt of the real compiler and the real CuPy with no GPU."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import cupy
import cupyx.scipy.special
import numpy as np
import pytest
from stand_in import gpu_operators, train_once

from ophost.testing import all_samples, sealed

_REAL = os.environ | {"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=_REAL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_kernel_compiles_for_sm_90(dtype):
    assert int(python(Path(__file__).with_name("compile_kernels.py"), dtype)) > 0


def test_the_plugin_costs_nothing_until_used_and_says_that_no_gpu_is_found():
    script = """
import sys, ophost
ophost.nd.relu(ophost.nd.ones(1))
print("cupy" in sys.modules, ophost.num_gpus())
try:
    ophost.nd.ones(1, ophost.gpu())
except ophost.DeviceError as error:
    print(error)
"""
    assert python("-c", script).startswith("False 0\nophost-cuda is installed, but CUDA finds no")


def check_call(function, args, options):
    """Raise unless CuPy has the NumPy function that is being called, with these parameters."""
    owner, name = getattr(function, "__self__", None), function.__name__
    if isinstance(owner, np.ufunc):
        theirs = getattr(cupy, owner.__name__, None) or getattr(cupyx.scipy.special, owner.__name__)
        if name == "__call__":
            assert options.keys() <= {"out", "dtype", "casting"}, owner
            return
        theirs, known = getattr(theirs, name), "axis dtype out keepdims"
    elif isinstance(owner, np.random.Generator):
        theirs, known = getattr(cupy.random.Generator, name), None
        args = (owner, *args)
    elif getattr(function, "__objclass__", None) is np.ndarray:
        theirs, known = getattr(cupy.ndarray, name), None
    else:
        theirs, known = getattr(cupy, name), None
    try:
        signature = inspect.signature(theirs)
    except ValueError:  # compiled code, whose docstring begins with its signature
        known = known or theirs.__doc__.splitlines()[0]
        assert all(option in known for option in options), name
    else:
        signature.bind(*args, **options)


@pytest.mark.filterwarnings("ignore::ophost.DeviceFallbackWarning")
def test_cupy_takes_every_call_that_an_operator_makes_on_a_device(monkeypatch):
    run, seen = sealed._run, set()

    def checked(function, /, *args, **options):
        seen.add(function.__name__)
        check_call(function, args, options)
        return run(function, *args, **options)

    monkeypatch.setattr(sealed, "_run", checked)
    monkeypatch.setattr("ophost_cuda.launching.start", lambda *launch: None)
    for op, sample in all_samples(gpu_operators()):
        if not sample.raises:
            train_once(op, sample)
    assert {"argsort", "at", "copyto", "moveaxis"} <= seen
