"""A backward pass cut at the points where arguments' gradients are complete."""

from collections import defaultdict
from collections.abc import Collection

from ophost.graph.planning import Program, Step

#: Steps to run, and the arguments to whose gradients no later step adds.
Stage = tuple[list[Step], list[str]]


def stages_of(program: Program, wanted: Collection[str]) -> list[Stage]:
    steps, slots = program.backward_steps, program.graph.variable_slots
    ends = {slot: end for end, step in enumerate(steps, 1) for _, slot in step.targets}
    complete = defaultdict(list)
    for name in wanted:
        complete[ends.get(slots.get(name, -1), 0)].append(name)
    cuts = sorted({*complete, len(steps)})
    return [(steps[start:end], complete[end]) for start, end in zip([0, *cuts], cuts, strict=False)]
