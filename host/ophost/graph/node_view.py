"""What a pass may know of a node."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ophost.contract.inference import PartialShape
from ophost.errors import ContractError
from ophost.graph import inference, rewriting
from ophost.graph.indexed import IndexedGraph
from ophost.graph.node import Edge, Operation, Variable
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
        return [_running().uses[edge] for edge in rewriting.outputs_of(self._node)]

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
        self._old_uses = Counter(graph.head_slots)
        for slots in graph.inputs.values():
            self._old_uses.update(slots)
        self._old_slots: dict[Edge, int] = {}
        self.uses: Counter[Edge] = Counter()

    def note(self, old: Variable | Operation, new: Sequence[Edge]) -> None:
        for slot, edge in zip(self._graph.slots(rewriting.outputs_of(old)), new, strict=True):
            self._old_slots[edge] = slot
            self.uses[edge] += self._old_uses[slot]

    def fact(self, edge: Edge, kind: str) -> Any:
        return getattr(self, kind)[self._old_slots[edge]] if edge in self._old_slots else None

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

    def rebuild(old: Variable | Operation, inputs: list[Edge]) -> Sequence[Edge]:
        node = old
        if isinstance(old, Operation) and tuple(inputs) != old.inputs:
            node = old.rewired(inputs)
        outputs: Sequence[Edge] = rewriting.outputs_of(node)
        rewrite.note(old, outputs)
        new = replace(NodeView(node, type(symbol))) if isinstance(node, Operation) else None
        if new is None:
            return outputs
        if len(new) != old.visible:
            raise ContractError(f"{old.name} has {old.visible} outputs, but {new} has {len(new)}")
        if new._heads != tuple(outputs):
            rewrite.note(old, new._heads)
        return new._heads

    token = _rewrite.set(rewrite)
    try:
        heads = rewriting.rebuilt(symbol._heads, rebuild)
    finally:
        _rewrite.reset(token)
    return symbol if tuple(heads) == symbol._heads else type(symbol)(heads)
