"""What an operator tells `quantize_model`: how it is computed on 8-bit levels."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class QuantizedForm(NamedTuple):
    """The operator that takes a node's place in a quantized graph.

    It takes the node's arguments, then the two ends of the range of each quantized one, then the
    auxiliary states. It gives the node's outputs as levels, then the two ends of each one's range.

    params: its parameters. By default, the node's own.
    needs_requantize: its outputs are int32, to be narrowed to 8 bits.
    float_inputs: the names of the arguments that are passed as they are.
    only_follows: it gains too little to repay quantizing its inputs, so "smart" mode uses it only
        where they are 8-bit already.
    ignores_negatives: it treats negative inputs as 0, so their ranges need not cover them.
    channelwise_inputs: the weights that may have a range for each index of their first axis.
    """

    operator: str
    params: Mapping[str, Any] | None = None
    needs_requantize: bool = False
    float_inputs: Collection[str] = ()
    only_follows: bool = False
    ignores_negatives: bool = False
    channelwise_inputs: Collection[str] = ()


class FoldedForm(NamedTuple):
    """For an operator that can vanish into its neighbour's weights, before those are quantized.

    `fold(node, weights)` is called as by `Symbol.rewrite`, and returns a symbol or None. `weights`
    maps the variables that it may change to NumPy arrays, which it replaces and does not write.
    """

    fold: Callable[..., Any]
