"""A plugin-based host for custom array operators, with MXNet's `CustomOp` contract."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ophost import autograd, base, nd, operator, random
from ophost import compat as _compat
from ophost import namespace as _namespace
from ophost.array.indexing import reshaped
from ophost.array.ndarray import NDArray
from ophost.array.sparse_data import Csr, RowSparse
from ophost.base import MXNetError
from ophost.compat import alias_mxnet
from ophost.contract.array_op import ArrayOp
from ophost.contract.call import Call
from ophost.contract.custom_op import CustomOp
from ophost.contract.params import Param
from ophost.contract.prop import CustomOpProp
from ophost.contract.quantized_form import FoldedForm, QuantizedForm
from ophost.contract.sample import Sample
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
from ophost.runtime.context import Context, cpu, cpu_pinned, current_context, gpu, num_gpus
from ophost.runtime.dtypes import FLOATS, Array, DType, Shape
from ophost.runtime.memory import MemoryUse
from ophost.version import PLUGIN_API, VERSION

__version__ = VERSION

ndarray = nd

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
    "Manifest",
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

# What an eager call does not need is imported on first use: each name's "module" or
# "module:member". The type checker reads the same names from the imports below.
_ON_DEMAND = {
    "AttrScope": "graph.naming:AttrScope",
    "CFunction": "runtime.cfunction:CFunction",
    "CLibrary": "runtime.clibrary:CLibrary",
    "DeviceBackend": "runtime.backend:DeviceBackend",
    "Elementwise": "elementwise_op:Elementwise",
    "Executor": "graph.executor:Executor",
    "Manifest": "registry.manifest:Manifest",
    "NodeView": "graph.node_view:NodeView",
    "Symbol": "sym:Symbol",
    "collective": "collective",
    "composite": "composition:composite",
    "contrib": "contrib",
    "current_instruction_set": "runtime.clibrary:current_instruction_set",
    "elementwise": "elementwise_op:elementwise",
    "engine": "engine",
    "get_num_threads": "runtime.threads:get_num_threads",
    "hookimpl": "registry.hooks:hookimpl",
    "instruction_set": "runtime.clibrary:instruction_set",
    "instruction_sets": "runtime.threads:instruction_sets",
    "kernel": "runtime.kernel:kernel",
    "model": "model",
    "parallel_for": "runtime.kernel:parallel_for",
    "profiler": "profiler",
    "set_num_threads": "runtime.threads:set_num_threads",
    "subgraph": "subgraph_op:subgraph",
    "sym": "sym",
    "symbol": "sym",
    "testing": "testing",
    "viz": "viz",
    "vmath": "runtime.vmath",
}

_compat.answer_to_old_names()
_namespace.offer_on_hosts("nd")
_namespace.offer_on_hosts("sym")

if _TYPE_CHECKING:
    from ophost import collective as collective
    from ophost import contrib, model, sym
    from ophost import engine as engine
    from ophost import profiler as profiler
    from ophost import testing as testing
    from ophost import viz as viz
    from ophost.composition import composite
    from ophost.elementwise_op import Elementwise, elementwise
    from ophost.graph.executor import Executor
    from ophost.graph.naming import AttrScope
    from ophost.graph.node_view import NodeView
    from ophost.graph.symbol import Symbol
    from ophost.registry.hooks import hookimpl as hookimpl
    from ophost.registry.manifest import Manifest
    from ophost.runtime import vmath
    from ophost.runtime.backend import DeviceBackend
    from ophost.runtime.cfunction import CFunction
    from ophost.runtime.clibrary import CLibrary, current_instruction_set, instruction_set
    from ophost.runtime.kernel import kernel, parallel_for
    from ophost.runtime.threads import get_num_threads, instruction_sets, set_num_threads
    from ophost.subgraph_op import subgraph as subgraph
    from ophost.training import kvstore as _kvstore

    kv, symbol = _kvstore, sym
else:

    def __getattr__(name: str) -> _Any:
        if name not in _ON_DEMAND:
            return _compat.attribute(name)
        module, _, member = _ON_DEMAND[name].partition(":")
        found = _importlib.import_module(f"ophost.{module}")
        return globals().setdefault(name, getattr(found, member) if member else found)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
