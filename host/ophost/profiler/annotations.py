"""A program's own entries in the trace: MXNet's tasks, frames, events, counters and markers."""

import math
import numbers
import time
from typing import Self

from ophost.errors import OphostError, ParameterError
from ophost.profiler.session import running
from ophost.runtime.locks import fork_safe_lock

_SCOPES = {"global": "g", "process": "p", "thread": "t", "task": "t", "marker": "t"}


class _Named:
    def __init__(self, domain: "Domain | None", name: str) -> None:
        self.domain, self.name = domain, str(name)

    def __str__(self) -> str:
        return self.name


class Domain:
    """A category in the trace, and a section of the table."""

    def __init__(self, name: str) -> None:
        self.name = str(name)

    def __str__(self) -> str:
        return self.name

    def new_task(self, name: str) -> "Task":
        return Task(self, name)

    def new_frame(self, name: str) -> "Frame":
        return Frame(self, name)

    def new_counter(self, name: str, value: float | None = None) -> "Counter":
        return Counter(self, name, value)

    def new_marker(self, name: str) -> "Marker":
        return Marker(self, name)


class Task(_Named):
    """A stretch of time, from `start` to `stop`, or a `with` block."""

    _start_ns: int | None = None

    def start(self) -> None:
        self._start_ns = time.perf_counter_ns()

    def stop(self) -> None:
        start, self._start_ns = self._start_ns, None
        if start is None:
            raise OphostError(f"{self.name!r} was stopped without being started")
        for profiler in list(running):
            profiler.recording.add_span(str(self.domain), self.name, start)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Frame(Task):
    """A task that repeats, such as a batch."""


class Event(Task):
    """A task outside any domain."""

    def __init__(self, name: str) -> None:
        super().__init__(Domain("event"), name)


class Counter(_Named):
    """A number, which the trace plots over time."""

    def __init__(self, domain: Domain, name: str, value: float | None = None) -> None:
        super().__init__(domain, name)
        self._value: float = 0
        self._lock = fork_safe_lock()
        if value is not None:
            self.set_value(value)

    def set_value(self, value: float) -> None:
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ParameterError(f"{self.name!r} should be a finite number, but is {value!r}")
        with self._lock:
            self._value = int(value) if isinstance(value, numbers.Integral) else float(value)
            for profiler in list(running):
                profiler.recording.add_value(str(self.domain), self.name, self._value)

    def increment(self, delta: float = 1) -> None:
        with self._lock:
            self.set_value(self._value + delta)

    def decrement(self, delta: float = 1) -> None:
        self.increment(-delta)

    def __iadd__(self, delta: float) -> Self:
        self.increment(delta)
        return self

    def __isub__(self, delta: float) -> Self:
        self.decrement(delta)
        return self


class Marker(_Named):
    """An instant."""

    def mark(self, scope: str = "process") -> None:
        if scope not in _SCOPES:
            raise ParameterError(f"scope should be one of {tuple(_SCOPES)}, but is {scope!r}")
        for profiler in list(running):
            profiler.recording.add_mark(str(self.domain), self.name, _SCOPES[scope])
