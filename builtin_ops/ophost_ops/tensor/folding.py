"""A pass that marks the nodes that depend only on weights, so that they run when those change."""

from ophost import NodeView, Symbol

# Their results follow from their inputs alone, which is not known of another package's operator.
_PURE = ("ophost_ops.tensor.", "ophost_ops.quantization.", "ophost_ops.nn.inference.")


def fold_constants(symbol: Symbol, is_train: bool) -> Symbol:
    return symbol if is_train else symbol.rewrite(_marked)


def _marked(node: NodeView) -> Symbol | None:
    kind = type(node.prop)
    if not (kind.__module__.startswith(_PURE) and node.is_constant and node.runs(kind)):
        return None
    return node.changed(attr={"__constant__": "1"})
