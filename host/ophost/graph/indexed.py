"""A graph with every value numbered, which inference and planning work on."""

import functools
from collections.abc import Sequence
from typing import Any

from ophost.contract.tables import Allowance
from ophost.graph.node import Edge, Operation, Variable, in_order

_MOST_CACHED = 256
# The endings by which MXNet's initializers know a parameter, and that of Gluon's PReLU.
_PARAMETER_ENDINGS = (
    *("weight", "bias", "gamma", "beta", "_alpha", "parameters", "_mean", "_var"),
    *("_quantize", "_quantize_min", "_quantize_max"),
)


class IndexedGraph:
    """Each variable and each output, hidden ones too, has a slot. A node's slots are adjacent."""

    #: Replaced when an attribute is set on any node, of which the graphs that share it are unaware.
    attribute_epoch = object()

    def __init__(self, heads: Sequence[Edge]) -> None:
        self.heads = heads
        self.nodes = in_order(heads)
        self.operations = [node for node in self.nodes if isinstance(node, Operation)]
        self.variables: dict[str, Variable] = {}
        self.variable_slots: dict[str, int] = {}
        self._first: dict[Variable | Operation, int] = {}
        self.size = 0
        for node in self.nodes:
            if isinstance(node, Operation):
                self._first[node] = self.size
                self.size += len(node.names.outputs)
                continue
            if node.name not in self.variables:
                self.variables[node.name], self.variable_slots[node.name] = node, self.size
                self.size += 1
            self._first[node] = self.variable_slots[node.name]

        self.inputs = {node: self.slots(node.inputs) for node in self.operations}
        self.head_slots = self.slots(heads)
        states = {source.name for node in self.operations for source, _ in node.states}
        self.state_names = states
        self.arguments = [name for name in self.variables if name not in states]
        self.states = [name for name in self.variables if name in states]
        self._cache: dict[Any, Any] = {}
        self._allowance = Allowance()

    def slots(self, edges: Sequence[Edge]) -> list[int]:
        return [self._first[node] + index for node, index in edges]

    def slot(self, edge: Edge) -> int | None:
        """None for an edge of another graph."""
        first = self._first.get(edge[0])
        return None if first is None else first + edge[1]

    def outputs(self, node: Operation) -> range:
        return range(self._first[node], self._first[node] + len(node.names.outputs))

    def cached(self, key: Any, compute: Any, *arguments: Any) -> Any:
        """What is derived from the graph and some shapes serves every executor of it."""
        found = self._cache.get(key)
        if found is None:
            found = compute(*arguments)
            if len(self._cache) >= _MOST_CACHED:
                self._cache = dict(list(self._cache.copy().items())[_MOST_CACHED // 2 :])
            self._cache[key] = found
        return found

    def make_room(self, table_bytes: int) -> None:
        """Before a program is cached."""
        if self._allowance.is_exceeded_by(table_bytes):
            self._cache = {}

    @functools.cached_property
    def neighbourhood(self) -> tuple[dict[Operation, list[int]], list[list[Operation]]]:
        """The slots that each node reads or writes, and the nodes that touch each slot."""
        slots = {node: [*inputs, *self.outputs(node)] for node, inputs in self.inputs.items()}
        nodes: list[list[Operation]] = [[] for _ in range(self.size)]
        for node, touched in slots.items():
            for slot in touched:
                nodes[slot].append(node)
        return slots, nodes

    @functools.cached_property
    def operator_classes(self) -> set[type]:
        return {type(node.prop) for node in self.operations}

    def labels(self) -> set[str]:
        """The arguments that reach nothing but losses' labels, which only backward reads."""
        return self._labels

    @functools.cached_property
    def _labels(self) -> set[str]:
        read = set(self.head_slots)
        for node in reversed(self.operations):
            if not read.isdisjoint(self.outputs(node)):
                is_loss = not node.prop._needs_top_grad()
                pairs = zip(node.names.inputs, self.inputs[node], strict=True)
                read.update(slot for name, slot in pairs if not (is_loss and "label" in name))
        unread = (name for name in self.arguments if self.variable_slots[name] not in read)
        return {name for name in unread if not self.is_weight(name)}

    def follows_batch(self, name: str) -> bool:
        """Whether an argument is a label or an initial state, and so no part of a checkpoint."""
        if self.is_weight(name):
            return False
        is_open = None in (self.variables[name].stored_shape() or ())
        is_label = name in self._labels or name.endswith("label")
        return is_label or is_open or "state" in name or "init_" in name

    def is_weight(self, name: str) -> bool:
        """Whether a variable is, by MXNet's conventions, a learnt parameter."""
        return name.endswith(_PARAMETER_ENDINGS) or name in self.state_names
