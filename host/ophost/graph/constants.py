"""The nodes that a pass has marked as functions of the weights, run only when those change."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ophost.array.derived import derived
from ophost.array.ndarray import NDArray
from ophost.array.storage import Storage
from ophost.graph import rewriting
from ophost.graph.indexed import IndexedGraph
from ophost.graph.inference import open_shape
from ophost.graph.node import Edge, Operation, Variable

MARK = "__constant__"
_STORAGE = operator.attrgetter("_storage")
_WRITES = operator.attrgetter("version", "exposed")


class _Kept(NamedTuple):
    values: dict[str, NDArray]
    stamps: list[object]  # of the weights' contents, through whichever arrays they are seen
    holders: list[Any]  # weak references to the arrays last seen, and to their storages
    writes: list[tuple[int, bool]] | None  # None if a weight can be written unseen


class Constants:
    """Splits a graph in two: `graph` has the constants as heads, and `rest` as variables."""

    def __init__(self, whole: IndexedGraph) -> None:
        def is_fixed(node: Variable | Operation) -> bool:
            return isinstance(node, Variable) and node.name not in whole.state_names

        marked: set[Variable | Operation] = set()
        for node in whole.operations:
            # An open shape is inferred from the rest of the graph, and a state changes as it runs.
            sources = (source in marked or is_fixed(source) for source, _ in node.inputs)
            if MARK in node.attributes and not open_shape(node) and all(sources):
                marked.add(node)
        read = [edge for node in whole.operations if node not in marked for edge in node.inputs]
        edges = list(dict.fromkeys(e for e in (*read, *whole.heads) if e[0] in marked))
        prefix = "constant"
        while any(name.startswith(prefix) for name in whole.variables):
            prefix = f"_{prefix}"
        self.names = [f"{prefix}{number}" for number in range(len(edges))]
        names = dict(zip(edges, self.names, strict=True))

        def rebuild(node: Variable | Operation, inputs: list[Edge]) -> Sequence[Edge] | None:
            if isinstance(node, Variable):
                return None
            if node not in marked:
                return rewriting.outputs_of(node.rewired(inputs))
            outputs = rewriting.outputs_of(node)
            return [(Variable(names[e], {}, node.origin), 0) if e in names else e for e in outputs]

        self.graph = IndexedGraph(edges)
        self.rest = IndexedGraph(rewriting.rebuilt(whole.heads, rebuild)) if edges else whole
        # Under the storage of the first weight, so that executors on the same arrays share them.
        self._kept: weakref.WeakKeyDictionary[object, _Kept] = weakref.WeakKeyDictionary()

    def values(
        self, arrays: Mapping[str, NDArray], compute: Callable[[], list[NDArray]]
    ) -> dict[str, NDArray]:
        # No loop runs in Python while the weights are the same arrays, and have not been written.
        weights = [*map(arrays.__getitem__, self.graph.variables)]
        storages = [*map(_STORAGE, weights)]
        holders, writes = [*map(weakref.ref, weights + storages)], [*map(_WRITES, storages)]
        owner = storages[0] if weights else Storage
        kept = self._kept.get(owner)
        if kept and kept.writes == writes and all(map(operator.is_, kept.holders, holders)):
            return kept.values
        stamps = [derived(weight, MARK, object) for weight in weights]  # new after any write
        if kept and kept.stamps == stamps:
            values = kept.values
        else:
            values = {n: x._read_only() for n, x in zip(self.names, compute(), strict=True)}
        is_exposed = any(exposed for _, exposed in writes)
        self._kept[owner] = _Kept(values, stamps, holders, None if is_exposed else writes)
        return values
