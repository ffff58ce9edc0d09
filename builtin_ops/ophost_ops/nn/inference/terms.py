"""A chain of steps on each channel, folded into one scale, shift and slope."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, ArrayOp, Param, ParameterError, Sample, ShapeError, register
from ophost_ops.nn.tiled.library import CENTRE, SCALE, SHIFT, SLOPE, SPARE, neutral_terms

_NORMS = ("norm", "norm_without_gamma")
_STEPS = (*_NORMS, "bias", "add", "subtract", "multiply", "divide", "slope")
NO_GRADIENT = "it serves inference alone"


@register("_channel_terms")
class ChannelTerms(ArrayOp):
    """The rows scale, shift, slope and centre of a fused layer, each with 16 spare columns.

    A step is `bias`, `add`, `subtract`, `multiply`, `divide` or `slope`, with `=number` or else the
    next input as its operand. `norm=eps` and `norm_without_gamma=eps` take BatchNorm's four inputs.

    >>> terms = nd._internal._channel_terms(nd.array([1, 2]), steps="bias multiply=3", channels=2)
    >>> terms[:2, :2].asnumpy().tolist()
    [[3.0, 3.0], [3.0, 6.0]]
    """

    steps: Annotated[str, Param("What is done to each channel, in order.")] = ""
    channels: Annotated[int, Param("0 stands for the first input's size.", min=0)] = 0
    is_centred: Annotated[bool, Param("Keep a first norm's mean apart, so that none cancels.")] = (
        False
    )
    arguments = ("*operands",)
    dtypes = (np.float32,)

    def _parsed(self) -> Iterator[tuple[str, float | None, int]]:
        """Each step's name, its number, and how many inputs it takes."""
        for step in self.steps.split():
            name, _, text = step.partition("=")
            try:
                number = float(text) if text or name in _NORMS else None
            except ValueError:
                raise ParameterError(f"the step {step!r} needs a number") from None
            if name not in _STEPS:
                raise ParameterError(f"a step should be one of {', '.join(_STEPS)}, not {name!r}")
            yield name, number, 4 if name in _NORMS else number is None

    def list_arguments(self) -> list[str]:
        return [f"arg{index}" for index in range(sum(count for *_, count in self._parsed()))]

    def infer_shape(self, in_shape: Any) -> Any:
        channels = self.channels or (math.prod(in_shape[0]) if in_shape else 0)
        names = [name for name, _, count in self._parsed() for _ in range(count)]
        shapes = []
        for name, shape in zip(names, in_shape, strict=True):
            is_free = name not in (*_NORMS, "bias") and shape and math.prod(shape) in (1, channels)
            shapes.append(shape if is_free else (channels,))
        return shapes, [(4, channels + SPARE)], []

    def infer_type(self, in_type: Any) -> Any:
        return [np.float32] * len(in_type), [np.float32], []

    @np.errstate(all="ignore")
    def forward(self, *operands: Array) -> Array:
        whole = neutral_terms(self.channels or (operands[0].size if operands else 0), np.float64)
        terms, left = whole[:, :-SPARE], (each.ravel().astype(np.float64) for each in operands)
        for position, (name, number, count) in enumerate(self._parsed()):
            operand: Any = next(left) if count else number
            if name in _NORMS:
                beta, mean, variance = next(left), next(left), next(left)
                if self.is_centred and position == 0:
                    terms[CENTRE] = mean
                else:
                    terms[SHIFT] -= mean
                gamma = operand if name == "norm" else 1
                terms[[SCALE, SHIFT]] *= gamma / np.sqrt(variance + number)  # type: ignore[operator]
                terms[SHIFT] += beta
            elif name in ("multiply", "divide"):
                terms[[SCALE, SHIFT]] *= operand if name == "multiply" else np.divide(1, operand)
            elif name == "slope":
                terms[SLOPE] = operand
            else:
                terms[SHIFT] += -operand if name == "subtract" else operand
        return whole.astype(np.float32)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        vectors = list(rng.uniform(0.5, 2, (6, 3)).astype(np.float32))
        steps = {"steps": "bias norm=0.001 divide=4 slope"}
        yield Sample("chain", vectors, steps, skip_gradient=NO_GRADIENT)
        yield Sample("short bias", vectors, steps | {"channels": 4}, raises=ShapeError)
        yield Sample("unknown step", vectors[:1], {"steps": "cube"}, raises=ParameterError)
