"""The pass for 8-bit graphs: fuse what follows each product, and keep channels last between them.

A fused convolution is followed by a node that moves its channels back. A reader that can take them
last looks through that node, so it survives only where something needs MXNet's layout.
"""

from collections.abc import Sequence
from typing import Any

from ophost import NodeView, Symbol, current_context, sym
from ophost_ops.quantization.fused_layers import FusedProduct, MoveChannels
from ophost_ops.quantization.levels import INT32, magnitude
from ophost_ops.quantization.quantize import Requantize
from ophost_ops.quantization.quantized_act import QuantizedAct
from ophost_ops.quantization.quantized_add import QuantizedAdd
from ophost_ops.quantization.quantized_concat import QuantizedConcat
from ophost_ops.quantization.quantized_conv import QuantizedConv
from ophost_ops.quantization.quantized_dense import QuantizedFullyConnected
from ophost_ops.quantization.quantized_pooling import QuantizedPooling

_REPLACED = (Requantize, QuantizedAct, QuantizedAdd, QuantizedPooling, QuantizedConcat)
_MOST_PAD = 64  # the fused kernel pads a copy of the image
_FEWEST_FILTERS = 8  # in a group: its vectors run along them


def fuse_int8(symbol: Symbol, is_train: bool) -> Symbol:
    if is_train or current_context().device_type != "cpu":
        return symbol
    if not symbol.has_operator(*_REPLACED):
        return symbol
    return symbol.rewrite(_Fusion().replace)


class _Fusion:
    def __init__(self) -> None:
        # The nodes whose outputs have one reader each, so that this may take them over.
        self._private: set[NodeView | None] = set()

    def replace(self, node: NodeView) -> Symbol | None:
        new = None
        if node.runs(Requantize, QuantizedAct):
            new = self._requantized(node) if node.runs(Requantize) else self._rectified(node)
            new = _with_channels_last(node, 1) if new is None else new
        elif node.runs(QuantizedAdd):
            new = _with_channels_last(node, 2)
        elif node.runs(QuantizedPooling) and node.prop.layout in (None, "NCHW"):
            new = _with_channels_last(node, 1, layout="NHWC")
        elif node.runs(QuantizedConcat) and -4 <= node.prop.dim < 4:
            new = _with_channels_last(node, len(node.inputs) // 3, dim=(0, 3, 1, 2)[node.prop.dim])
        elif not node.runs(QuantizedConv, QuantizedFullyConnected):
            return None
        if node.uses == [1, 1, 1]:
            self._private.add(node if new is None else new[1].node)
        return new

    def _source(self, levels: Symbol, low: Symbol, high: Symbol) -> NodeView | None:
        """The node whose three outputs these are, if nothing else reads them."""
        moved, source = _seen_through(levels), low.node
        parts = levels if moved is None else moved, low, high
        if (
            source is None
            or source not in self._private
            or any(part.node != source for part in parts)
        ):
            return None
        names = [f"{source.name}_{output}" for output in source.prop.outputs]
        return source if [part.list_outputs()[0] for part in parts] == names else None

    def _requantized(self, node: NodeView) -> Symbol | None:
        source, calibration = self._source(*node.inputs), node.prop.calibration()
        if source is None or calibration is None:
            return None
        dtype, reach = node.prop.output_dtype(INT32).name, magnitude(*calibration)
        if source.runs(QuantizedAdd) and not source.prop.calibration():
            is_moved = _seen_through(node.inputs[0]) is not None
            return self._summed(source, is_moved, sum_type=dtype, sum_reach=reach)
        params: dict[str, Any] = source.params | {"out_type": dtype, "reach": reach}
        data, *rest = source.inputs
        if source.runs(QuantizedFullyConnected):
            return _fused("_fused_quantized_fully_connected", source.name, [data, *rest], params)
        if not source.runs(QuantizedConv) or not _suits(source.prop):
            return None
        moved = _seen_through(data)
        params["channels_last"] = moved is not None
        inputs = [data if moved is None else moved, *rest]
        return _fused("_fused_quantized_conv", source.name, inputs, params)

    def _summed(self, add: NodeView, is_moved: bool, **params: Any) -> Symbol | None:
        """The fused product that gives one term, now adding the other."""
        lhs, rhs, *ends = add.inputs
        terms = [lhs, *ends[:2]], [rhs, *ends[2:]]
        for own, (residual, low, high) in (terms, terms[::-1]):
            source = self._source(*own)
            if source is None or not isinstance(source.prop, FusedProduct) or source.prop.sum_type:
                continue
            if _is_convolution(source.op) and not is_moved:
                residual = _moved(residual, to_last=True)
            inputs = [*source.inputs, residual, low, high]
            return _fused(source.op, source.name, inputs, source.params | params)
        return None

    def _rectified(self, node: NodeView) -> Symbol | None:
        source = self._source(*node.inputs)
        if source is None or not isinstance(source.prop, FusedProduct):
            return None
        flag = "sum_rectifies" if source.prop.sum_type else "rectifies"
        return _fused(source.op, source.name, source.inputs, source.params | {flag: True})


def _suits(conv: QuantizedConv) -> bool:
    filters = conv.num_filter // conv.num_group
    is_wide = conv.num_group == 1 or filters == 1 or filters >= _FEWEST_FILTERS
    return is_wide and len(conv.kernel) == 2 and max((0, *conv.pad)) <= _MOST_PAD


def _is_convolution(operator: str) -> bool:
    return operator == "_fused_quantized_conv"


def _fused(operator: str, name: str, inputs: Sequence[Symbol], params: dict[str, Any]) -> Symbol:
    fused = sym.Custom(*inputs, op_type=operator, name=name, **params)
    return _moved_back(fused) if _is_convolution(operator) else fused


def _with_channels_last(node: NodeView, count: int, **params: Any) -> Symbol | None:
    """The node on channels-last data, if that is how all its first `count` inputs were made."""
    moved = [found for each in node.inputs[:count] if (found := _seen_through(each)) is not None]
    if not moved or len(moved) < count:
        return None
    return _moved_back(node.changed([*moved, *node.inputs[count:]], **params))


def _moved(levels: Symbol, to_last: bool) -> Symbol:
    name = f"{levels.name}_{'nhwc' if to_last else 'nchw'}"
    return sym.Custom(levels, op_type="_move_quantized_channels", name=name, to_last=to_last)


def _moved_back(outputs: Symbol) -> Symbol:
    levels, low, high = outputs
    return sym.Group([_moved(levels, to_last=False), low, high])


def _seen_through(levels: Symbol) -> Symbol | None:
    """The channels-last array of which this is a copy, if it is one."""
    node = levels.node
    if node is None or not isinstance(node.prop, MoveChannels) or node.prop.to_last:
        return None
    return node.inputs[0]
