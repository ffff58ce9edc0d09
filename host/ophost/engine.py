"""Run functions in the background, in the order that the things they read and write require.

>>> from ophost import engine
>>> log, variable = [], engine.new_variable()
>>> for step in range(3):
...     engine.push(lambda step=step: log.append(step), write=[variable])
>>> engine.wait_for_var(variable)
>>> log
[0, 1, 2]
"""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from ophost.array.ndarray import NDArray
from ophost.array.waiting import variable_of
from ophost.errors import InputError, ParameterError
from ophost.runtime.blocking import call_to_end
from ophost.runtime.completion import Completion
from ophost.runtime.engine import ENGINE
from ophost.runtime.tasks import PROPERTIES, Task, Variable, rank_of

__all__ = [
    "Completion",
    "Variable",
    "bulk",
    "delete_variable",
    "new_variable",
    "push",
    "push_async",
    "set_bulk_size",
    "wait_for_all",
    "wait_for_var",
]

Property = Literal["normal", "copy", "prioritized", "async", "delete"]
Uses = Variable | NDArray | Iterable[Variable | NDArray]

_bulk_size = 0


def new_variable() -> Variable:
    """A token for something that pushed functions share. An NDArray is its own."""
    return Variable()


def push(
    fn: Callable[[], object],
    read: Uses = (),
    write: Uses = (),
    priority: int = 0,
    prop: Property = "normal",
) -> None:
    """Have another thread call `fn()`, which may be an `async def`, and return at once.

    It runs after the earlier writers of `read`, and all earlier users of `write`. Among functions
    that are free to run, a higher priority starts first.
    """
    _push(fn, read, write, priority, prop, is_async=False)


def push_async(
    fn: Callable[[Completion], object],
    read: Uses = (),
    write: Uses = (),
    priority: int = 0,
    prop: Property = "normal",
) -> None:
    """As `push`, but `fn(on_complete)` keeps its variables until `on_complete()` is called."""
    _push(fn, read, write, priority, prop, is_async=True)


def wait_for_var(variable: Variable | NDArray) -> None:
    """Wait for all that reads or writes the variable. Raises the exception of a writer."""
    own = _variable(variable)
    ENGINE.wait(own, with_readers=True)
    ENGINE.check(own)


def wait_for_all() -> None:
    """Wait for all queued work. Raises the first exception that nobody has seen."""
    ENGINE.wait_for_all()


def delete_variable(variable: Variable, fn: Callable[[], object] | None = None) -> None:
    """Refuse further pushes on the variable, and call `fn()` after its users, even failed ones."""
    if type(variable) is not Variable:
        raise InputError(f"only a variable from new_variable can be deleted, not {variable!r:.80}")
    push((lambda: None) if fn is None else fn, write=variable, prop="delete")
    variable.is_deleted = True


def set_bulk_size(size: int) -> int:
    """Returns the previous size. It changes nothing, as ordinary calls are never queued."""
    global _bulk_size
    if not isinstance(size, numbers.Integral):
        raise ParameterError(f"the bulk size should be an integer, but is {size!r}")
    previous, _bulk_size = _bulk_size, int(size)
    return previous


@contextlib.contextmanager
def bulk(size: int) -> Iterator[None]:
    """`set_bulk_size` for a `with` block."""
    previous = set_bulk_size(size)
    try:
        yield
    finally:
        set_bulk_size(previous)


def _push(fn: Any, read: Uses, write: Uses, priority: Any, prop: str, is_async: bool) -> None:
    if not callable(fn):
        raise InputError(f"fn should be a function, but is a {type(fn).__name__}")
    if not isinstance(prop, str) or prop not in PROPERTIES:
        raise ParameterError(f"prop should be one of {', '.join(PROPERTIES)}, but is {prop!r}")
    if not isinstance(priority, (int, numbers.Integral)):
        raise ParameterError(f"priority should be an integer, but is {priority!r}")
    uses = dict.fromkeys(_variables(read), False) | dict.fromkeys(_variables(write), True)
    function, rank = functools.partial(call_to_end, fn), rank_of(prop, int(priority))
    ENGINE.push(Task(function, uses, rank, is_async, prop == "delete"))


def _variables(uses: Any) -> list[Variable]:
    is_one = isinstance(uses, NDArray) or not isinstance(uses, (list, tuple, Iterable))
    return [_variable(each) for each in ([uses] if is_one else uses)]


def _variable(item: Any) -> Variable:
    if isinstance(item, Variable):
        return item
    if isinstance(item, NDArray):
        return variable_of(item)
    raise InputError(
        f"the engine tracks NDArrays and variables, not a {type(item).__name__}. "
        "Let engine.new_variable() stand for it."
    )
