"""A pass that moves the steps after a fused layer into its epilogue.

An epilogue scales and shifts, adds a residual, applies slopes and clips, in that order. A step is
taken in only while that order holds, and if nothing else reads the value before it.
"""

import math
from typing import Any

from ophost import NodeView, Shape, Symbol
from ophost_ops.nn.inference.fused import FusedConvolution, FusedDeconvolution, FusedScale
from ophost_ops.nn.inference.layout import channel_terms
from ophost_ops.nn.inference.terms import ChannelTerms
from ophost_ops.nn.tiled.library import SPARE

_FUSED = (FusedConvolution, FusedDeconvolution, FusedScale)
_LARGEST = 1e30  # a factor beyond this, or below its inverse, could overflow once it is folded
_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_BY_ARRAY = {f"broadcast_{short}": step for short, step in _ARITHMETIC.items()}
_BY_NUMBER = {
    "_plus_scalar": "add",
    "_minus_scalar": "subtract",
    "_mul_scalar": "multiply",
    "_div_scalar": "divide",
}


def fuse_epilogues(symbol: Symbol, is_train: bool) -> Symbol:
    return symbol if is_train or not symbol.has_operator(*_FUSED) else symbol.rewrite(_fused)


def _fused(node: NodeView) -> Symbol | None:
    kind = type(node.prop)
    for position, operand in enumerate(node.inputs[:2]):
        source = operand.node
        if not source or type(source.prop) not in _FUSED or source.uses != [1]:
            continue
        is_ours = kind.__module__.startswith("ophost_ops.") and node.runs(kind)
        if is_ours and (fused := _Layer(source).followed_by(node, position)) is not None:
            return fused
    return None


class _Layer:
    """A fused layer that only one node reads."""

    def __init__(self, node: NodeView) -> None:
        self._node, self._op = node, node.prop
        self._place = node.prop.list_arguments().index("terms")
        self._is_clipped = (self._op.low, self._op.high) != (-math.inf, math.inf)
        self._is_linear = not (self._op.has_slope or self._is_clipped)

    def followed_by(self, node: NodeView, position: int) -> Symbol | None:
        """The layer with `node`, whose input at `position` it is, in its epilogue."""
        op, others = node.prop, node.inputs[:position] + node.inputs[position + 1 :]
        kind = getattr(op, "act_type", node.op)
        if kind == "elemwise_add":
            return self._with_residual(others[0])
        if kind in _BY_ARRAY and (position == 0 or kind in ("broadcast_add", "broadcast_mul")):
            is_by_channel = self._is_by_channel(node.weight_shapes[1 - position])
            return self._with_steps(_BY_ARRAY[kind], others) if is_by_channel else None
        if position:
            return None
        if kind == "_fused_scale":
            terms = others[0].node
            is_plain = terms and type(terms.prop) is ChannelTerms and not op.has_residual
            if not terms or not is_plain or (op.low, op.high) != (-math.inf, math.inf):
                return None
            return self._with_steps(terms.prop.steps, terms.inputs)
        if kind in _BY_NUMBER:
            is_safe = 1 / _LARGEST < abs(op.scalar) < _LARGEST
            return self._with_steps(f"{_BY_NUMBER[kind]}={op.scalar!r}", []) if is_safe else None
        if kind == "leaky":
            return self._with_steps(f"slope={op.slope!r}", [])
        if kind == "prelu":
            return self._with_steps("slope", others) if node.weight_shapes[1] == (1,) else None
        if kind in ("relu", "_maximum_scalar"):
            return self._clipped(getattr(op, "scalar", 0), math.inf)
        if kind == "_minimum_scalar":
            return self._clipped(-math.inf, op.scalar)
        return self._clipped(op.a_min, op.a_max) if kind == "clip" else None

    def _is_by_channel(self, shape: Shape | None) -> bool:
        if shape is None or len(shape) != 4 or shape[:3] != (1, 1, 1):
            return False
        terms = self._node.weight_shapes[self._place]
        channels = getattr(self._op, "num_filter", terms and terms[1] - SPARE)
        return shape[3] in (1, channels)

    def _with_steps(self, steps: str, operands: list[Symbol]) -> Symbol | None:
        inputs, is_slope = self._node.inputs, steps.startswith("slope")
        terms = inputs[self._place].node
        if not terms or type(terms.prop) is not ChannelTerms or not self._is_linear:
            return None
        if self._op.has_residual and not is_slope:
            return None
        params: dict[str, Any] = terms.params | {"steps": f"{terms.prop.steps} {steps}".strip()}
        inputs[self._place] = channel_terms(self._node.name, *terms.inputs, *operands, **params)
        return self._node.changed(inputs, has_slope="slope" in steps)

    def _with_residual(self, residual: Symbol) -> Symbol | None:
        if self._op.has_residual or not self._is_linear:
            return None
        return self._node.changed([*self._node.inputs, residual], has_residual=True)

    def _clipped(self, low: float, high: float) -> Symbol | None:
        if not low <= high:
            return None
        ends = (min(max(end, low), high) for end in (self._op.low, self._op.high))
        return self._node.changed(low=float(next(ends)), high=float(next(ends)))
