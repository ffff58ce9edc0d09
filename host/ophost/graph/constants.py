"""The nodes that a pass has marked as functions of the weights, run only when those change."""

import weakref
from collections.abc import Callable, Mapping, Sequence

from ophost.array.derived import derived
from ophost.array.ndarray import NDArray
from ophost.array.storage import Storage
from ophost.graph import rewriting
from ophost.graph.indexed import IndexedGraph
from ophost.graph.inference import open_shape
from ophost.graph.node import Edge, Operation, Variable

MARK = "__constant__"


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
        self._kept: weakref.WeakKeyDictionary[object, tuple[list[object], dict[str, NDArray]]]
        self._kept = weakref.WeakKeyDictionary()

    def values(
        self, arrays: Mapping[str, NDArray], compute: Callable[[], list[NDArray]]
    ) -> dict[str, NDArray]:
        weights = [arrays[name] for name in self.graph.variables]
        stamps = [derived(weight, MARK, object) for weight in weights]  # new after any write
        owner = weights[0]._storage if weights else Storage
        kept = self._kept.get(owner)
        if kept is None or kept[0] != stamps:
            values = [value._read_only() for value in compute()]
            kept = self._kept[owner] = stamps, dict(zip(self.names, values, strict=True))
        return kept[1]
