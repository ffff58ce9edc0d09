"""The record of calls, and the one routine that runs it backwards."""

import itertools
from collections.abc import Callable, Collection, Sequence
from heapq import heappop, heappush
from typing import Any

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec
from ophost.dispatch.gradient_arrays import add_into, with_zeros
from ophost.errors import GradientError, blame
from ophost.registry.host import Host, current, current_host

# Falling, so that a heap yields the latest node first: all its consumers have then run.
_ranks = itertools.count(0, -1)
_RELEASED: Any = object()

Entry = tuple["Node", int]  # where the tape knows an array: a call, and which of its outputs


# From the gradients of a call's outputs, and which of its inputs' are wanted, to those.
Pullback = Callable[[list[NDArray], Sequence[Any]], Sequence[NDArray | None]]


class Node:
    """One recorded call. `parents` has the tape entry of each input, or None if it has none."""

    __slots__ = ("host", "is_loss", "name", "parents", "pullback", "rank", "specs", "wanted")

    def __init__(
        self,
        name: str,
        pullback: Pullback | None,
        parents: Sequence[Entry | None],
        wanted: Sequence[Any],
        outputs: Sequence[NDArray],
        host: Host | None = None,
        is_loss: bool = False,  # has a gradient even if none comes in
    ) -> None:
        self.name, self.pullback, self.host, self.is_loss = name, pullback, host, is_loss
        self.parents, self.wanted = parents, wanted
        self.rank = next(_ranks)
        self.specs: list[Spec] = []
        for output in outputs:
            output._entry = (self, len(self.specs))
            self.specs.append(output._spec)


class Leaf(Node):
    """An array whose gradient is asked for, with where it goes and how."""

    __slots__ = ("grad", "request")

    def __init__(self, array: NDArray, grad: NDArray | None = None, request: str = "null") -> None:
        super().__init__("variable", None, (), (), [array])
        self.grad, self.request = grad, request


def leaf_of(array: NDArray) -> Leaf | None:
    return array._entry[0] if array._entry and type(array._entry[0]) is Leaf else None


def gradients(
    heads: Sequence[Entry | None],
    head_grads: Sequence[NDArray],
    retain: bool,
    targets: Collection[Node] | None = None,
) -> dict[Node, list[NDArray | None]]:
    """The gradients that reach each leaf, or each of `targets`. None stands for zeros.

    Call it with recording off. `head_grads` are read-only, as are the results.
    """
    useful = None if targets is None else _leading_to(targets, heads)
    arriving: dict[Node, list[Any]] = {}
    queue: list[tuple[int, Node]] = []
    reached: dict[Node, list[NDArray | None]] = {}
    entries = heads
    grads: Sequence[Any] = head_grads
    wanted: Sequence[Any] = heads
    while True:
        for position, entry in enumerate(entries):
            if entry is None:
                continue
            source, index = entry
            slots = arriving.get(source)
            if slots is None:
                if useful is not None and source not in useful:
                    continue
                slots = arriving[source] = [None] * len(source.specs)
                heappush(queue, (source.rank, source))
            grad = grads[position]
            if grad is None or not wanted[position]:
                continue
            if slots[index] is None:
                slots[index] = grad
            else:
                add_into(slots, index, grad)
        if not queue:
            return reached
        node = heappop(queue)[1]
        slots, entries, wanted = arriving.pop(node), node.parents, node.wanted
        if type(node) is Leaf or (targets is not None and node in targets):
            reached[node] = slots.copy()
        grads = _step(node, slots, retain, useful)


def _step(node: Node, slots: list[Any], retain: bool, useful: set[Node] | None) -> Sequence[Any]:
    """The gradients of a node's inputs, from those of its outputs."""
    wanted, pullback = node.wanted, node.pullback
    if useful is not None:
        wanted = [entry and entry[0] in useful for entry in wanted]
    missing = 0
    for grad in slots:
        missing += grad is None
    # A node that no gradient reaches is still walked through: the leaves behind it get zeros.
    if pullback is None or (missing == len(slots) and not node.is_loss):
        return [None] * len(node.parents)
    if pullback is _RELEASED:
        raise GradientError(
            f"the call of {node.name} was released by an earlier backward. Pass retain_graph=True "
            "to that one, or detach() a result that is carried into a new recording."
        )
    if not any(wanted):
        return [None] * len(node.parents)
    if missing:
        slots = with_zeros(slots, node.specs)
    token = None if node.host is None or node.host is current_host() else current.set(node.host)
    try:
        grads = pullback(slots, wanted)
    except Exception as error:
        blame(error, node.name, "backward")
        raise
    finally:
        if token is not None:
            current.reset(token)
    if not retain:
        node.pullback, node.parents, node.wanted = _RELEASED, (), ()
    return grads


def ancestors(heads: Sequence[Entry | None]) -> set[Node]:
    """The nodes on which the heads depend, their own included."""
    seen = {entry[0] for entry in heads if entry}
    stack = list(seen)
    while stack:
        fresh = {entry[0] for entry in stack.pop().parents if entry} - seen
        seen |= fresh
        stack += fresh
    return seen


def _leading_to(targets: Collection[Node], heads: Sequence[Entry | None]) -> set[Node]:
    """The nodes on some path from a head to a target."""
    useful = set(targets)
    for node in sorted(ancestors(heads), key=lambda node: -node.rank):
        # A released node may have led to one, so it must get its turn to raise.
        if node.pullback is _RELEASED or any(
            entry and entry[0] in useful for entry in node.parents
        ):
            useful.add(node)
    return useful
