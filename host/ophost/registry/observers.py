"""Observers hear of each operator that a host runs.

While a host has any, its plans are wrapped. While it has none they are bare, so no call pays.
"""

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, Literal, Protocol, TypeVar, cast

from ophost.array.ndarray import NDArray
from ophost.contract.plan import Plan
from ophost.runtime.context import ABSTRACT, Context
from ophost.runtime.dtypes import Shape

_epochs = itertools.count(1)
_Plan = TypeVar("_Plan")


@dataclass(eq=False, slots=True)
class OperatorEvent:
    """One pass of one operator. `enter` and `leave` get the same object. It holds no array.

    In backward, the inputs are the incoming gradients and the outputs are the computed ones.
    """

    operator: str
    node: str | None  # its name in a graph, or None in an eager call
    plugin: str  # who provides the code that runs
    kernel: str | None  # the chosen kernel's label, or None for the operator's own code
    direction: Literal["forward", "backward"]
    is_train: bool
    context: Context
    thread: int
    parent: "OperatorEvent | None"  # the operator that has called this one
    in_shapes: list[Shape]
    in_bytes: int
    # The rest is set before `leave`. Times are those of `time.perf_counter_ns`.
    out_shapes: Sequence[Shape] = ()
    out_bytes: int = 0
    start_ns: int = 0
    end_ns: int = 0
    inner_ns: int = 0  # spent in the operators that it called
    error: BaseException | None = None


class Observer:
    """Override either method, and give it to `Host.add_observer`.

    Both run on the operator's thread. The operators that they call themselves are not observed.
    """

    def enter(self, event: OperatorEvent) -> None:
        """An operator is about to run."""

    def leave(self, event: OperatorEvent) -> None:
        """It has returned or raised."""


class _PlanHolder(Protocol):
    _plan: Plan


class Observers:
    """One host's observers. The host changes them under its lock."""

    def __init__(self) -> None:
        self.current: tuple[Observer, ...] = ()
        #: 0 while there are none, or else new for each such period. Caches of plans key on it.
        self.epoch = 0
        self._holders: weakref.WeakSet[_PlanHolder] = weakref.WeakSet()

    def other_than(self, observer: Observer) -> list[Observer]:
        return [other for other in self.current if other is not observer]

    def replace(self, observers: Iterable[Observer]) -> bool:
        """Returns whether plans must now be wrapped or unwrapped."""
        self.current = tuple(observers)
        if bool(self.current) == bool(self.epoch):
            return False
        self.epoch = next(_epochs) if self.current else 0
        for holder in self._holders:
            holder._plan = self.fit(holder._plan)
        return True

    def fit(self, plan: _Plan, node: str | None = None) -> _Plan:
        """The plan, wrapped if there are observers and bare if there are none."""
        bare = plan._bare if isinstance(plan, _ObservedPlan) else plan
        if isinstance(bare, Plan) and bare.inner is not None:  # the work, and not its queueing
            queued = copy.copy(bare)
            queued.inner = self.fit(bare.inner, node)
            return cast(_Plan, queued)
        is_shown = self.current and isinstance(bare, Plan) and bare.ctx is not ABSTRACT
        return cast(_Plan, _ObservedPlan(cast(Plan, bare), self, node) if is_shown else bare)

    def keep_fitted(self, holder: _PlanHolder) -> None:
        """For one that never asks for its plan again, such as a function that JAX has compiled."""
        self._holders.add(holder)
        holder._plan = self.fit(holder._plan)


class _Progress(threading.local):
    running: OperatorEvent | None = None
    is_notifying = False


_progress = _Progress()


class _ObservedPlan:
    """Is the plan in every way, `isinstance` included, but tells of forward and backward."""

    def __init__(self, plan: Plan, observers: Observers, node: str | None) -> None:
        self._bare, self._observers, self._node = plan, observers, node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._bare)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bare, name)

    def forward(self, state: Any, inputs: Any, is_train: bool, *rest: Any) -> Any:
        return self._run("forward", inputs, is_train, state, inputs, is_train, *rest)

    def backward(self, state: Any, out_grads: Any, *rest: Any) -> Any:
        return self._run("backward", out_grads, rest[-1], state, out_grads, *rest)

    def _run(self, direction: Any, inputs: Any, is_train: bool, *arguments: Any) -> Any:
        plan, observers, parent = self._bare, self._observers.current, _progress.running
        method = getattr(plan, direction)
        if _progress.is_notifying or not observers:
            return method(*arguments)
        event = OperatorEvent(
            plan.name,
            self._node,
            plan.plugin,
            plan.kernel,
            direction,
            bool(is_train),
            plan.ctx,
            threading.get_ident(),
            parent,
            *_measure(inputs),
        )
        leaving = []
        try:
            for observer in observers:
                _notify(observer.enter, event)
                leaving.append(observer)
            _progress.running, event.start_ns = event, perf_counter_ns()
            results = method(*arguments)
            event.end_ns = perf_counter_ns()
            shown = results[: plan.visible] if direction == "forward" else results
            event.out_shapes, event.out_bytes = _measure(shown)
            return results
        except BaseException as error:
            event.error, event.end_ns = error, perf_counter_ns()
            event.start_ns = event.start_ns or event.end_ns
            raise
        finally:
            _progress.running = parent
            if parent is not None:
                parent.inner_ns += event.end_ns - event.start_ns
            _leave(leaving, event)


def _measure(arrays: Sequence[NDArray | None]) -> tuple[list[Shape], int]:
    shapes, nbytes = [], 0
    for array in arrays:
        if array is not None:
            spec = array._spec
            shapes.append(spec.shape)
            nbytes += math.prod(spec.shape) * spec.dtype.itemsize
    return shapes, nbytes


def _leave(observers: list[Observer], event: OperatorEvent) -> None:
    """Last in, first out, and all of them even if one raises."""
    if observers:
        try:
            _notify(observers.pop().leave, event)
        finally:
            _leave(observers, event)


def _notify(method: Callable[[OperatorEvent], None], event: OperatorEvent) -> None:
    _progress.is_notifying = True
    try:
        method(event)
    except Exception as error:
        error.add_note(f"raised by the observer {method!r}")
        raise
    finally:
        _progress.is_notifying = False
