"""What a pass may know of a node."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ophost.contract.inference import PartialShape
from ophost.errors import ContractError
from ophost.graph import inference, rewriting
from ophost.graph.indexed import IndexedGraph
from ophost.graph.node import Edge, Operation
from ophost.runtime.context import current_context
from ophost.runtime.dtypes import DType, Shape

if TYPE_CHECKING:
    from ophost.graph.symbol import Symbol

#: While passes run, the dtypes of the graph's variables and the shapes of its weights.
known_variables: ContextVar[tuple[Mapping[str, DType | None], Mapping[str, PartialShape]]]
known_variables = ContextVar("known_variables", default=({}, {}))
_rewrite: ContextVar["_Rewrite | None"] = ContextVar("rewrite", default=None)


class NodeView:
    """One operator node. Views of the same node are equal, so they serve as keys.

    `uses`, `dtypes`, `weight_shapes` and `is_constant` are known only during `Symbol.rewrite`.
    """

    def __init__(self, node: Operation, symbol_class: type["Symbol"]) -> None:
        self._node, self._symbol = node, symbol_class
        self.op, self.name = node.operator.name, node.name
        self.prop: Any = node.prop

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._node.params)

    @property
    def inputs(self) -> list["Symbol"]:
        """The arguments and then the auxiliary states, rewritten already."""
        return [self._symbol([edge]) for edge in self._node.inputs]

    @property
    def uses(self) -> list[int]:
        """For each output, how many inputs of other nodes and outputs of the graph it is."""
        return [_running().uses(edge) for edge in rewriting.outputs_of(self._node)]

    @property
    def dtypes(self) -> list[DType | None]:
        """The dtype of each input, if the graph is being bound or its variables declare them."""
        return [_running().fact(edge, "dtypes") for edge in self._node.inputs]

    @property
    def weight_shapes(self) -> list[Shape | None]:
        """The shape of each input that depends only on weights. Others may change between calls."""
        return [_running().fact(edge, "weight_shapes") for edge in self._node.inputs]

    @property
    def is_constant(self) -> bool:
        """Whether all its inputs depend only on weights."""
        return all(_running().fact(edge, "constants") for edge in self._node.inputs)

    def runs(self, *classes: type) -> bool:
        """Whether it is exactly one of these operators, with no other package's kernel for it."""
        operator, device = self._node.operator, current_context().device_type
        owner = str(operator.provider)
        return type(self.prop) in classes and not any(
            kernel.device == device and not kernel.stypes and str(provider) != owner
            for kernel, provider in operator.kernels
        )

    def changed(
        self,
        inputs: Sequence["Symbol"] | None = None,
        attr: Mapping[str, str] | None = None,
        **params: Any,
    ) -> "Symbol":
        """A copy of the node with other inputs, or further attributes or parameters."""
        old = self._node
        edges = old.inputs if inputs is None else [each._only_head() for each in inputs]
        rest = old.params | params, old.attributes | dict(attr or {}), old.origin, old.absent
        return self._symbol(rewriting.outputs_of(Operation(old.operator, old.name, edges, *rest)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeView) and other._node is self._node

    def __hash__(self) -> int:
        return hash(self._node)


class _Rewrite:
    """Carries what is known of the old graph's values over to those that stand for them."""

    def __init__(self, graph: IndexedGraph) -> None:
        self._graph, (self._dtypes, self._shapes) = graph, known_variables.get()
        # Only values that stand for others are noted, so a node that stays as it is costs nothing.
        self._old_slots: dict[Edge, int] = {}
        self._taken_uses: dict[Edge, int] = {}

    def note(self, old: Operation, new: Sequence[Edge]) -> None:
        for slot, edge in zip(self._graph.outputs(old), new, strict=False):
            self._old_slots[edge] = slot
            self._taken_uses[edge] = self._taken_uses.get(edge, 0) + self._old_uses[slot]

    def uses(self, edge: Edge) -> int:
        slot = self._graph.slot(edge)
        return self._taken_uses.get(edge, 0) + (0 if slot is None else self._old_uses[slot])

    def fact(self, edge: Edge, kind: str) -> Any:
        slot = self._old_slots[edge] if edge in self._old_slots else self._graph.slot(edge)
        return None if slot is None else getattr(self, kind)[slot]

    @functools.cached_property
    def _old_uses(self) -> Counter[int]:
        return Counter(itertools.chain(self._graph.head_slots, *self._graph.inputs.values()))

    @functools.cached_property
    def dtypes(self) -> list[DType | None]:
        key = ("dtypes", *self._dtypes.items())  # passes that change nothing share one graph
        return self._graph.cached(key, inference.infer_dtypes, self._graph, self._dtypes)  # type: ignore[no-any-return]

    @functools.cached_property
    def constants(self) -> list[bool]:
        graph = self._graph
        flags = [False] * graph.size
        for name, slot in graph.variable_slots.items():
            flags[slot] = graph.is_weight(name)
        for node in graph.operations:
            if all(flags[slot] for slot in graph.inputs[node]):
                for slot in graph.outputs(node):
                    flags[slot] = True
        return flags

    @functools.cached_property
    def weight_shapes(self) -> list[Any]:
        graph, shapes = self._graph, [None] * self._graph.size
        edges = [edge for node in graph.nodes for edge in rewriting.outputs_of(node)]
        edges = [
            e for e, slot in zip(edges, graph.slots(edges), strict=True) if self.constants[slot]
        ]
        part = IndexedGraph(edges)
        found: list[Any] = inference.infer_shapes(part, self._shapes, partial=True)
        for slot, own in zip(graph.slots(edges), part.head_slots, strict=True):
            shapes[slot] = found[own] if inference.is_complete(found[own]) else None
        return shapes


def _running() -> _Rewrite:
    if (rewrite := _rewrite.get()) is None:
        raise ContractError("this is known of a node only during Symbol.rewrite")
    return rewrite


def rewritten(symbol: "Symbol", replace: Callable[[NodeView], "Symbol | None"]) -> "Symbol":
    rewrite = _Rewrite(symbol._graph)
    changed: dict[object, Sequence[Edge]] = {}

    def current(edges: Sequence[Edge]) -> tuple[Edge, ...]:
        return tuple([changed[node][i] if node in changed else (node, i) for node, i in edges])

    token = _rewrite.set(rewrite)
    try:
        for old in symbol._graph.operations:
            node = old
            if changed and (inputs := current(old.inputs)) != old.inputs:
                node = old.rewired(inputs)
                changed[old] = rewriting.outputs_of(node)
                rewrite.note(old, changed[old])
            new = replace(NodeView(node, type(symbol)))
            if new is None:
                continue
            if len(new) != old.visible:
                raise ContractError(
                    f"{old.name} has {old.visible} outputs, but {new} has {len(new)}"
                )
            if new._heads != tuple(rewriting.outputs_of(node)):
                changed[old] = new._heads
                rewrite.note(old, new._heads)
    finally:
        _rewrite.reset(token)
    heads = current(symbol._heads)
    return symbol if heads == symbol._heads else type(symbol)(heads)
