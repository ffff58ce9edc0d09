"""The callback by which an asynchronous function says that its work is done."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from ophost.errors import ContractError
from ophost.runtime.tasks import Task, running

_unsettled: dict[int, int] = {}  # for each callback's id, the thread that pushed its task


class Completion:
    """Call it once, from any thread: with nothing, or with the exception that ended the work.

    `with on_complete:` does that at the end of a block, which may use the function's arrays.
    """

    def __init__(
        self,
        task: Task | None,
        finish: Callable[[BaseException | None], None],
        defer: Callable[[Callable[[], None]], None],
    ) -> None:
        self._task, self._unused, self._defer = task, [finish], defer
        if task is not None:
            _unsettled[id(self)] = task.thread

    def __call__(self, error: BaseException | None = None) -> None:
        if not isinstance(error, BaseException | None):
            error = ContractError(f"on_complete takes an exception or nothing, but got {error!r}")
        if not self.settle(error):
            raise ContractError("on_complete was called after the work had ended")

    def settle(self, error: BaseException | None) -> bool:
        """End the work. False if it had ended."""
        try:
            finish = self._unused.pop()
        except IndexError:
            return False
        _unsettled.pop(id(self), None)
        finish(error)
        return True

    def __enter__(self) -> None:
        self._token = running.set(self._task)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        running.reset(self._token)
        return self.settle(error)

    def __del__(self) -> None:
        _unsettled.pop(id(self), None)
        # Deferred, as the collector may run this while its thread holds the engine's lock.
        for finish in self._unused:
            error = ContractError("on_complete was dropped without having been called")
            self._defer(lambda finish=finish, error=error: finish(error))  # type: ignore[misc]


def task_to_complete() -> Task | None:
    """The task whose callback this thread has in hand. Waiting for it would never end."""
    if not {*list(_unsettled.values())} - {threading.get_ident()}:
        return None  # looking at a frame's variables keeps their values alive
    frame: Any = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("ophost."):
            for value in list(frame.f_locals.values()):
                task = value._task if type(value) is Completion and value._unused else None
                if task is not None and task.thread != threading.get_ident():
                    return task
        frame = frame.f_back
    return None
