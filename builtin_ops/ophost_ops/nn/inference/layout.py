"""A pass that keeps images' channels last from each convolution on, as far as operators allow.

Every value that it rewrites is `_channels_first` of one with its channels last. An operator that
can take the latter reaches past the conversion, which stays in the graph only if another reads it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ophost import Elementwise, NodeView, Symbol, current_context, sym
from ophost_ops.nn.activation import Activation
from ophost_ops.nn.batch_norm import BatchNorm, SyncBatchNorm
from ophost_ops.nn.convolution import Convolution, Deconvolution
from ophost_ops.nn.dropout import Dropout
from ophost_ops.nn.inference.fused import FusedConvolution, FusedDeconvolution
from ophost_ops.nn.inference.reorder import ChannelsFirst
from ophost_ops.nn.leaky_relu import LeakyReLU
from ophost_ops.nn.pooling import Pooling
from ophost_ops.nn.softmax import LogSoftmax, Softmax
from ophost_ops.tensor.binary import BroadcastOp, ElementwiseOp, ScalarOp
from ophost_ops.tensor.joining import AddN, Concat, SliceChannel
from ophost_ops.tensor.permute import Transpose
from ophost_ops.tensor.piecewise import Clip, HardSigmoid
from ophost_ops.tensor.reshape import BlockGrad, Copy
from ophost_ops.tensor.slicing import SliceAxis
from ophost_ops.tensor.unary import UnaryOp

CONSTANT = {"__constant__": "1"}
_LAST = (0, 3, 1, 2)  # where each axis of NCHW goes
_SAME_SHAPE = (Activation, UnaryOp, ScalarOp, ElementwiseOp, AddN, Clip, HardSigmoid)


def call(op: str, *inputs: Symbol, **params: Any) -> Symbol:
    """A node of one of the operators that only passes use."""
    node: Symbol = getattr(sym._internal, op)(*inputs, **params)
    return node


def channel_terms(layer: str, *operands: Symbol, **params: Any) -> Symbol:
    return call("_channel_terms", *operands, **params, name=f"{layer}_terms", attr=CONSTANT)


def keep_channels_last(symbol: Symbol, is_train: bool) -> Symbol:
    if is_train or current_context().device_type != "cpu":
        return symbol
    if not symbol.has_operator(Convolution, Deconvolution, ChannelsFirst):
        return symbol
    return symbol.rewrite(_Layout().replace)


def _behind(symbol: Symbol) -> Symbol | None:
    """The value with its channels last of which this is the conversion, if it is one."""
    node = symbol.node
    return node.inputs[0] if node and type(node.prop) is ChannelsFirst else None


def _moved(axis: int) -> int | None:
    return _LAST[axis] if -4 <= axis < 4 else None


class _Layout:
    def __init__(self) -> None:
        self._conversions: dict[tuple[NodeView | None, str], Symbol] = {}
        self._rules: dict[type, Callable[[NodeView], Symbol | None]] = {
            Convolution: self._convolution,
            Deconvolution: self._convolution,
            BatchNorm: self._batch_norm,
            SyncBatchNorm: self._batch_norm,
            LeakyReLU: self._leaky_relu,
            Pooling: self._pooling,
            Concat: self._concat,
            **dict.fromkeys((SliceAxis, SliceChannel, Softmax, LogSoftmax), self._along_axis),
            **dict.fromkeys((Copy, BlockGrad, Dropout), self._identity),
        }

    def replace(self, node: NodeView) -> Symbol | None:
        kind = type(node.prop)
        if kind not in (Convolution, Deconvolution) and not any(
            _behind(x) is not None for x in node.inputs
        ):
            return None
        if not node.runs(kind) or any(dtype != np.float32 for dtype in node.dtypes):
            return None
        if kind is Transpose:
            return self._transpose(node)
        if issubclass(kind, _SAME_SHAPE):
            last: Symbol | None = node.changed([self._last(each) for each in node.inputs])
        elif issubclass(kind, BroadcastOp | Elementwise):
            last = self._broadcast(node)
        else:
            last = self._rules[kind](node) if kind in self._rules else None
        if last is None:
            return None
        return sym.Group(call("_channels_first", each, name=f"{node.name}_nchw") for each in last)

    def _last(self, symbol: Symbol) -> Symbol:
        if (last := _behind(symbol)) is not None:
            return last
        key = symbol.node, symbol.list_outputs()[0]
        if key not in self._conversions:
            self._conversions[key] = call("_channels_last", symbol, name=f"{symbol.name}_nhwc")
        return self._conversions[key]

    def _convolution(self, node: NodeView) -> Symbol | None:
        op, (data, weight, *bias) = node.prop, node.inputs
        is_transposed = type(op) is Deconvolution
        if not FusedConvolution.serves(op) or op.layout not in (None, "NCHW"):
            return None
        if is_transposed and op.num_group == op.num_filter > 1:  # quicker plane by plane
            return None
        fields = (FusedDeconvolution if is_transposed else FusedConvolution).fields()
        params = {name: getattr(op, name) for name in op.fields() if name in fields}
        terms = channel_terms(node.name, *bias, steps="bias" * len(bias), channels=op.num_filter)
        fused = "_fused_deconvolution" if is_transposed else "_fused_convolution"
        return call(fused, self._last(data), weight, terms, **params, name=node.name)

    def _batch_norm(self, node: NodeView) -> Symbol | None:
        op, (data, *vectors) = node.prop, node.inputs
        if op.output_mean_var or getattr(op, "axis", 1) not in (1, -3) or _behind(data) is None:
            return None
        step = f"{'norm_without_gamma' if op.fix_gamma else 'norm'}={op.eps!r}"
        terms = channel_terms(node.name, *vectors, steps=step, is_centred=True)
        return call("_fused_scale", self._last(data), terms, name=node.name)

    def _leaky_relu(self, node: NodeView) -> Symbol | None:
        data, *gamma = node.inputs
        shape = node.weight_shapes[1] if gamma else (1,)
        if node.prop.act_type == "rrelu" or shape is None or len(shape) != 1:
            return None
        if shape == (1,):
            return node.changed([self._last(data), *gamma])
        terms = channel_terms(node.name, *gamma, steps="slope")
        return call("_fused_scale", self._last(data), terms, has_slope=True, name=node.name)

    def _pooling(self, node: NodeView) -> Symbol | None:
        if node.prop.layout not in (None, "NCHW"):
            return None
        return node.changed([self._last(node.inputs[0])], layout="NHWC")

    def _concat(self, node: NodeView) -> Symbol | None:
        if (axis := _moved(node.prop.dim)) is None:
            return None
        return node.changed([self._last(each) for each in node.inputs], dim=axis)

    def _along_axis(self, node: NodeView) -> Symbol | None:
        op, axis = node.prop, _moved(node.prop.axis)
        changes_more = getattr(op, "squeeze_axis", False) or getattr(op, "dtype", None)
        if axis is None or changes_more or len(node.inputs) > 1:
            return None
        return node.changed([self._last(node.inputs[0])], axis=axis)

    def _identity(self, node: NodeView) -> Symbol | None:
        return None if getattr(node.prop, "mode", "") == "always" else _behind(node.inputs[0])

    def _broadcast(self, node: NodeView) -> Symbol | None:
        """Other operands must be of known shapes, which are those of weights."""
        inputs = []
        for operand, shape in zip(node.inputs, node.weight_shapes, strict=True):
            if _behind(operand) is not None or (shape is not None and len(shape) == 4):
                inputs.append(self._last(operand))
            elif shape is not None and len(shape) < 4 and 0 not in shape:
                inputs.append(self._last(operand.reshape((1,) * (4 - len(shape)) + shape)))
            else:
                return None
        return node.changed(inputs)

    def _transpose(self, node: NodeView) -> Symbol | None:
        axes = tuple(_moved(axis) for axis in node.prop.axes or (3, 2, 1, 0))
        if None in axes:
            return None
        last = self._last(node.inputs[0])
        return last if axes == (0, 1, 2, 3) else node.changed([last], axes=axes)
