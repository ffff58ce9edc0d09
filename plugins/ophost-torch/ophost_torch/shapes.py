"""The shapes of an operator's outputs, for a tracer whose extents may be symbols."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt

from ophost import ShapeError
from ophost.bridge import Prepared


def out_shapes(prepared: Prepared, in_shapes: Sequence[Any], count: int) -> list[list[Any]]:
    """The first `count` shapes, with a new symbol for each extent that depends on the values."""
    examples: list[Any] = prepared.out_shapes[:count]
    for name, shape in zip(prepared.output_names, examples, strict=False):
        if shape is None:
            raise ShapeError(
                f"{prepared.name}: tracing needs the number of axes of {name}. "
                "Let infer_shape give None for each unknown extent, not for the whole shape."
            )
    symbols = [extent for shape in in_shapes for extent in shape if isinstance(extent, SymInt)]
    shapes = examples
    if symbols:
        shapes = _follow(prepared.symbolic_out_shapes(in_shapes), examples) or _fix(
            symbols, examples
        )
    return [[_unknown_extent() if n is None else n for n in shape] for shape in shapes]


def _follow(answer: list[Any] | None, examples: list[Any]) -> list[Any] | None:
    """The operator's own answer, if it is made of integers and symbols for them."""
    if answer is None:
        return None
    shapes = []
    for shape, example in zip(answer, examples, strict=False):
        pairs = zip(tuple(shape) or (1,), example, strict=True)
        extents = [None if known is None else extent for extent, known in pairs]
        if not all(n is None or isinstance(n, SymInt | numbers.Integral) for n in extents):
            return None
        shapes.append([int(n) if isinstance(n, numbers.Integral) else n for n in extents])
    return shapes


def _fix(symbols: list[SymInt], examples: list[Any]) -> list[Any]:
    """Without such an answer, the traced graph is valid only for the example's extents."""
    if any(symbol.node.hint is None for symbol in symbols):  # there is no example
        return [[None] * len(shape) for shape in examples]
    for symbol in symbols:
        int(symbol)  # which makes the tracer guard on its value
    return examples


def _unknown_extent() -> SymInt:
    return torch.library.get_ctx().new_dynamic_size()
