"""New graphs from old ones. The nodes that a change does not reach are shared."""

from collections.abc import Callable, Mapping, Sequence

from ophost.graph.node import Edge, Operation, Variable, in_order

# From a node and its new inputs to the outputs that stand for its own, or None to keep it.
Rebuild = Callable[[Variable | Operation, list[Edge]], Sequence[Edge] | None]


def rebuilt(heads: Sequence[Edge], rebuild: Rebuild) -> list[Edge]:
    outputs: dict[Variable | Operation, Sequence[Edge]] = {}
    for node in in_order(heads):
        inputs = [outputs[source][index] for source, index in node.inputs]
        replacement = rebuild(node, inputs)
        if replacement is None:
            is_same = tuple(inputs) == node.inputs
            replacement = outputs_of(node if is_same else node.with_inputs(inputs))
        outputs[node] = replacement
    return [outputs[node][index] for node, index in heads]


def outputs_of(node: Variable | Operation) -> list[Edge]:
    return [(node, index) for index in range(node.visible)]


def copied(heads: Sequence[Edge]) -> list[Edge]:
    """The same graph of new nodes, whose attributes can be set apart."""
    return rebuilt(heads, lambda node, inputs: outputs_of(node.with_inputs(inputs)))


def substituted(heads: Sequence[Edge], values: Mapping[str, Edge]) -> list[Edge]:
    """The graph with these values in the place of the variables that they are named after."""

    def rebuild(node: Variable | Operation, inputs: list[Edge]) -> list[Edge] | None:
        return [values[node.name]] if isinstance(node, Variable) and node.name in values else None

    return rebuilt(heads, rebuild)


def renamed(heads: Sequence[Edge], name: str) -> list[Edge]:
    """The outputs of one node, from a copy of it that has another name."""
    node = heads[0][0]
    copy = node.with_inputs(node.inputs)
    copy.name = name
    return [(copy, index) for _, index in heads]
