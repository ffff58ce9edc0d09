"""The failures of queued work that nobody has seen yet."""

import weakref

from ophost.runtime.tasks import Failure, Task

_MOST_HELD = 16


class Unseen:
    """A traceback holds arrays, so a program that never waits must not keep every one.

    The first few are held. A later one lasts while a variable carries it, and is then only counted.
    Call this under the engine's lock.
    """

    def __init__(self) -> None:
        self.count = 0
        # For each, the number of the task that pushed the failed one.
        self._parents: weakref.WeakKeyDictionary[Failure, int | None] = weakref.WeakKeyDictionary()
        self._held: set[Failure] = set()

    def add(self, failure: Failure, parent: Task | None) -> None:
        self.count += 1
        self._parents[failure] = None if parent is None else parent.number
        if len(self._held) < _MOST_HELD:
            self._held.add(failure)
        elif parent is not None and len(parent.failed_children) < _MOST_HELD:
            parent.failed_children += (failure,)

    def discard(self, failure: Failure) -> None:
        if failure in self._parents:
            self.count -= 1
            del self._parents[failure]
            self._held.discard(failure)

    def under(self, task: Task | None) -> list[Failure]:
        """In order, those of the work that the task pushed, or else all that still exist."""
        pairs = self._parents.items()
        return [failure for failure, parent in pairs if task is None or parent == task.number]
