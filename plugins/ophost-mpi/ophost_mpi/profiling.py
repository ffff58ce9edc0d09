"""Bringing the profiler's "server" commands to all ranks, whether one rank gives them or each does.

A thread on every rank listens. Rank 0's takes each request, passes it on unless another rank has
made it already, and writes the trace.
"""

import contextvars
import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ophost import OphostError, profiler
from ophost_mpi.channel import wait

_REQUEST, _ORDER, _ANSWER, _REPLY = range(4)  # tags
_IDLE_NAP = 0.05
_ENDINGS = ("stop", "pause", "trace")
_MOST_LAG = 10.0  # seconds that a rank is given to catch up before its recording ends


class Relay:
    def __init__(self, exchanges_begun: Callable[[], int]) -> None:
        self._world, self._exchanges_begun = MPI.COMM_WORLD.Dup(), exchanges_begun
        self._given, self._passed_on = Counter[str](), Counter[str]()
        self._has_unwritten_trace = False
        self._closing = threading.Event()
        # In this context, as the profiler watches the current host.
        self._listener = threading.Thread(
            target=contextvars.copy_context().run, args=[self._listen], daemon=True
        )
        self._listener.start()
        profiler.connect(self.command)

    def command(self, name: str, arguments: dict[str, Any]) -> None:
        """Return once all ranks have obeyed."""
        self._given[name] += 1
        self._request(name, arguments, self._given[name])

    def write_last_trace(self) -> None:
        """For a script that never calls `dump`."""
        if self._has_unwritten_trace:
            self._request("trace", {"finished": True}, self._passed_on["trace"] + 1, False)

    def close(self) -> None:
        self._closing.set()
        self._listener.join()

    def _request(
        self, name: str, arguments: dict[str, Any], number: int, may_lag: bool = True
    ) -> None:
        place = self._exchanges_begun() if may_lag and name in _ENDINGS else -1
        order = {"name": name, "arguments": arguments, "number": number, "place": place}
        self._send(0, _REQUEST, order)
        if failure := self._receive(0, _REPLY)[1]:
            raise OphostError(failure)

    def _listen(self) -> None:
        is_first = self._world.rank == 0
        tag = _REQUEST if is_first else _ORDER
        while not self._closing.wait(_IDLE_NAP):
            while self._world.Iprobe(tag=tag):
                sender, order = self._receive(MPI.ANY_SOURCE, tag)
                if is_first:
                    self._send(sender, _REPLY, self._pass_on(order))
                else:
                    self._send(0, _ANSWER, self._obey(order))

    def _pass_on(self, order: dict[str, Any]) -> str | None:
        """Returns the first failure."""
        name, others = order["name"], range(1, self._world.size)
        if order["number"] <= self._passed_on[name]:
            return None
        self._passed_on[name] = order["number"]
        for rank in others:
            self._send(rank, _ORDER, order)
        results = [self._obey(order), *(self._receive(rank, _ANSWER)[1] for rank in others)]
        failure = next((failure for _, failure in results if failure), None)
        if name == "run" and not failure:
            self._has_unwritten_trace = True
        if name == "trace" and not failure:
            self._has_unwritten_trace &= not order["arguments"]["finished"]
            return self._attempt("write", {"traces": [trace for trace, _ in results]})[1]
        return failure

    def _obey(self, order: dict[str, Any]) -> tuple[Any, str | None]:
        name, arguments, deadline = order["name"], order["arguments"], time.monotonic() + _MOST_LAG
        # A slower rank first gets as far in the script as the one that gave the command.
        while (
            self._given[name] < order["number"]
            and self._exchanges_begun() <= order["place"]
            and time.monotonic() < deadline
        ):
            time.sleep(_IDLE_NAP)
        return self._attempt(name, arguments)

    def _attempt(self, name: str, arguments: dict[str, Any]) -> tuple[Any, str | None]:
        try:
            return profiler.obey(name, arguments), None
        except Exception as error:
            return None, f"the profiler of rank {self._world.rank} failed: {error}"

    def _send(self, rank: int, tag: int, message: Any) -> None:
        wait(self._world.Isend(json.dumps(message).encode(), rank, tag))

    def _receive(self, rank: int, tag: int) -> tuple[int, Any]:
        status = MPI.Status()
        while not self._world.Iprobe(rank, tag, status):
            time.sleep(_IDLE_NAP / 10)
        text = np.empty(status.count, np.uint8)
        self._world.Recv(text, status.source, tag)
        return status.source, json.loads(text.tobytes())
