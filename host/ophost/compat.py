"""MXNet's module names: those that are ours under another name, and those that we lack."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal

from ophost.errors import OphostError, ParameterError, UnsupportedError, UnsupportedImportError
from ophost.runtime.context import let_cpu_stand_in

RENAMED = {
    "ndarray": "nd",
    "symbol": "sym",
    "visualization": "viz",
    "rnd": "random",
    "context": "runtime.context",
    "name": "graph.naming",
    "attribute": "graph.naming",
    "executor": "graph.executor",
    "metric": "training.metric",
    "optimizer": "training.optimizer",
    "optimizer.optimizer": "training.optimizer",
    "lr_scheduler": "training.lr_scheduler",
    "init": "training.initializer",
    "initializer": "training.initializer",
    "callback": "training.callback",
    "mon": "training.monitor",
    "monitor": "training.monitor",
    "io": "training.io",
    "io.io": "training.io",
    "kv": "training.kvstore",
    "kvstore": "training.kvstore",
    "kvstore.base": "training.kvstore",
    "kvstore.kvstore": "training.kvstore",
    "mod": "training.module",
    "module": "training.module",
    "module.module": "training.module",
    "module.base_module": "training.base_module",
    "ndarray.ndarray": "nd",
    "symbol.symbol": "sym",
}
_LACKING = {
    "gluon": "Gluon. Load an exported network with sym.load, or write one with nd or sym",
    "np numpy": "mx.np. Use NumPy itself: operators take and return its arrays",
    "npx numpy_extension": "mx.npx. Use nd: its operators take and return NumPy arrays",
    "image img recordio": "the mx.image pipeline. Load images with Pillow or OpenCV",
    "rnn": "mx.rnn's cells. Use sym.RNN, or unroll the cell with sym.FullyConnected",
    "test_utils": "mx.test_utils. Use ophost.testing.check_op and numpy.testing",
    "rtc library": "MXNet's compiled extensions. Write the operator as a plugin",
}


def _lack(path: str) -> str | None:
    first = path.partition(".")[0]
    found = (text for names, text in _LACKING.items() if first in names.split())
    return next((f"ophost does not offer {text}." for text in found), None)


def _our_name(path: str) -> str:
    first, dot, rest = path.partition(".")
    return f"ophost.{RENAMED.get(path) or RENAMED.get(first, first) + dot + rest}"


def attribute(name: str) -> ModuleType:
    """`ophost.<name>`, for a name that the package does not define."""
    if name in RENAMED:
        return importlib.import_module(_our_name(name))
    if lack := _lack(name):
        raise UnsupportedError(lack)
    raise AttributeError(f"module 'ophost' has no attribute {name!r}")


class _Finder:
    """Answers `import <package>.x` with our own module object, never with a second copy of it."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        if package != self.package or not rest:
            return None
        if lack := _lack(rest):
            raise UnsupportedImportError(lack, name=fullname)
        if _our_name(rest) == fullname:
            return None
        try:
            ours = importlib.import_module(_our_name(rest))
        except ModuleNotFoundError:
            raise UnsupportedImportError(
                f"ophost does not offer {fullname}. See docs/mxnet.md for what it has.",
                name=fullname,
            ) from None
        return ModuleSpec(fullname, self, loader_state=ours)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        # Python's import returns whatever is under the name once this has run.
        sys.modules[module.__name__] = module.__spec__.loader_state


def answer_to_old_names() -> None:
    sys.meta_path.append(_OWN_FINDER)


_OWN_FINDER, _MXNET_FINDER = _Finder("ophost"), _Finder("mxnet")


def alias_mxnet(gpu: Literal["cpu"] | None = None) -> None:
    """Make `import mxnet` and `import mxnet.x` give this package, for code that you cannot edit.

    With `gpu="cpu"`, `gpu(i)` is the CPU from now on.
    """
    if gpu not in (None, "cpu"):
        raise ParameterError(f"gpu should be 'cpu' or None, but is {gpu!r}")
    ours = sys.modules["ophost"]
    if sys.modules.setdefault("mxnet", ours) is not ours:
        raise OphostError("the real mxnet is imported already. Call alias_mxnet() before that.")
    if _MXNET_FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _MXNET_FINDER)
    let_cpu_stand_in(for_gpu=gpu == "cpu")
