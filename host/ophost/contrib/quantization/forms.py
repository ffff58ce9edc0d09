"""Ask operators for their quantized forms, and fold away those that can be."""

from collections import Counter

from ophost.array.creation import array
from ophost.array.ndarray import NDArray
from ophost.contract.quantized_form import FoldedForm, QuantizedForm
from ophost.errors import ContractError
from ophost.graph.node import Operation
from ophost.graph.node_view import NodeView
from ophost.graph.symbol import Symbol
from ophost.registry.declarations import SCRIPT, Quantizer
from ophost.registry.host import Host


class Chooser:
    def __init__(self, host: Host, excluded_nodes: set[str], excluded_operators: set[str]) -> None:
        self._host, self._nodes, self._operators = host, excluded_nodes, excluded_operators
        self._declared = set(host.provided(Quantizer))

    def form_of(self, node: Operation) -> QuantizedForm | FoldedForm | None:
        """What the operator itself declares, or else what a `Quantizer` declares for it."""
        names = [node.operator.name, *node.operator.declaration.aliases]
        if node.name in self._nodes or self._operators.intersection(names):
            return None
        try:
            form = node.prop.quantized_form() or self._declared_form(node, names)
            if not isinstance(form, QuantizedForm | FoldedForm | None):
                raise ContractError(f"expected a QuantizedForm or None, but got {form!r}")
        except Exception as error:
            node.explain(error, "quantized_form")
            raise
        return form

    def _declared_form(self, node: Operation, names: list[str]) -> object:
        host = self._host
        for name in filter(self._declared.__contains__, names):
            provider = host._extensions.choose(Quantizer, name, (), "")[1]
            # The program's namesake of a plugin's operator is another operator.
            if provider is SCRIPT or node.operator.provider is not SCRIPT:
                return host.find(Quantizer, name)(node.prop)
        return None


def folded(
    symbol: Symbol, weights: dict[str, NDArray], chooser: Chooser
) -> tuple[Symbol, dict[str, NDArray]]:
    """The model without the nodes that fold. Only a weight with one reader may be changed."""
    graph = symbol._graph
    readers = Counter(graph.head_slots)
    for slots in graph.inputs.values():
        readers.update(slots)
    forms = {node.identity: chooser.form_of(node) for node in graph.operations}
    offered = {
        source.name: weights[source.name].asnumpy()
        for node in graph.operations
        if forms[node.identity]
        for (source, _), slot in zip(node.inputs, graph.inputs[node], strict=True)
        if not isinstance(source, Operation) and source.name in weights and readers[slot] == 1
    }
    changed = dict(offered)

    def replace(node: NodeView) -> Symbol | None:
        form = forms[node._node.identity]
        return form.fold(node, changed) if isinstance(form, FoldedForm) else None

    symbol = symbol.rewrite(replace)
    new = {n: array(x, dtype=x.dtype) for n, x in changed.items() if x is not offered.get(n)}
    return symbol, weights | new
