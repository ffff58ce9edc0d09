"""A pass that joins fused layers into groups, each of which is one node and one native call.

Between two layers the interpreter finds its code and data gone from the cache, and takes as long as
a small layer while the other threads wait.
"""

import json
from collections import Counter

from ophost import NodeView, Symbol
from ophost_ops.nn.inference.group import KINDS
from ophost_ops.nn.inference.layout import call

_IMAGES = ("data", "residual")
_MOST_LAYERS = 64  # Ctrl-C waits for a group


def group_layers(symbol: Symbol, is_train: bool) -> Symbol:
    if is_train or not symbol.has_operator(*KINDS.values()):
        return symbol
    uses: dict[NodeView, int] = {}

    def note(node: NodeView) -> None:
        if _is_layer(node):
            uses[node] = node.uses[0]

    symbol.rewrite(note)
    inner = _inner_layers(uses)
    if not inner:
        return symbol
    # The second walk meets the same layers in the same order, but with their inputs rewritten.
    flags, members = (layer in inner for layer in uses), set()

    def replace(node: NodeView) -> Symbol | None:
        if not _is_layer(node):
            return None
        if next(flags):
            members.add(node)
            return None
        return _Group(members).ending_in(node)

    return symbol.rewrite(replace)


def _is_layer(node: NodeView) -> bool:
    return node.op in KINDS and node.runs(KINDS[node.op])


def _images_of(node: NodeView) -> list[NodeView | None]:
    pairs = zip(node.prop.list_arguments(), node.inputs, strict=True)
    return [value.node for name, value in pairs if name in _IMAGES]


def _inner_layers(uses: dict[NodeView, int]) -> set[NodeView]:
    """Those whose output is read only within one group. A group grows back from its last layer."""
    inner: set[NodeView] = set()
    for last in reversed(uses):
        group: list[NodeView] = [] if last in inner else [last]
        reads: Counter[NodeView] = Counter()
        for layer in group:
            for source in _images_of(layer):
                if source in uses:
                    reads[source] += 1
                    if reads[source] == uses[source] and len(group) < _MOST_LAYERS:
                        group.append(source)
        inner.update(group[1:])
    return inner


class _Group:
    def __init__(self, members: set[NodeView]) -> None:
        self._members = members
        self._inputs: list[Symbol] = []
        self._layers: list[dict[str, object]] = []
        self._numbers: dict[NodeView, int] = {}

    def ending_in(self, last: NodeView) -> Symbol | None:
        if self._add(last) == 0:
            return None
        return call("_fused_layers", *self._inputs, layers=json.dumps(self._layers), name=last.name)

    def _add(self, layer: NodeView) -> int:
        if layer not in self._numbers:
            sources = [self._source(value) for value in layer.inputs]
            self._numbers[layer] = len(self._layers)
            self._layers.append({"op": layer.op, "params": layer.prop.kwargs, "inputs": sources})
        return self._numbers[layer]

    def _source(self, value: Symbol) -> int:
        if value.node in self._members:
            return ~self._add(value.node)
        self._inputs.append(value)
        return len(self._inputs) - 1
