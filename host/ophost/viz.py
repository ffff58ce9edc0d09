"""A graph as a table of layers, or as a diagram."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from ophost.contract.array_op import ArrayOp
from ophost.contract.params import REQUIRED
from ophost.graph import inference
from ophost.graph.indexed import IndexedGraph
from ophost.graph.node import Operation, Variable
from ophost.graph.symbol import Symbol
from ophost.graph.symbol_json import HINTS, parameters_of

__all__ = ["Layer", "layers", "plot_network", "print_summary"]

Shapes = Mapping[str, Any] | None
_HEADINGS = ["Layer", "Operator", "Output shape", "Parameters", "Inputs"]
_LONGEST_LABEL = 80
_MOST_SETTINGS = 4  # parameters in one box of a diagram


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
        return [self.name, self.op, shapes, count, ", ".join(self.sources)]


def _shape_text(shape: Any) -> str:
    return "x".join("?" if extent is None else str(extent) for extent in shape or (None,))


def printable(text: str, encoding: str = "utf-8") -> str:
    """Names come from files, and must not steer the terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _shortened(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room - 3]}..."


def _weights(graph: IndexedGraph) -> set[str]:
    """The variables that are named as weights are, or that feed an input which is."""
    return set(filter(graph.is_weight, graph.variables)) | {
        source.name
        for node in graph.operations
        for role, (source, _) in zip(node.names.inputs, node.inputs, strict=True)
        if isinstance(source, Variable) and graph.is_weight(role)
    }


def layers(symbol: Symbol, shape: Shapes = None, hide_weights: bool = True) -> Iterator[Layer]:
    """The graph in order, with the shapes that follow from those of some inputs."""
    graph, given = symbol._graph, symbol._given_shapes((), shape or {})
    shapes = inference.infer_shapes(graph, given, partial=True)
    weights = _weights(graph) if hide_weights else set()
    counted: set[str] = set()
    for node in graph.nodes:
        if isinstance(node, Variable):
            if node.name not in weights and node is graph.variables[node.name]:
                slot = graph.variable_slots[node.name]
                yield Layer(node.name, "input", [shapes[slot]], 0, [], node)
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


def print_table(rows: Sequence[Sequence[str]], line_length: int | None = None) -> None:
    """Print text in columns. Only the last is shortened to fit, and not below its heading."""
    cells = [[printable(cell, sys.stdout.encoding or "utf-8") for cell in row] for row in rows]
    *widths, room = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if line_length is not None:
        room = max(line_length - sum(widths) - 2 * len(widths), len(cells[0][-1]))
    for *leading, last in cells:
        print("  ".join([*map(set_cell_size, leading, widths), _shortened(last, room)]).rstrip())


def print_summary(
    symbol: Symbol, shape: Shapes = None, line_length: int | None = 120, positions: Any = None
) -> None:
    """Print each layer with its output's shape and its number of parameters, states included.

    Columns are as wide as their contents, so `positions` has no effect.
    """
    found = list(layers(symbol, shape))
    print_table([_HEADINGS, *(layer.cells() for layer in found)], line_length)
    total = sum(layer.parameters or 0 for layer in found)
    is_partial = any(layer.parameters is None for layer in found)
    print(f"Total params: {total:,}" + (", and more of unknown shape" if is_partial else ""))


def _settings(node: Operation) -> list[str]:
    """The parameters that tell most: old files spell out every default."""
    texts = parameters_of(node)
    names = list(texts)
    if isinstance(node.prop, ArrayOp):
        fields = node.prop.fields()
        names = [n for n in fields if n in texts and getattr(node.prop, n) != fields[n].default]
        names.sort(key=lambda name: fields[name].default is not REQUIRED)
    return [f"{n}={_shortened(texts[n], 24)}" for n in names if n not in HINTS][:_MOST_SETTINGS]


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
        texts = (graphviz.escape(_shortened(printable(line), _LONGEST_LABEL)) for line in lines)
        return graphviz.nohtml(r"\n".join(texts).replace("&", "&amp;"))

    style = {"shape": "box", "style": "filled,rounded", "fontname": "sans-serif"}
    diagram = graphviz.Digraph(
        label(title),
        filename=f"{title}.gv",
        format=save_format,
        node_attr=style | dict(node_attrs or {}),
        edge_attr={"fontname": "sans-serif", "fontsize": "11"},
    )
    drawn: dict[Any, tuple[str, Layer]] = {}
    colours: dict[str, str] = {}
    for number, layer in enumerate(layers(symbol, shape, hide_weights)):
        node = layer.node
        settings = _settings(node) if isinstance(node, Operation) else []
        colour = colours.setdefault(layer.op, f"/set312/{len(colours) % 12 + 1}")
        # Numbered, since names may repeat.
        drawn[node.name if isinstance(node, Variable) else node] = (str(number), layer)
        diagram.node(str(number), label(layer.name, layer.op, *settings), fillcolor=colour)
        for source, index in node.inputs:
            if found := drawn.get(source.name if isinstance(source, Variable) else source):
                carried = found[1].shapes[index]
                diagram.edge(found[0], str(number), carried and f" {_shape_text(carried)}")
    return diagram
