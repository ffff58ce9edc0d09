"""Keep an array for a backward pass, and find out then if it has been overwritten."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray
from ophost.array.storage import Storage
from ophost.contract.plan import Gradients, Plan
from ophost.errors import GradientError

Guard = tuple[Storage, int, str]


def save(array: NDArray, name: str, guards: list[Guard]) -> NDArray:
    """`array` itself, now guarded; or a read-only copy, if it could be changed unseen."""
    storage = array._storage
    if storage.exposed:
        return array._copy()._read_only()
    storage.saved = True
    guards.append((storage, storage.version, name))
    return array


def save_attributes(holder: object, arrays: Sequence[NDArray], guards: list[Guard]) -> None:
    """Guard those of a call's `arrays` that forward has put on `self`, alone or in a collection."""
    storages = [array._storage for array in arrays]
    attributes = vars(holder)
    for name, value in list(attributes.items()):
        if isinstance(value, np.ndarray):
            # `np.asarray(x)` is a read-only view, whose changes could not be noticed.
            if not value.flags.writeable and any(
                np.may_share_memory(value, array._data) for array in arrays
            ):
                attributes[name] = value.copy()
            continue
        members = value.values() if isinstance(value, dict) else value
        for member in members if isinstance(value, (list, tuple, dict)) else (value,):
            if isinstance(member, NDArray) and member._storage in storages:
                saved = save(member, f"self.{name}", guards)
                if not member.writable:  # so the wrapper is forward's own, and not the caller's
                    if member.stype == "default":
                        member._data = saved._data
                    member._storage = saved._storage


def check_intact(guards: list[Guard]) -> None:
    for storage, version, name in guards:
        if storage.version != version or (storage.lent and storage.changed_by_borrower()):
            raise GradientError(
                f"backward needs {name}, which was overwritten after forward. "
                "Change a copy() of it, or change it after backward."
            )


class SavedCall:
    """One call of a plan that has run forward, holding just what its backward pass declared."""

    __slots__ = ("_guards", "_inputs", "_is_train", "_outputs", "_plan", "_state")

    def __init__(
        self,
        plan: Plan,
        state: Any,
        inputs: Sequence[NDArray],
        outputs: Sequence[NDArray],
        is_train: bool,
    ) -> None:
        self._plan, self._state, self._is_train = plan, state, is_train
        self._guards: list[Guard] = []
        self._inputs, self._outputs = plan.input_stand_ins.copy(), plan.output_stand_ins.copy()
        for index, name in plan.kept_arguments:
            self._inputs[index] = save(inputs[index]._read_only(), name, self._guards)
        for index, name in plan.kept_outputs:
            self._outputs[index] = save(outputs[index]._read_only(), name, self._guards)
        if plan.has_open_state and state.__dict__:
            save_attributes(state, [*inputs[: plan.arguments], *outputs], self._guards)
        if plan._has_states:  # which are meant to change, so are not guarded
            self._inputs[plan.arguments :] = [x._rewrapped() for x in inputs[plan.arguments :]]

    def __call__(self, out_grads: list[NDArray], wanted: Sequence[Any]) -> Gradients:
        check_intact(self._guards)
        inputs, outputs = self._inputs.copy(), self._outputs.copy()
        return self._plan.backward(self._state, out_grads, inputs, outputs, wanted, self._is_train)
