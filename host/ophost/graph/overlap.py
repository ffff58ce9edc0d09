"""Order a program's steps so that those which run on the engine overlap."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ophost.graph.planning import Step


def is_queued(step: "Step") -> bool:
    return step.plan.inner is not None


def forward_order(steps: Sequence["Step"], states: set[int]) -> list["Step"]:
    return _overlapped(steps, _sources(steps, states))


def backward_order(steps: Sequence["Step"], states: set[int]) -> list["Step"]:
    """`steps` are in an order in which backward can run."""
    consumers: dict[Step, list[Step]] = defaultdict(list)
    for step, sources in _sources(steps[::-1], states).items():
        for source in sources:
            consumers[source].append(step)
    return _overlapped(steps, consumers)


def _sources(steps: Sequence["Step"], states: set[int]) -> dict["Step", list["Step"]]:
    """The steps that each must follow. The users of an auxiliary state keep their order."""
    last: dict[int, Step] = {}
    sources = {}
    for step in steps:
        sources[step] = [last[slot] for slot in step.inputs if slot in last]
        last.update(dict.fromkeys((*step.outputs, *states.intersection(step.inputs)), step))
    return sources


def _overlapped(steps: Sequence["Step"], needs: Mapping["Step", list["Step"]]) -> list["Step"]:
    """A queued step starts as soon as it can. An inline one, which would wait, goes late.

    Inline steps are ranked by the longest chain of queued ones behind them, and then by whether a
    queued one depends on them.
    """
    urgent = set()
    for step in reversed(steps):
        if is_queued(step) or step in urgent:
            urgent.update(needs[step])
    waits: dict[Step, int] = {}
    keys: dict[Step, tuple[int, ...]] = {}
    for position, step in enumerate(steps):
        waits[step] = max((waits[each] for each in needs[step]), default=0) + is_queued(step)
        if is_queued(step):  # the sort is stable, so it follows the step whose key it shares
            keys[step] = max((keys[each] for each in needs[step]), default=())
        else:
            keys[step] = waits[step], step not in urgent, position
    return sorted(steps, key=keys.__getitem__)


def finish(steps: Sequence["Step"], states: Sequence[Any], direction: str) -> None:
    """Wait for all these queued steps, and raise the exception of the first that failed."""
    failures = []
    for step in steps:
        try:
            states[step.number].finish()
        except Exception as error:
            failures.append((step, error))
    for step, first in failures[:1]:
        step.node.explain(first, direction)
        raise first
