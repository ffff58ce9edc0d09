"""Find the elements that an operator leaves unwritten, by starting its buffers out dirty."""

import functools
from typing import Any

import numpy as np

from ophost import autograd
from ophost.array.ndarray import NDArray
from ophost.contract.array_plan import ArrayPlan
from ophost.contract.classic_plan import ClassicPlan
from ophost.contract.plan import Plan
from ophost.contract.saving import SavedCall
from ophost.runtime.context import Allocator
from ophost.runtime.dtypes import Array
from ophost.testing.subject import Subject, first_difference, same_random_numbers, upload


class _Watched(NDArray):
    """An output that reports an array which is broadcast into it."""

    __slots__ = ("_subject",)

    def __init__(self, array: NDArray, subject: Subject) -> None:
        super().__init__(array._data, array._spec, array._storage)
        self._subject = subject

    def _assign(self, value: Any, index: Any = ...) -> None:
        super()._assign(value, index)
        shape = value.shape if isinstance(value, NDArray) else np.shape(value)
        if index is ... and 1 < np.prod(shape) < self.size:
            self._subject.warn_of_broadcast(f"values of shape {shape} fill an output {self.shape}")


def check_writes(subject: Subject) -> None:
    plan = subject.plan
    if isinstance(plan, ArrayPlan) and not plan.prop.writes_everything:
        return  # it may rely on the zeros
    gradients = [f"the gradient of {name}" for name in subject.names.arguments]
    names = [*subject.names.outputs[: plan.visible], *gradients]
    for train in (True, False):
        runs = [_run_dirty(subject, dirt, train) for dirt in (0, 113)]
        if found := _first_unlike(names, *runs):
            if _first_unlike(names, runs[0], _run_dirty(subject, 0, train)):
                return  # it differs from run to run anyway, which another check explains
            raise subject.failure(
                f"{found[0]} is not written at {found[1]}, or is added to, with is_train={train}",
                "a loop or a slice stops short, a branch assigns nothing, or `+=` expects zeros",
            )


def _first_unlike(
    names: list[str], ours: list[Array | None], theirs: list[Array | None]
) -> tuple[str, tuple[int, ...]] | None:
    for name, one, other in zip(names, ours, theirs, strict=False):
        if one is None or other is None or one.shape != other.shape:
            continue
        if at := first_difference(one, other, 0):
            return name, at
    return None


def _run_dirty(subject: Subject, dirt: int, train: bool) -> list[Array | None]:
    plan = subject.new_plan()
    _soil(plan, subject, dirt)
    wanted = [train and index in subject.varied for index in range(plan.arguments)]
    with same_random_numbers(), autograd.pause(train):
        inputs, state = upload(subject.inputs), plan.start(None)
        results = plan.forward(state, inputs, train, any(wanted))
        outputs = results[: plan.visible]
        heads = [head._read_only() for head in upload(subject.heads(outputs))]
        grads = SavedCall(plan, state, inputs, results, train)(heads, wanted) if any(wanted) else []
    return [None if array is None else array.asnumpy() for array in (*outputs, *grads)]


def _soil(plan: Plan, subject: Subject, dirt: int) -> None:
    if isinstance(plan, ArrayPlan):
        plan.new_output[:] = [a and functools.partial(_filled, a, dirt) for a in plan.new_output]
        plan.new_gradient = [functools.partial(_filled, a, dirt) for a in plan.new_gradient]
    elif isinstance(plan, ClassicPlan):
        clean, plan.only_output = plan.new_outputs, None

        def new_outputs() -> list[NDArray]:
            outputs = clean()
            for array in outputs:
                array._data.fill(dirt)
            return [_Watched(y, subject) if type(y) is NDArray else y for y in outputs]

        plan.new_outputs = new_outputs  # type: ignore[method-assign]


def _filled(allocate: Allocator, dirt: int) -> Array:
    array = allocate()
    array.fill(dirt)
    return array
