"""A graph as a table of layers, or as a diagram."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ophost.graph import inference
from ophost.graph.node import Operation, Variable
from ophost.graph.symbol import Symbol
from ophost.graph.symbol_json import attributes_of, is_attribute

__all__ = ["Layer", "layers", "plot_network", "print_summary"]

Shapes = Mapping[str, Any] | None


class Layer(NamedTuple):
    """An operator node, or an input that is no weight. Unknown extents and counts are None."""

    name: str
    op: str
    shapes: list[Any]  # of its outputs
    parameters: int | None  # elements in the weights that it is the first to use
    sources: list[str]
    node: Variable | Operation

    def cells(self) -> list[str]:
        count = "?" if self.parameters is None else f"{self.parameters:,}"
        shapes = ", ".join(map(_shape_text, self.shapes))
        return [_printable(t) for t in (self.name, self.op, shapes, count, ", ".join(self.sources))]


HEADINGS = ["Layer", "Operator", "Output shape", "Parameters", "Inputs"]


def _shape_text(shape: Any) -> str:
    return "x".join("?" if extent is None else str(extent) for extent in shape or (None,))


def _printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def layers(symbol: Symbol, shape: Shapes = None, hide_weights: bool = True) -> Iterator[Layer]:
    """The graph in order, with the shapes that follow from those of some inputs."""
    graph, given = symbol._graph, symbol._given_shapes((), shape or {})
    shapes = inference.infer_shapes(graph, given, partial=True)
    weights = {n for n in graph.variables if hide_weights and n not in given and graph.is_weight(n)}
    counted: set[str] = set()
    for node in graph.nodes:
        if isinstance(node, Variable):
            if node.name not in weights and node is graph.variables[node.name]:
                yield Layer(
                    node.name, "input", [shapes[graph.variable_slots[node.name]]], 0, [], node
                )
            continue
        own = {s.name for s, _ in node.inputs if isinstance(s, Variable) and s.name in weights}
        sizes: list[Any] = [shapes[graph.variable_slots[name]] for name in own - counted]
        counted |= own
        count = sum(map(math.prod, sizes)) if all(map(inference.is_complete, sizes)) else None
        outputs = [shapes[slot] for slot in graph.outputs(node)[: node.visible]]
        sources = [
            s.name for s, _ in node.inputs if not (isinstance(s, Variable) and s.name in own)
        ]
        yield Layer(node.name, node.operator.name, outputs, count, sources, node)


def total_text(found: list[Layer]) -> str:
    total = sum(layer.parameters or 0 for layer in found)
    is_partial = any(layer.parameters is None for layer in found)
    return f"Total params: {total:,}" + (", and more of unknown shape" if is_partial else "")


def print_summary(
    symbol: Symbol, shape: Shapes = None, line_length: int = 120, positions: Any = None
) -> None:
    """Print each layer with its output's shape and its number of parameters, states included."""
    found = list(layers(symbol, shape))
    rows = [HEADINGS, *(layer.cells() for layer in found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip()[:line_length])
    print(total_text(found))


def plot_network(
    symbol: Symbol,
    title: str = "plot",
    save_format: str = "pdf",
    shape: Shapes = None,
    dtype: Any = None,
    node_attrs: Mapping[str, str] | None = None,
    hide_weights: bool = True,
) -> Any:
    """The graph as a `graphviz.Digraph`. Needs the `plot` extra."""
    import graphviz

    def label(*lines: str) -> Any:
        return graphviz.nohtml(
            r"\n".join(graphviz.escape(_printable(line)).replace("&", "&amp;") for line in lines)
        )

    style = {
        "shape": "box",
        "style": "filled,rounded",
        "fontname": "sans-serif",
        **(node_attrs or {}),
    }
    diagram = graphviz.Digraph(graphviz.escape(title), format=save_format, node_attr=style)
    drawn: dict[Any, tuple[str, Layer]] = {}
    colours: dict[str, str] = {}
    for number, layer in enumerate(layers(symbol, shape, hide_weights)):
        node = layer.node
        settings = [f"{k}={v:.24}" for k, v in attributes_of(node).items() if not is_attribute(k)]
        colour = colours.setdefault(layer.op, f"/set312/{len(colours) % 12 + 1}")
        # Numbered, since names may repeat.
        drawn[node.name if isinstance(node, Variable) else node] = (str(number), layer)
        diagram.node(str(number), label(layer.name, layer.op, *settings[:4]), fillcolor=colour)
        for source, index in node.inputs:
            if found := drawn.get(source.name if isinstance(source, Variable) else source):
                text = label(_shape_text(found[1].shapes[index])) if shape else None
                diagram.edge(found[0], str(number), text)
    return diagram
