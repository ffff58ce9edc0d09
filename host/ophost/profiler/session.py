"""The profiler: an observer that feeds a recording, and writes it out."""

import dataclasses
import json
import os
import threading
import time
from typing import Any, Self

from ophost.array.atomic import atomic_write
from ophost.contract.params import unknown_parameter
from ophost.errors import ParameterError
from ophost.profiler.recording import Recording
from ophost.profiler.tables import formatter
from ophost.registry.host import Host, current_host
from ophost.registry.observers import Observer, OperatorEvent


@dataclasses.dataclass(frozen=True)
class Config:
    filename: str | None = None
    profile_all: bool = False
    profile_symbolic: bool = True
    profile_imperative: bool = True
    profile_memory: bool = True
    profile_api: bool = True  # MXNet's C API, which has no counterpart
    aggregate_stats: bool = True  # they are kept either way
    continuous_dump: bool = False
    dump_period: float = 1.0
    max_events: int = 200_000

    @classmethod
    def parse(cls, options: dict[str, Any]) -> "Config":
        defaults, parsed = dataclasses.asdict(cls()), {}
        for name, value in options.items():
            if name not in defaults:
                raise unknown_parameter(name, defaults)
            parsed[name] = _parse(name, value, defaults[name])
        return cls(**parsed)


def _parse(name: str, value: Any, default: Any) -> Any:
    if name == "filename":
        if value is None or (isinstance(value, str | os.PathLike) and os.fspath(value)):
            return value and os.fsdecode(value)
        expected = "a path"
    elif isinstance(default, bool):
        if str(value).lower() in ("true", "1", "false", "0"):
            return str(value).lower() in ("true", "1")
        expected = "True or False"
    else:
        if isinstance(value, int | type(default)) and 0 < value < 2**31:
            return value
        expected = f"a positive {type(default).__name__}"
    raise ParameterError(f"{name} should be {expected}, but is {value!r}")


class Profiler(Observer):
    """Profiles `host`, or else the one current at the start. Options are `set_config`'s.

    As a context manager it runs inside the block, and then writes the trace if it has a `filename`.
    """

    def __init__(self, host: Host | None = None, **options: Any) -> None:
        self._host, self._observed = host, list[Host]()
        self._is_paused = self._is_finished = False
        self._stopped = threading.Event()
        self.config = Config.parse(options)
        self.recording = Recording(self.config.max_events)

    def set_config(self, **options: Any) -> None:
        """Replace the configuration. Options that are left out go back to their defaults."""
        self.config = Config.parse(options)
        self.recording.limit(self.config.max_events)
        if self._observed:
            self._restart_dumping()

    def start(self) -> None:
        host = self._host or current_host()
        if self._is_finished:
            self.recording.clear_trace()
        self._is_paused = self._is_finished = False
        if host not in self._observed:
            self._observed.append(host)
            host.add_observer(self)
        running.add(self)
        self._restart_dumping()

    def stop(self) -> None:
        was_running = bool(self._observed)
        running.discard(self)
        self._stopped.set()
        while self._observed:
            self._observed.pop().remove_observer(self)
        if was_running and self.config.continuous_dump:
            self.dump(finished=False)

    def pause(self) -> None:
        self._is_paused = True
        running.discard(self)

    def resume(self) -> None:
        self._is_paused = False
        if self._observed:
            running.add(self)

    def leave(self, event: OperatorEvent) -> None:
        if self._is_paused:
            return
        config = self.config
        if not config.profile_all:
            outer: OperatorEvent = event
            while outer.node is None and outer.parent is not None:
                outer = outer.parent
            if not (config.profile_imperative if outer.node is None else config.profile_symbolic):
                return
        self.recording.add_operator(event)
        if config.profile_memory or config.profile_all:
            ctx = event.context
            self.recording.add_memory(f"{ctx.device_type}/{ctx.device_id}", ctx.memory().in_use)

    def trace(self, finished: bool = False) -> dict[str, Any]:
        """The Chrome trace, as data. `finished` stops the profiler; its next trace is new."""
        if finished:
            self.stop()
            self._is_finished = True
        return self.recording.trace()

    def dump(self, finished: bool = True) -> None:
        """Write the trace to the configured file, or to profile.json."""
        if finished:
            self.stop()
        with self.recording.writing:
            self.write(self.trace(finished))

    def write(self, trace: dict[str, Any]) -> None:
        with atomic_write(self.config.filename or "profile.json") as file:
            file.write(json.dumps(trace).encode())

    @property
    def has_unwritten_events(self) -> bool:
        return self.recording.count != self.recording.taken

    def dumps(
        self,
        reset: bool = False,
        format: str = "table",
        sort_by: str = "total",
        ascending: bool = False,
    ) -> str:
        """The totals since the last reset, as a "table" or as "json"."""
        write = formatter(format, sort_by, ascending)
        return write(self.recording.totals(reset))

    def _restart_dumping(self) -> None:
        self._stopped.set()
        self._stopped = stopped = threading.Event()
        if self.config.continuous_dump:
            threading.Thread(target=self._dump_until, args=(stopped,), daemon=True).start()

    def _dump_until(self, stopped: threading.Event) -> None:
        spent = 0.0
        # Writing a long trace must not take more than a tenth of the program's time.
        while not stopped.wait(max(self.config.dump_period, 10 * spent)):
            start = time.perf_counter()
            with self.recording.writing:
                if self.has_unwritten_events and not stopped.is_set():
                    self.write(self.trace())
            spent = time.perf_counter() - start

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if self.config.filename:
            self.dump()


#: The profilers that are started and not paused, which tasks, counters and markers report to.
running: set[Profiler] = set()
