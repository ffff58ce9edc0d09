"""Find out from an operator's `infer_shape` what follows from shapes with unknown extents.

It is asked with a few different numbers in their places. An extent that stays the same each time
is known, and one that repeats an unknown is that unknown. So a batch size passes either way
through an operator that has no rule for partial shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ophost.contract.inference import PartialShape, ask_shapes
from ophost.graph.node import Operation

# The value of the n-th unknown. The large ones divide evenly, and none is a sum of two others.
_LARGE: list[Callable[[int], int]] = [lambda n: 840 * (n + 2), lambda n: 840 * (n + 2) ** 2]


def _one(n: int) -> int:
    return 1


def probed_shapes(
    node: Operation, inputs: Sequence[PartialShape], outputs: Sequence[PartialShape]
) -> list[PartialShape] | None:
    """A shape for each input and then each output, or None if the operator refuses the numbers."""
    trials, answers = [], []
    # Where 1 is accepted, it shows up an extent that is only a limit, such as a slice's.
    for trial in (*_LARGE, _one):
        try:
            deduced, results = ask_shapes(node.prop, node.names, _filled(inputs, trial))
        except Exception:  # the numbers are made up, so no refusal is the user's fault
            if trial in _LARGE:
                return None
            continue
        trials.append(trial)
        answers.append([*deduced, *results])

    # Each extent as the tuple of its values in the trials.
    found = [_across(shapes) for shapes in zip(*answers, strict=True)]
    count = sum(shape.count(None) for shape in inputs if shape)
    unknowns = {tuple(trial(n) for trial in trials) for n in range(count)}
    solved = {
        values: extent
        for shape, known in zip(found, [*inputs, *outputs], strict=True)
        for values, extent in zip(shape, known or (), strict=False)
        if values in unknowns and extent is not None
    }
    return [
        tuple(values[0] if len(set(values)) == 1 else solved.get(values) for values in shape)
        or None
        for shape in found
    ]


def _filled(shapes: Sequence[PartialShape], trial: Callable[[int], int]) -> list[Any]:
    numbers = map(trial, range(sum(len(shape or ()) for shape in shapes)))
    return [shape and tuple(next(numbers) if n is None else n for n in shape) for shape in shapes]


def _across(shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
    has_one_rank = None not in shapes and len(set(map(len, shapes))) == 1
    return list(zip(*shapes, strict=True)) if has_one_rank else []
