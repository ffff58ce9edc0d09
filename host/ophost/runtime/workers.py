"""The engine's threads. They are no kernel pool: a task may block, so each gets one to itself."""

import contextlib
import heapq
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from ophost.runtime.tasks import Task

MOST_RUNNING = 256
_IDLE_SECONDS = 2.0


class Workers:
    """Starts threads as tasks need them, and lets idle ones go. Call it under `lock`."""

    def __init__(self, lock: Any, run: Callable[[Task], None], is_needed: Callable[[], bool]):
        self._lock, self._run, self._is_needed = lock, run, is_needed
        self._ready: list[tuple[tuple[float, ...], int, Task]] = []
        self._idle: set[threading.Thread] = set()
        self.busy: set[threading.Thread] = set()
        #: Those blocked on another task. They do not count as running, or it might never start.
        self.parked: set[threading.Thread] = set()
        #: Each item wakes a thread, which calls it unless it is None. `put` needs no lock.
        self.mail: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def offer(self, task: Task) -> None:
        heapq.heappush(self._ready, (task.rank, task.number, task))

    def wake(self) -> None:
        """Wake one thread, which wakes the next. So quick tasks are all done by a few."""
        if not self._ready or len(self.busy) - len(self.parked) >= MOST_RUNNING:
            return
        if not self._idle:
            # If the system has no thread to give, a busy one takes the task later.
            with contextlib.suppress(*[RuntimeError] if self.busy else []):
                self._start()
        if self.mail.empty():
            self.mail.put(None)

    def keep_one_idle(self) -> None:
        """For the mail, while the busy ones are parked."""
        if not self._idle:
            with contextlib.suppress(RuntimeError):
                self._start()

    def _start(self) -> None:
        thread = threading.Thread(target=self._work, name="ophost-engine", daemon=True)
        thread.start()
        self._idle.add(thread)

    def _work(self) -> None:
        me = threading.current_thread()
        while True:
            has_mail = self._read_mail()
            while self._run_next(me):
                pass
            with self._lock:
                if not (has_mail or self._ready or (len(self._idle) == 1 and self._is_needed())):
                    self._idle.discard(me)
                    return

    def _read_mail(self) -> bool:
        try:
            errand = self.mail.get(timeout=_IDLE_SECONDS)
        except Empty:
            return False
        if errand is not None:
            errand()
        return True

    def _run_next(self, me: threading.Thread) -> bool:
        with self._lock:
            if not self._ready:
                self.busy.discard(me)
                self._idle.add(me)
                return False
            task = heapq.heappop(self._ready)[2]
            self._idle.discard(me)
            self.busy.add(me)
            was_started, task.is_started = task.is_started, True
            self.wake()
        if not was_started:  # an interrupted push may have offered it twice
            self._run(task)
        return True
