"""MXNet's profiler. The functions steer one that the process shares; `Profiler` makes another.

With `profile_process="server"`, a command goes to every process of a distributed KVStore.
"""

import atexit
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from ophost.errors import OphostError, ParameterError
from ophost.profiler.annotations import Counter, Domain, Event, Frame, Marker, Task
from ophost.profiler.session import Config, Profiler

__all__ = [
    "Counter",
    "Domain",
    "Event",
    "Frame",
    "Marker",
    "Profiler",
    "Task",
    "connect",
    "dump",
    "dump_profile",
    "dumps",
    "obey",
    "pause",
    "profiler_set_config",
    "profiler_set_state",
    "resume",
    "set_config",
    "set_state",
]

Broadcast = Callable[[str, dict[str, Any]], Sequence[Any] | None]

_shared = Profiler()
# The process that may write the named file at exit: no forked child, and no rank among others.
_owner: int | None = None
_broadcast: Broadcast | None = None
_COMMANDS: dict[str, Callable[..., Any]] = {
    "set_config": _shared.set_config,
    "run": _shared.start,
    "stop": _shared.stop,
    "pause": _shared.pause,
    "resume": _shared.resume,
    "trace": _shared.trace,
    "write": lambda traces: _shared.write(_merged(traces)),
}


def set_config(*, profile_process: str = "worker", **options: Any) -> None:
    """Replace the configuration. Options that are left out go back to their defaults.

    filename: where `dump` writes, by default profile.json.
    profile_imperative, profile_symbolic, profile_memory: whether to record eager calls, graphs'
        nodes and the memory pool. All are on by default, and `profile_all` turns all on.
    continuous_dump, dump_period: whether to keep the file up to date, and every how many seconds.
    max_events: how many of the latest events the trace keeps. The table counts them all.
    aggregate_stats, profile_api: accepted, and without effect.
    """
    global _owner
    config = dataclasses.asdict(Config.parse(options))
    if profile_process == "worker":
        _owner = os.getpid()
    else:
        config["continuous_dump"] = False  # each rank would overwrite the others' events
    _send(profile_process, "set_config", **config)


def set_state(state: str = "stop", profile_process: str = "worker") -> None:
    """Start profiling the current host with "run", or end with "stop"."""
    if state not in ("run", "stop"):
        raise ParameterError(f"state should be 'run' or 'stop', but is {state!r}")
    _send(profile_process, state)


def pause(profile_process: str = "worker") -> None:
    """Record nothing until `resume`."""
    _send(profile_process, "pause")


def resume(profile_process: str = "worker") -> None:
    """Record again after `pause`."""
    _send(profile_process, "resume")


def dump(finished: bool = True, profile_process: str = "worker") -> None:
    """Write the Chrome trace. If `finished`, stop, and let the next run start a new trace."""
    if profile_process == "worker":
        _shared.dump(finished)
    elif traces := _send(profile_process, "trace", finished=bool(finished)):
        obey("write", {"traces": traces})


def dumps(
    reset: bool = False, format: str = "table", sort_by: str = "total", ascending: bool = False
) -> str:
    """This process's totals since the last reset, as a "table" or as "json".

    `sort_by` is "total", "avg", "min", "max" or "count".
    """
    return _shared.dumps(reset, format, sort_by, ascending)


def profiler_set_config(mode: str = "symbolic", filename: str = "profile.json") -> None:
    """The older spelling of `set_config`. `mode` is "symbolic" or "all"."""
    if mode not in ("symbolic", "all"):
        raise ParameterError(f"mode should be 'symbolic' or 'all', but is {mode!r}")
    set_config(filename=filename, profile_imperative=mode == "all")


profiler_set_state, dump_profile = set_state, dump


def connect(broadcast: Broadcast | None) -> None:
    """For a distributed KVStore: say how commands for "server" reach its processes.

    `broadcast(command, arguments)` has every process call `obey(command, arguments)`. It returns
    their answers by rank, or None in a process that should write no file. All of it fits in JSON.
    Any process can write the answers to "trace" with `obey("write", {"traces": answers})`.
    """
    global _broadcast
    _broadcast = broadcast


def obey(command: str, arguments: dict[str, Any]) -> Any:
    """Carry out, in this process, a command that `connect`'s function has brought."""
    global _owner
    if command not in _COMMANDS:
        raise ParameterError(f"the profiler has no command {command!r}")
    _owner = None
    return _COMMANDS[command](**arguments)


def _send(process: str, command: str, /, **arguments: Any) -> Sequence[Any] | None:
    if process == "worker":
        return [_COMMANDS[command](**arguments)]
    if process != "server":
        raise ParameterError(f"profile_process should be 'worker' or 'server', not {process!r}")
    if _broadcast is None:
        raise OphostError("profile_process='server' needs a distributed KVStore. Create it first.")
    return _broadcast(command, arguments)


def _merged(traces: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One trace, in which each process is known by its rank."""
    events = []
    for rank, trace in enumerate(traces):
        title = {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}}
        events += [event | {"pid": rank} for event in (title, *trace["traceEvents"])]
    dropped = sum(trace["otherData"]["dropped_events"] for trace in traces)
    return traces[0] | {"traceEvents": events, "otherData": {"dropped_events": dropped}}


@atexit.register
def _dump_at_exit() -> None:
    """Scripts for MXNet often name a file and never call `dump`."""
    if os.getpid() == _owner and _shared.config.filename and _shared.has_unwritten_events:
        _shared.dump()
