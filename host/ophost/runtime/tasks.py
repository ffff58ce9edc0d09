"""What the engine orders: variables, the tasks that use them, and the failures that they carry."""

import contextvars
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


# Of equal priorities, those start first that free memory or will mostly wait.
PROPERTIES = {"prioritized": 0, "delete": 1, "copy": 2, "async": 2, "normal": 3}


def rank_of(prop: str, priority: int = 0) -> tuple[int, ...]:
    """Of the tasks that are free to run, the one of the lowest rank starts first."""
    return prop != "prioritized", -priority, PROPERTIES[prop]


_NORMAL = rank_of("normal")


class Failure:
    """An exception of queued work, on its way to whoever waits."""

    def __init__(self, error: BaseException) -> None:
        self.error, self._traceback = error, error.__traceback__
        #: The number of the first task that was pushed after someone had seen it.
        self.seen_before: float = math.inf

    def throw(self) -> NoReturn:
        # From where it first stood, or the traceback would grow with each waiter.
        raise self.error.with_traceback(self._traceback)


class Variable:
    """Stands for anything that pushed functions share. `engine.new_variable` makes one."""

    #: A failure leaves it unfit to read until it has been written again.
    holds_values = False

    def __init__(self) -> None:
        self.writer: Task | None = None  # the last one pushed, until it has finished
        self.readers: set[Task] = set()  # the unfinished ones pushed after that
        self.failure: Failure | None = None
        self.is_deleted = False

    def users(self, with_readers: bool) -> list["Task"]:
        """The tasks to wait for. Each earlier one is done by the time that these are."""
        writers = [self.writer] if self.writer else []
        return [*writers, *self.readers] if with_readers else writers

    # The engine calls these two under its lock.

    def changed(self) -> None:
        """Its users or its failure may be other than they were."""

    def written(self) -> None:
        """A writer has ended."""


class Task:
    """One pushed function. `uses` tells for each of its variables whether it is written."""

    number = 0  # its place among all pushes
    parent: "Task | None" = None  # the task that pushed it
    is_nested = False  # it had a parent, which `parent` forgets in time
    has_children = False
    failed_children: tuple[Failure, ...] = ()  # held for its own waits
    is_started = False
    has_ended = False  # its function has, which a parent that waits can make happen out of turn
    is_finished = False  # it has ended, and its turn has come
    error: BaseException | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        uses: dict[Variable, bool],
        rank: tuple[int, ...] = _NORMAL,
        is_async: bool = False,
        ignores_failures: bool = False,
    ) -> None:
        self.function: Any = function
        self.uses, self.rank = uses, rank
        self.is_async, self.ignores_failures = is_async, ignores_failures
        self.parts_left = 1 + is_async  # the function's return, and its callback
        self.context = contextvars.copy_context()  # so the pusher's host is current
        self.thread = threading.get_ident()
        self.needs: set[Task] = set()
        self.followers: dict[Task, None] = {}
        #: For each blocked thread, the lock that wakes it and the task that it is running.
        self.waiters: list[tuple[Any, Task | None]] = []
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        self.origin = frame.f_code.co_filename, frame.f_lineno

    def conflicts(self, uses: dict[Variable, bool]) -> bool:
        own = self.uses
        return any(each in own and (writes or own[each]) for each, writes in uses.items())

    def ancestors(self) -> Iterator["Task"]:
        task = self.parent
        while task is not None:
            yield task
            task = task.parent

    def held_up(self) -> set["Task"]:
        """This task, and all that cannot start or go on until it has ended."""
        found, stack = {self}, [self]
        while stack:
            task = stack.pop()
            blocked = {*task.followers, *(each for _, each in task.waiters if each)} - found
            found |= blocked
            stack += blocked
        return found


running: contextvars.ContextVar[Task | None] = contextvars.ContextVar("task", default=None)


def current_task() -> Task | None:
    task = running.get()
    return None if task is None or task.has_ended else task
