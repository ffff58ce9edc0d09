"""Find state that passes from one call to another: on a class, on a prop or in a module."""

import contextlib
import functools
import sys
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray
from ophost.dispatch.invoke import plan_for
from ophost.runtime.context import CPU
from ophost.testing.subject import Result, Subject

_REMEDY = "Keep what backward needs on the CustomOp, or in one of an ArrayOp's `hidden_outputs`"


def check_leaks(subject: Subject, result: Result) -> None:
    other = subject.on([_shuffled(subject, index) for index in range(len(subject.inputs))])
    cause = functools.partial(_cause, subject, other)
    subject.expect_same("on a second call", subject.train(), result, cause, exact=True)
    interrupted = subject.train(between=lambda: _try(other))
    how = "with another call between forward and backward"
    subject.expect_same(how, interrupted, result, cause, exact=True)
    subject.expect_same("after a call on other values", subject.train(), result, cause, exact=True)
    used, fresh = _try(other), _try(other.with_kernels(other.operator.kernels))
    if used and fresh:
        other.expect_same("on other values, against a new prop", used, fresh, cause, exact=True)


def _shuffled(subject: Subject, index: int) -> Any:
    """Other values of the same kind. Ids and boxes stay valid, as whole rows change places."""
    values = subject.inputs[index]
    if index not in subject.varied or subject.holds_indices(index):
        return np.roll(values, 1, axis=0)
    return np.roll(values, 1) * values.dtype.type(0.875)


def _try(subject: Subject) -> Result | None:
    """Made-up values need not be a valid call."""
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        return subject.train()
    return None


def _cause(subject: Subject, other: Subject) -> str:
    """Name the variables that a call changes."""
    _try(subject)
    before = _shared_state(subject)
    _try(other)
    changed = [name for name, now in _shared_state(subject).items() if now != before.get(name)]
    if "np.random" in changed:
        return "it draws from np.random, which the host cannot seed. Use `call.rng` or `nd.random`"
    where = f"in {', '.join(changed)}" if changed else "on a class, on the prop or in a module"
    return f"state leaks between calls, {where}. {_REMEDY}"


def _shared_state(subject: Subject) -> dict[str, str]:
    plan = plan_for(subject.operator, subject.plan.in_specs, dict(subject.sample.params), (), CPU)
    holders: list[tuple[str, object]] = [("the prop's ", plan.prop)]
    for cls in (subject.operator.cls, type(plan.start(None))):
        holders += [(f"{cls.__name__}.", cls), ("the global ", sys.modules.get(cls.__module__))]
    state = {
        prefix + name: _digest(value)
        for prefix, holder in holders
        for name, value in list(getattr(holder, "__dict__", {}).items())
        if not name.startswith("__")
    }
    return state | {"np.random": _digest(np.random.get_state())}


def _digest(value: Any, depth: int = 2) -> str:
    if isinstance(value, NDArray | np.ndarray):
        return str(hash(np.asarray(getattr(value, "_data", value)).tobytes()))
    if isinstance(value, dict | list | tuple) and depth:
        members = value.values() if isinstance(value, dict) else value
        return str([_digest(member, depth - 1) for member in members])
    return repr(value)
