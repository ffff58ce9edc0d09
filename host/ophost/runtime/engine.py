"""The dependency engine: a task starts once the earlier ones that it conflicts with have ended."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable

from ophost.errors import EngineError, ReadOnlyError, note_queued
from ophost.runtime.completion import Completion, task_to_complete
from ophost.runtime.modes import ModeScope
from ophost.runtime.tasks import Failure, Task, Variable, current_task, running
from ophost.runtime.unseen import Unseen
from ophost.runtime.workers import Workers

_FORK_PATIENCE = 2.0  # seconds for which a fork waits for arrays that are being written
_EXIT_PATIENCE = 3.0  # and the exit for a callback, while no function is running


class Engine:
    def __init__(self) -> None:
        self._count = 0
        self._is_abandoned = False
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.Lock()
        self._tasks: dict[Task, None] = {}  # the unfinished ones, in order
        self._unseen = Unseen()
        self._workers = Workers(self.lock, self._run, lambda: bool(self._tasks))

    def push(self, task: Task) -> None:
        if parent := current_task():
            task.parent, task.is_nested, parent.has_children = parent, True, True
            # Or a function that pushes itself again would keep all its forebears alive.
            parent.parent = next((each for each in parent.ancestors() if not each.has_ended), None)
        with self.lock:
            if any(variable.is_deleted for variable in task.uses):
                raise EngineError("this variable has been deleted")
            task.number = self._count
            self._count += 1
            try:
                self._link(task)
            except KeyboardInterrupt:  # half a task would hold up its variables for ever
                self._link(task)
                raise

    def _link(self, task: Task) -> None:
        """Queue the task. Doing so twice is harmless."""
        self._tasks[task] = None
        for variable, writes in task.uses.items():
            for earlier in variable.users(writes):
                if earlier is not task:
                    task.needs.add(earlier)
                    earlier.followers[task] = None
            if writes:
                variable.writer = task
                variable.readers.clear()
            else:
                variable.readers.add(task)
            variable.changed()
        if not task.needs:
            self._workers.offer(task)
            self._workers.wake()

    def _run(self, task: Task) -> None:
        with self.lock:
            if failure := self._inherited(task):
                self._end(task, failure)
        function, task.function = task.function, None
        if failure:
            return
        arguments = [self.completion(task)] if task.is_async else []
        try:
            task.context.run(running.set, task)
            with ModeScope(False, False):
                task.context.run(function, *arguments)
        except BaseException as error:
            for completion in arguments:
                completion.settle(error)
            self._end_part(task, error)
        else:
            del function, arguments  # whoever has waited may count on their being freed
            self._end_part(task, None)

    def completion(self, task: Task) -> Completion:
        return Completion(task, functools.partial(self._end_part, task), self._workers.mail.put)

    def _inherited(self, task: Task) -> Failure | None:
        """The failure for which the task is skipped."""
        for variable, writes in task.uses.items():
            failure = variable.failure
            if failure is None or task.ignores_failures:
                continue
            if task.number < failure.seen_before:
                return failure
            if variable.holds_values and not writes:  # news to its pusher, so reported again
                failure = Failure(failure.error)
                self._unseen.add(failure, task.parent)
                return failure
        for variable in task.uses:
            variable.failure = None
        return None

    def _end_part(self, task: Task, error: BaseException | None) -> None:
        with self.lock:
            task.parts_left -= 1
            if task.error is None:
                task.error = error
            if task.parts_left or task not in self._tasks:  # which a fork has emptied
                return
            failure = None
            if task.error is not None:
                note_queued(task.error, "{}:{}".format(*task.origin))
                failure, task.error = Failure(task.error), None
                self._unseen.add(failure, task.parent)
            self._end(task, failure)
            if task.is_async:  # so this may be no worker, which would go on to the next task
                self._workers.wake()

    def _end(self, task: Task, failure: Failure | None) -> None:
        for variable, writes in task.uses.items():
            if writes:
                variable.failure = failure or variable.failure
                variable.written()
        task.has_ended = True
        due = [] if task.needs else [task]
        while due:
            due += self._finish(due.pop())
        for gate, _ in task.waiters:
            gate.release()
        task.waiters.clear()

    def _finish(self, task: Task) -> list[Task]:
        """Pass the turn on. Returns the followers that have used theirs already."""
        task.is_finished = True
        del self._tasks[task]
        for variable in task.uses:
            if variable.writer is task:
                variable.writer = None
            variable.readers.discard(task)
            variable.changed()
        due = []
        for follower in task.followers:
            follower.needs.remove(task)
            if follower.needs:
                continue
            if follower.has_ended:
                due.append(follower)
            else:
                self._workers.offer(follower)
        task.followers.clear()
        return due

    def wait(self, variable: Variable, with_readers: bool = False) -> None:
        """Return when the variable's writers have ended, and if asked its readers too."""
        if not (variable.writer or (with_readers and variable.readers)):
            return
        if task := current_task() or task_to_complete():
            if variable not in task.uses or task.has_children:
                self._wait_inside(task, {variable: with_readers})
            return
        while True:  # those that the tasks push themselves count too
            with self.lock:
                first = self._count
                users = variable.users(with_readers)
            self._join_all(users)
            with self.lock:
                later = (each for each in variable.users(with_readers) if each.number >= first)
                if not any(each.is_nested for each in later):
                    return

    def wait_to_write(self, variable: Variable) -> None:
        task = current_task()
        if task is not None and task.uses.get(variable) is False:
            raise ReadOnlyError("a pushed function changed an array that it has only in `read`")
        self.wait(variable, with_readers=True)

    def check(self, variable: Variable) -> None:
        """Raise the failure that the variable carries."""
        with self.lock:
            failure = variable.failure
            if failure is None:
                return
            self._see(failure)
            if not (variable.holds_values or variable.writer or variable.readers):
                variable.failure = None
        failure.throw()

    def forget_failure(self, variable: Variable) -> None:
        with self.lock:
            variable.failure = None
            variable.changed()

    def _see(self, failure: Failure) -> None:
        failure.seen_before = min(failure.seen_before, self._count)
        self._unseen.discard(failure)

    def wait_for_all(self) -> None:
        """Wait for all work, and raise the first failure that nobody has seen."""
        if not (self._tasks or self._unseen.count):
            return
        if task := current_task() or task_to_complete():
            self._wait_inside(task, None)
        else:
            self._drain()
        with self.lock:
            failures = self._unseen.under(task)
            count = len(failures) if task else self._unseen.count
            for failure in failures:
                self._see(failure)
            if task is None:
                self._unseen = Unseen()
        if count and not failures:
            raise EngineError(f"{count} queued functions failed, among too many to keep")
        if count > 1:
            others = ", ".join(repr(failure.error) for failure in failures[1:4])
            failures[0].error.add_note(f"{count - 1} more failed after it: {others}")
        if failures:
            failures[0].throw()

    def _drain(self) -> None:
        """Wait for what has been pushed and for what that pushes, but not for other threads."""
        last = self._count
        while True:
            with self.lock:
                tasks = [each for each in self._tasks if each.number < last or each.is_nested]
            if not tasks:
                return
            self._join_all(tasks)

    def _join_all(self, tasks: Iterable[Task]) -> None:
        for task in sorted(tasks, key=lambda task: -task.number):  # so most need no sleep
            while not task.is_finished:
                with self.lock:  # one that ran out of turn is finished with those that it needs
                    awaited = task
                    while awaited.has_ended and awaited.needs:
                        awaited = next(iter(awaited.needs))
                self._join(awaited)

    def _join(self, task: Task, waiter: Task | None = None, seconds: float = -1) -> bool:
        """Block until the task has ended. False if it has not, or if `waiter` holds it up."""
        gate = threading.Lock()
        gate.acquire()
        with self.lock:
            if task.has_ended:
                return True
            if waiter is not None and task in waiter.held_up():
                return False
            task.waiters.append((gate, waiter))
        return self.park(gate, seconds)

    def park(self, gate: "threading.Lock", seconds: float = -1) -> bool:
        """Acquire the gate. If this is a worker, another takes its place meanwhile."""
        me, workers = threading.current_thread(), self._workers
        if me not in workers.busy:
            return gate.acquire(timeout=seconds)
        with self.lock:
            workers.parked.add(me)
            workers.keep_one_idle()
            workers.wake()
        is_open = gate.acquire(timeout=seconds)
        with self.lock:
            workers.parked.discard(me)
        return is_open

    def _wait_inside(self, task: Task, uses: dict[Variable, bool] | None) -> None:
        """Wait as if each function ran where it was pushed: for earlier ones, and the task's own.

        One of its own that is queued behind the task is run here, out of turn. That is safe, as
        all that it overtakes is held up by the task too.
        """
        passed = {task, *task.ancestors()}
        while True:
            with self.lock:
                others = [
                    other
                    for other in self._tasks
                    if not (other.has_ended or other in passed)
                    and (uses is None or other.conflicts(uses))
                    and (other.number < task.number or task in other.ancestors())
                ]
            if not others:
                return
            passed.update(others)
            for other in others:
                if not self._join(other, task) and task in other.ancestors():
                    self._run_out_of_turn(other, task)

    def _run_out_of_turn(self, child: Task, task: Task) -> None:
        gate = threading.Lock()
        gate.acquire()
        with self.lock:
            if child.is_started:
                return
            child.is_started = True
            child.waiters.append((gate, task))
        self._wait_inside(child, child.uses)
        self._run(child)
        self.park(gate)

    def before_fork(self) -> None:
        deadline = time.monotonic() + _FORK_PATIENCE
        with self.lock:
            tasks = [t for t in self._tasks if any(v.holds_values and t.uses[v] for v in t.uses)]
        for task in tasks:
            self._join(task, current_task(), max(deadline - time.monotonic(), 0))
        self.lock.acquire()

    def after_fork_in_child(self) -> None:
        """The queue is the parent's: running it here too would repeat its side effects."""
        lost, own = self._tasks, current_task()
        self._reset()
        failure = Failure(EngineError("the process forked while this was still being written"))
        self._see(failure)
        for task in lost:
            for variable, writes in task.uses.items():
                variable.writer, variable.readers = None, set()
                if writes and not (task.has_ended or (own and variable in own.uses)):
                    variable.failure = failure
                variable.changed()
        for task in lost:
            task.has_ended = task.is_finished = True

    def before_exit(self) -> None:
        """Runs while thread pools still take work. A multiprocessing child gets no later chance."""
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():
            self.at_exit()
        else:
            self._finish_queue()

    def at_exit(self) -> None:
        if stuck := self._finish_queue():
            message = "ophost: the function queued at {}:{} never called on_complete"
            print(message.format(*stuck.origin), file=sys.stderr)
        with self.lock:
            failures = self._unseen.under(None)
        for failure in failures:
            print("ophost: nobody waited for queued work that failed:", file=sys.stderr)
            traceback.print_exception(failure.error)

    def _finish_queue(self) -> Task | None:
        """Wait for all work, unless Ctrl-C ended the program. Returns a task that it gave up on."""
        ending = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self._is_abandoned |= isinstance(ending, KeyboardInterrupt)
        while not self._is_abandoned:
            with self.lock:
                state = self._count, len(self._tasks)
                first = next(iter(self._tasks), None)
            if first is None:
                break
            self._is_abandoned = True  # stays so if Ctrl-C ends this wait
            has_ended, self._is_abandoned = self._join(first, None, _EXIT_PATIENCE), False
            is_idle = self._workers.busy <= self._workers.parked
            if not has_ended and is_idle and state == (self._count, len(self._tasks)):
                return first
        return None


ENGINE = Engine()
atexit.register(ENGINE.at_exit)
with contextlib.suppress(RuntimeError):  # the exit has begun
    import concurrent.futures.thread  # noqa: F401  # registers first, so its pools shut down later

    threading._register_atexit(ENGINE.before_exit)  # type: ignore[attr-defined]
os.register_at_fork(
    before=ENGINE.before_fork,
    after_in_parent=lambda: ENGINE.lock.release(),
    after_in_child=ENGINE.after_fork_in_child,
)
