"""What a profiler has seen: the latest events for the trace, and totals of all of them."""

import copy
import os
import threading
import time
import weakref
from collections import deque
from typing import Any

from ophost.profiler.tables import OperatorTally, Source, Totals, add_to
from ophost.registry.observers import OperatorEvent

TraceEvent = dict[str, Any]
# Traces give the time of day, so that those of several processes line up.
_CLOCK_OFFSET_NS = time.time_ns() - time.perf_counter_ns()


class Recording:
    def __init__(self, most_events: int) -> None:
        self._start_afresh(most_events)
        _recordings.add(self)

    def _start_afresh(self, most_events: int | None) -> None:
        # Re-entrant, as a finalizer that calls an operator may run while this thread holds it.
        self._lock = threading.RLock()
        self._totals = Totals()
        self._events: deque[tuple[Any, ...]] = deque(maxlen=most_events)
        self._in_use: dict[str, int] = {}
        #: How many events the trace has had, those that it has dropped included.
        self.count = 0
        #: The count when the trace was last taken.
        self.taken = 0
        #: Held while a trace is taken and written, so that no older one replaces a newer one.
        self.writing = threading.Lock()

    def limit(self, most_events: int) -> None:
        with self._lock:
            self._events = deque(self._events, most_events)

    def clear_trace(self) -> None:
        with self._lock:
            self._events.clear()
            self._in_use, self.count, self.taken = {}, 0, 0

    def add_operator(self, event: OperatorEvent) -> None:
        source = Source(event.operator, event.direction, event.plugin, event.kernel)
        duration = event.end_ns - event.start_ns
        details = (
            *source,
            event.node,
            event.context,
            event.in_shapes,
            event.out_shapes,
            event.in_bytes,
            event.out_bytes,
            event.error and type(event.error).__name__,
        )
        with self._lock:
            tally = self._totals.operators.get(source)
            if tally is None:
                tally = self._totals.operators[source] = OperatorTally()
            tally.add(duration)
            tally.own_ns += duration - event.inner_ns
            tally.most_bytes = max(tally.most_bytes, event.out_bytes)
            self._add("X", "operator", source.name, event.start_ns, duration, details)

    def add_memory(self, device: str, in_use: int) -> None:
        name = f"Memory: {device}"
        with self._lock:
            add_to(self._totals.memory, "Device Storage", name, in_use)
            if self._in_use.get(name) != in_use:
                self._in_use[name] = in_use
                self._add("C", "Device Storage", name, time.perf_counter_ns(), in_use)

    def add_span(self, domain: str, name: str, start_ns: int) -> None:
        duration = time.perf_counter_ns() - start_ns
        with self._lock:
            add_to(self._totals.spans, domain, name, duration)
            self._add("X", domain, name, start_ns, duration)

    def add_value(self, domain: str, name: str, value: float) -> None:
        with self._lock:
            add_to(self._totals.counters, domain, name, value)
            self._add("C", domain, name, time.perf_counter_ns(), value)

    def add_mark(self, domain: str, name: str, scope: str) -> None:
        with self._lock:
            self._add("i", domain, name, time.perf_counter_ns(), scope)

    def _add(self, *event: Any) -> None:
        self._events.append((threading.get_ident(), *event))
        self.count += 1

    def totals(self, reset: bool) -> Totals:
        with self._lock:
            totals = self._totals
            self._totals = Totals() if reset else copy.deepcopy(totals)
        return totals

    def trace(self) -> dict[str, Any]:
        """In Chrome's trace event format."""
        with self._lock:
            events = list(self._events)
            count = self.taken = self.count
        pid = os.getpid()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        # Small numbers: a viewer's doubles could not tell all threads' identities apart.
        numbers = {ident: n for n, ident in enumerate(dict.fromkeys(e[0] for e in events))}
        listed = [
            {"ph": "M", "name": "thread_name", "tid": n, "args": {"name": names[ident]}}
            for ident, n in numbers.items()
            if ident in names
        ]
        listed += [_trace_event(*rest) | {"tid": numbers[ident]} for ident, *rest in events]
        return {
            "traceEvents": [event | {"pid": pid} for event in listed],
            "displayTimeUnit": "ms",
            "otherData": {"dropped_events": count - len(events)},
        }


_DETAILS = (
    *Source._fields,
    *("node", "context", "in_shapes", "out_shapes", "in_bytes", "out_bytes", "error"),
)


def _trace_event(
    phase: str, domain: str, name: str, time_ns: int, value: Any, details: tuple[Any, ...] = ()
) -> TraceEvent:
    # Whole microseconds, as a double cannot hold the time of day more finely.
    start = time_ns + _CLOCK_OFFSET_NS
    event: TraceEvent = {"ph": phase, "cat": domain, "name": name, "ts": start // 1000}
    if phase == "C":
        return event | {"args": {name: value}}
    if phase == "i":
        return event | {"s": value}
    args = {key: v for key, v in zip(_DETAILS, details, strict=False) if v is not None}
    if details:
        args["context"] = str(args["context"])
    return event | {"dur": (start + value) // 1000 - start // 1000, "args": args}


def _forget_the_parents() -> None:
    for recording in _recordings:
        recording._start_afresh(recording._events.maxlen)


_recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_the_parents)
