"""A plugin-based host for custom array operators, with MXNet's `CustomOp` contract."""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost import autograd, contrib, nd, operator, random
from ophost.array.indexing import reshaped
from ophost.array.ndarray import NDArray
from ophost.composition import composite
from ophost.contract.array_op import ArrayOp
from ophost.contract.call import Call
from ophost.contract.custom_op import CustomOp
from ophost.contract.params import Param
from ophost.contract.prop import CustomOpProp
from ophost.contract.sample import Sample
from ophost.errors import (
    AllocationError,
    BoundsError,
    ContractError,
    DataError,
    DeviceError,
    DTypeError,
    GradientError,
    InputError,
    OphostError,
    ParameterError,
    PluginError,
    ReadOnlyError,
    ShapeError,
    UnknownOperatorError,
    UnsupportedError,
)
from ophost.registry.declarations import Kernel, Operator
from ophost.registry.discovery import import_submodules
from ophost.registry.host import Host, current_host, register
from ophost.runtime import vmath
from ophost.runtime.clibrary import CLibrary, current_instruction_set, instruction_set
from ophost.runtime.context import Context, cpu, current_context, gpu
from ophost.runtime.dtypes import FLOATS, Array, DType, Shape
from ophost.runtime.kernel import kernel, parallel_for
from ophost.runtime.threads import get_num_threads, instruction_sets, set_num_threads
from ophost.version import PLUGIN_API, VERSION

__version__ = VERSION

ndarray = _sys.modules["ophost.ndarray"] = nd

__all__ = [
    "FLOATS",
    "PLUGIN_API",
    "AllocationError",
    "Array",
    "ArrayOp",
    "BoundsError",
    "CLibrary",
    "Call",
    "Context",
    "ContractError",
    "CustomOp",
    "CustomOpProp",
    "DType",
    "DTypeError",
    "DataError",
    "DeviceError",
    "GradientError",
    "Host",
    "InputError",
    "Kernel",
    "NDArray",
    "Operator",
    "OphostError",
    "Param",
    "ParameterError",
    "PluginError",
    "ReadOnlyError",
    "Sample",
    "Shape",
    "ShapeError",
    "UnknownOperatorError",
    "UnsupportedError",
    "autograd",
    "composite",
    "contrib",
    "cpu",
    "current_context",
    "current_host",
    "current_instruction_set",
    "get_num_threads",
    "gpu",
    "import_submodules",
    "instruction_set",
    "instruction_sets",
    "kernel",
    "nd",
    "ndarray",
    "operator",
    "parallel_for",
    "random",
    "register",
    "reshaped",
    "set_num_threads",
    "vmath",
]

_OUT_OF_SCOPE = {
    "gluon": "Gluon. Write the network with nd's operators",
    "np": "mx.np. Use NumPy itself: operators take and return its arrays",
    "npx": "mx.npx. Use nd: its operators take and return NumPy arrays",
    "image": "the mx.image pipeline. Load images with Pillow or OpenCV",
}

if _TYPE_CHECKING:
    from ophost import testing as testing
    from ophost.registry.hooks import hookimpl as hookimpl
else:

    def __getattr__(name: str) -> _Any:
        # Imported on demand, to keep `import ophost` quick.
        if name == "hookimpl":
            return _importlib.import_module("ophost.registry.hooks").hookimpl
        if name == "testing":
            return _importlib.import_module("ophost.testing")
        if name in _OUT_OF_SCOPE:
            raise UnsupportedError(f"ophost does not offer {_OUT_OF_SCOPE[name]}.")
        raise AttributeError(f"module 'ophost' has no attribute {name!r}")
