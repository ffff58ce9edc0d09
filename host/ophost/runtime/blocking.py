"""Run a coroutine function, or a function with a callback, to its end on the calling thread."""

import contextvars
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ophost.errors import ContractError
from ophost.runtime.completion import Completion
from ophost.runtime.engine import ENGINE
from ophost.runtime.tasks import current_task


def call_to_end(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Each coroutine gets a loop to itself, so one that blocks holds up no other."""
    result = function(*arguments, **options)
    if not inspect.iscoroutine(result):
        return result
    import asyncio  # slow to import, as is the pool
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a thread can run only one
        with ThreadPoolExecutor(1) as other:
            return other.submit(contextvars.copy_context().run, asyncio.run, result).result()
    return asyncio.run(result)


class ResultCompletion(Completion):
    """An operator's `on_complete`. Call it once, with the results or with an exception."""

    def __init__(self, finish: Callable[[BaseException | None], None], results: list[Any]) -> None:
        super().__init__(current_task(), finish, lambda errand: errand())
        self._results = results

    def __call__(self, result: Any = None, error: BaseException | None = None) -> None:  # type: ignore[override]
        if isinstance(result, BaseException):
            result, error = None, result
        if not self._unused:
            raise ContractError("on_complete was called after the work had ended")
        self._results.append(result)
        super().__call__(error)


def await_callback(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """What the function gives to its `on_complete`, or else what it returns."""
    results: list[Any] = []
    errors: list[Any] = []
    gate = threading.Lock()
    gate.acquire()

    def finish(error: BaseException | None) -> None:
        errors.append(error)
        gate.release()

    # Nothing here may hold the callback, or the operator's dropping it would go unnoticed.
    returned = call_to_end(
        function, *arguments, **options, on_complete=ResultCompletion(finish, results)
    )
    ENGINE.park(gate)
    if errors[0] is not None:
        raise errors.pop()
    return returned if not results or results[0] is None else results.pop()
