"""The quantized forms of the other families' operators, which need not know of this one."""

from typing import Any

import numpy as np

import ophost
from ophost import Array, FoldedForm, QuantizedForm, Quantizer

_RELU = QuantizedForm(
    "_contrib_quantized_act", {"act_type": "relu"}, only_follows=True, ignores_negatives=True
)
_DENSE = QuantizedForm(
    "_contrib_quantized_fully_connected",
    needs_requantize=True,
    channelwise_inputs=["weight", "bias"],
)
_ADD = QuantizedForm("_contrib_quantized_elemwise_add", needs_requantize=True, only_follows=True)
_FLATTEN = QuantizedForm("_contrib_quantized_flatten", only_follows=True)
_EMBEDDING = QuantizedForm("_contrib_quantized_embedding", float_inputs=["data"], only_follows=True)


def _convolution(prop: Any) -> QuantizedForm | None:
    if prop.layout is not None and prop.layout.endswith("C"):
        return None
    return _DENSE._replace(operator="_contrib_quantized_conv")


def _pooling(prop: Any) -> QuantizedForm | None:
    if prop.pool_type not in ("max", "avg"):
        return None
    return QuantizedForm("_contrib_quantized_pooling", only_follows=True)


def _fold_batch_norm(node: "ophost.NodeView", weights: dict[str, Array]) -> "ophost.Symbol | None":
    """Scale the filters of the layer before, and shift its bias. Without one, `beta` is that."""
    layer = node.inputs[0].node
    if layer is None or layer.uses != [1] or len(node.uses) != 1:
        return None
    axis = getattr(node.prop, "axis", 1)
    is_dense = layer.op == "FullyConnected" and axis in ((1, -1) if layer.prop.flatten else (-1,))
    if not is_dense and not (layer.op == "Convolution" and axis == 1):
        return None
    names = [str(each.name) for each in (*node.inputs[1:], *layer.inputs[1:])]
    if any(each.node for each in (*node.inputs[1:], *layer.inputs[1:])) or set(names) - set(
        weights
    ):
        return None
    gamma, beta, mean, variance, weight, *bias = (weights[name] for name in names)
    if any(each.shape != weight.shape[:1] for each in (gamma, beta, mean, variance, *bias)):
        return None  # binding will say what is wrong
    with np.errstate(all="ignore"):  # quantizing refuses what is not finite
        scale = (1 if node.prop.fix_gamma else gamma) / np.sqrt(
            variance.astype(float) + node.prop.eps
        )
        shift = beta + scale * (sum(bias) - mean)
        weight_name, bias_name = names[4], names[5 if bias else 1]
        weights[weight_name] = (weight.T * scale).T.astype(weight.dtype)
        weights[bias_name] = shift.astype(weight.dtype)
    return layer.changed([*layer.inputs[:2], ophost.sym.Variable(bias_name)], no_bias=False)


QUANTIZERS = [
    Quantizer("Convolution", _convolution),
    Quantizer("FullyConnected", lambda prop: _DENSE),
    Quantizer("BatchNorm", lambda prop: FoldedForm(_fold_batch_norm)),
    Quantizer("_contrib_SyncBatchNorm", lambda prop: FoldedForm(_fold_batch_norm)),
    Quantizer("Activation", lambda prop: _RELU if prop.act_type == "relu" else None),
    Quantizer("relu", lambda prop: _RELU),
    Quantizer("Pooling", _pooling),
    Quantizer("Flatten", lambda prop: _FLATTEN),
    Quantizer("elemwise_add", lambda prop: _ADD),
    Quantizer("Concat", lambda prop: QuantizedForm("_contrib_quantized_concat", only_follows=True)),
    Quantizer("Embedding", lambda prop: _EMBEDDING),
]
