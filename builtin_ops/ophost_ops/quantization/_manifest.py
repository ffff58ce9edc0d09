# Generated from the package's modules. While it is stale they are all imported, which is slower.
# fmt: off
# ruff: noqa
CHECKSUM = 3525973795
OPERATORS = [
    ["_fused_quantized_conv", ".fused_layers", [], 0],
    ["_fused_quantized_fully_connected", ".fused_layers", [], 0],
    ["_move_quantized_channels", ".fused_layers", [], 0],
    ["_contrib_dequantize", ".quantize", [], 0],
    ["_contrib_quantize", ".quantize", [], 0],
    ["_contrib_quantize_v2", ".quantize", [], 0],
    ["_contrib_requantize", ".quantize", [], 0],
    ["_contrib_quantized_act", ".quantized_act", [], 0],
    ["_contrib_quantized_elemwise_add", ".quantized_add", [], 0],
    ["_contrib_quantized_concat", ".quantized_concat", [], 0],
    ["_contrib_quantized_conv", ".quantized_conv", [], 0],
    ["_contrib_quantized_fully_connected", ".quantized_dense", [], 0],
    ["_contrib_quantized_embedding", ".quantized_embedding", [], 0],
    ["_contrib_quantized_flatten", ".quantized_flatten", [], 0],
    ["_contrib_quantized_pooling", ".quantized_pooling", [], 0],
]
