"""A plugin-based host for custom array operators, with MXNet's `CustomOp` contract."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost import autograd, base, contrib, model, nd, operator, random, sym
from ophost import compat as _compat
from ophost.array.indexing import reshaped
from ophost.array.ndarray import NDArray
from ophost.array.sparse_data import Csr, RowSparse
from ophost.base import MXNetError
from ophost.compat import alias_mxnet
from ophost.composition import composite
from ophost.contract.array_op import ArrayOp
from ophost.contract.call import Call
from ophost.contract.custom_op import CustomOp
from ophost.contract.params import Param
from ophost.contract.prop import CustomOpProp
from ophost.contract.quantized_form import FoldedForm, QuantizedForm
from ophost.contract.sample import Sample
from ophost.elementwise_op import Elementwise, elementwise
from ophost.errors import (
    AllocationError,
    BoundsError,
    ContractError,
    DataError,
    DeviceError,
    DeviceFallbackWarning,
    DTypeError,
    EngineError,
    FileFormatError,
    GradientError,
    InputError,
    OphostError,
    ParameterError,
    PluginError,
    ReadOnlyError,
    ShapeError,
    SparseFormatError,
    StorageFallbackWarning,
    UnknownOperatorError,
    UnsupportedError,
)
from ophost.graph.executor import Executor
from ophost.graph.naming import AttrScope
from ophost.graph.node_view import NodeView
from ophost.graph.symbol import Symbol
from ophost.registry.declarations import (
    Device,
    Iterator,
    Kernel,
    KVStore,
    Operator,
    Pass,
    Quantizer,
)
from ophost.registry.discovery import import_submodules
from ophost.registry.host import Host, current_host, register
from ophost.registry.observers import Observer, OperatorEvent
from ophost.runtime import vmath
from ophost.runtime.cfunction import CFunction
from ophost.runtime.clibrary import CLibrary, current_instruction_set, instruction_set
from ophost.runtime.context import Context, cpu, cpu_pinned, current_context, gpu, num_gpus
from ophost.runtime.dtypes import FLOATS, Array, DType, Shape
from ophost.runtime.kernel import kernel, parallel_for
from ophost.runtime.memory import MemoryUse
from ophost.runtime.threads import get_num_threads, instruction_sets, set_num_threads
from ophost.version import PLUGIN_API, VERSION

__version__ = VERSION

ndarray, symbol = nd, sym
# MXNet's classes are also `mx.ndarray.ndarray.NDArray` and `mx.symbol.symbol.Symbol`.
vars(nd)["ndarray"], vars(sym)["symbol"] = nd, sym

__all__ = [
    "FLOATS",
    "PLUGIN_API",
    "AllocationError",
    "Array",
    "ArrayOp",
    "AttrScope",
    "BoundsError",
    "CFunction",
    "CLibrary",
    "Call",
    "Context",
    "ContractError",
    "Csr",
    "CustomOp",
    "CustomOpProp",
    "DType",
    "DTypeError",
    "DataError",
    "Device",
    "DeviceBackend",
    "DeviceError",
    "DeviceFallbackWarning",
    "Elementwise",
    "EngineError",
    "Executor",
    "FileFormatError",
    "FoldedForm",
    "GradientError",
    "Host",
    "InputError",
    "Iterator",
    "KVStore",
    "Kernel",
    "MXNetError",
    "MemoryUse",
    "NDArray",
    "NodeView",
    "Observer",
    "Operator",
    "OperatorEvent",
    "OphostError",
    "Param",
    "ParameterError",
    "Pass",
    "PluginError",
    "QuantizedForm",
    "Quantizer",
    "ReadOnlyError",
    "RowSparse",
    "Sample",
    "Shape",
    "ShapeError",
    "SparseFormatError",
    "StorageFallbackWarning",
    "Symbol",
    "UnknownOperatorError",
    "UnsupportedError",
    "alias_mxnet",
    "autograd",
    "base",
    "composite",
    "contrib",
    "cpu",
    "cpu_pinned",
    "current_context",
    "current_host",
    "current_instruction_set",
    "elementwise",
    "get_num_threads",
    "gpu",
    "import_submodules",
    "instruction_set",
    "instruction_sets",
    "kernel",
    "model",
    "nd",
    "ndarray",
    "num_gpus",
    "operator",
    "parallel_for",
    "random",
    "register",
    "reshaped",
    "set_num_threads",
    "sym",
    "symbol",
    "vmath",
]

_compat.answer_to_old_names()

if _TYPE_CHECKING:
    from ophost import collective as collective
    from ophost import engine as engine
    from ophost import profiler as profiler
    from ophost import testing as testing
    from ophost import viz as viz
    from ophost.registry.hooks import hookimpl as hookimpl
    from ophost.training import kvstore as _kvstore

    kv = _kvstore
    from ophost.runtime.backend import DeviceBackend
    from ophost.subgraph_op import subgraph as subgraph
else:

    def __getattr__(name: str) -> _Any:
        # Imported on demand, to keep `import ophost` quick.
        if name == "DeviceBackend":
            return _importlib.import_module("ophost.runtime.backend").DeviceBackend
        if name == "subgraph":
            return _importlib.import_module("ophost.subgraph_op").subgraph
        if name == "hookimpl":
            return _importlib.import_module("ophost.registry.hooks").hookimpl
        if name in ("collective", "engine", "profiler", "testing", "viz"):
            return _importlib.import_module(f"ophost.{name}")
        return _compat.attribute(name)
