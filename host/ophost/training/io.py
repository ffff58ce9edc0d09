"""Data iterators. Any other name is that of an iterator which a plugin provides."""

from typing import Any

from ophost.errors import UnsupportedError, suggest
from ophost.registry.declarations import Iterator
from ophost.registry.host import current_host
from ophost.training.array_iter import NDArrayIter
from ophost.training.batches import DataBatch, DataDesc, DataInst, DataIter, ResizeIter
from ophost.training.prefetch import PrefetchingIter

__all__ = [
    "DataBatch",
    "DataDesc",
    "DataInst",
    "DataIter",
    "NDArrayIter",
    "PrefetchingIter",
    "ResizeIter",
]
__path__: list[str] = []  # so that `import mxnet.io.io` gets as far as compat.py


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # Python's own probes must not load the plugins
        raise AttributeError(name)
    host = current_host()
    provided = host.provided(Iterator)
    if name.rpartition(":")[2] in provided:
        return host.find(Iterator, name)
    raise UnsupportedError(
        f"ophost does not offer io.{name}, and no plugin provides it."
        + (suggest(name, [*__all__, *provided]) or " Use NDArrayIter, or subclass DataIter.")
        + "".join(f" {failure}" for failure in host.failures)
    )
