"""Compile every kernel for sm_90, with the very types that the operators start it with.

Takes the name of a dtype, and prints the number of kernels. It needs no GPU.
"""

import importlib
import pkgutil
import re
import sys
import warnings
from types import SimpleNamespace

import formulas
import numpy as np
import ophost_cuda
import stand_in
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.typing.typeof import typeof
from ophost_cuda import launching

from ophost.testing import all_samples

ptx_of = {}


def compile_instead(kernel, blocks, arguments):
    types = tuple(map(typeof, stand_in.opened(arguments)))
    if (kernel, types) not in ptx_of:
        ptx_of[kernel, types] = cuda.compile_ptx(kernel.py_func, types, cc=(9, 0))[0]


def defined_kernels():
    for info in pkgutil.iter_modules(ophost_cuda.__path__):
        for value in vars(importlib.import_module(f"ophost_cuda.{info.name}")).values():
            if hasattr(value, "forall") and not value.targetoptions["device"]:
                yield value


def main(dtype):
    launching.start = compile_instead
    # numba asks the GPU for this when it meets a device function.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    warnings.simplefilter("ignore", RuntimeWarning)  # no kernel runs, so the values are rubbish
    with stand_in.new_host():
        for op, sample in [*stand_in.samples(), *all_samples(formulas.register())]:
            if not sample.raises:
                stand_in.train_once(op, sample, np.dtype(dtype))
    assert not set(defined_kernels()) - {kernel for kernel, _ in ptx_of}, (
        "a kernel was never started"
    )
    for (kernel, _), ptx in ptx_of.items():
        name = f"{kernel.py_func.__module__}.{kernel.__name__}"
        assert ".target sm_90" in ptx, name
        if kernel.__name__ in ("_all_pairs", "_mark_overlaps"):
            assert "fma." not in ptx, f"{name} would round an overlap otherwise than the CPU"
        if dtype == "float32" and re.search("columns|pooling|deformable|elementwise", name):
            assert ".f64" not in ptx, f"{name} computes in float64, which most GPUs do slowly"
    print(len(ptx_of))


if __name__ == "__main__":
    main(sys.argv[1])
