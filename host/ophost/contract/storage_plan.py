"""The plan of a call in which some array is sparse.

Storage inference says what the operator takes, and the plan converts what was given to that. If
anything is still sparse, the operator's sparse kernel runs. Otherwise its dense one does.
"""

import itertools
import math
import sys
import traceback
import warnings
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from ophost.array.ndarray import NDArray
from ophost.array.sparse import RowSparseNDArray, converted
from ophost.array.spec import Spec
from ophost.array.storage import Storage
from ophost.contract.array_plan import ArrayPlan
from ophost.contract.classic_plan import ClassicPlan
from ophost.contract.inference import PartialShape
from ophost.contract.plan import Gradients, Plan
from ophost.contract.sparse_kernels import ArrayKernel, ClassicKernel
from ophost.contract.storage_inference import (
    BackwardTypes,
    ForwardTypes,
    Stypes,
    ask_backward,
    ask_forward,
    is_dense,
)
from ophost.errors import AllocationError, ContractError, StorageFallbackWarning
from ophost.runtime.dtypes import DType
from ophost.runtime.memory import PHYSICAL_BYTES

_AS_IN_THE_DENSE_PLAN = (
    *("always_keeps", "is_stateless", "has_open_state"),
    *("kept_arguments", "kept_outputs", "input_stand_ins", "output_stand_ins"),
)
_PACKAGE = f"{Path(__file__).parents[1]}/"
_stype_of = attrgetter("_spec.stype")
_warned: set[tuple[str, ...]] = set()


class _Backward(NamedTuple):
    """How backward runs, for incoming gradients of some storage types."""

    types: BackwardTypes
    choice: str
    converts: bool  # whether any array that it reads is taken in another type than it has
    specs: list[Spec]  # of the arguments' gradients


def with_storage(dense: Plan, specs: Sequence[Spec]) -> Plan:
    """The plan for inputs of these specs, from the one for dense inputs."""
    plan = StoragePlan(dense, specs)
    # An ArrayOp's plan makes any gradient dense by itself, and the bridges know that plan.
    is_plain = isinstance(dense, ArrayPlan) and plan.choice == "dense"
    if is_plain and plan.backward_types(["default"] * plan.visible)[1] == "dense":
        return dense
    return plan


class StoragePlan(Plan):
    def __init__(self, dense: Plan, specs: Sequence[Spec]) -> None:
        super().__init__(dense.name, dense.prop, specs, dense.ctx)
        vars(self).update({name: getattr(dense, name) for name in _AS_IN_THE_DENSE_PLAN})
        self._dense, self._given = dense, [spec.stype for spec in specs]
        self._types = ask_forward(self.prop, self.names, self._given)
        self._backwards: dict[tuple[str, ...], _Backward] = {}
        self._kernel: Any = None
        if isinstance(dense, ArrayPlan):
            self._kernel = ArrayKernel(dense)
        elif type(dense) is ClassicPlan:
            self._kernel = ClassicKernel(dense)
        else:  # it runs the operator in a way of its own, on dense arrays
            self._types = ForwardTypes(*(["default"] * len(group) for group in self._types))
        #: "dense", "sparse" or "fallback"
        self.choice = _choice(self._given, *self._types)
        self.out_specs = self._stored(dense.out_specs)
        self._converts = self._given != self._types.inputs

    def _stored(self, specs: Sequence[Spec | None]) -> list[Spec | None]:
        pairs = list(zip(specs, self._types.outputs, strict=False))
        if any(spec is None and stype != "default" for spec, stype in pairs):
            raise ContractError("a sparse output needs a shape that does not depend on the values")
        return [spec and spec.stored_as(stype) for spec, stype in pairs]

    def inferred_outputs(self) -> list[tuple[PartialShape, DType]]:
        return self._dense.inferred_outputs()

    def static_specs(self) -> list[Spec | None]:
        return self._stored(self._dense.static_specs())

    def start(self, values: dict[str, Any] | None) -> Any:
        return self._dense.start(values)

    def backward_types(self, out_grads: Stypes) -> tuple[BackwardTypes, str]:
        """The storage types and the choice of kernel, for incoming gradients of these types."""
        return self._backward_for(tuple(out_grads))[:2]

    def _backward_for(self, out_grads: tuple[str, ...]) -> _Backward:
        found = self._backwards.get(out_grads)
        if found is None:
            given = BackwardTypes([*out_grads], self._given, self._types.outputs, [])
            types = ask_backward(self.prop, self.names, *given[:3])
            if self._kernel is None:
                types = BackwardTypes(*(["default"] * len(group) for group in types))
            read, taken = self._read_by_backward(given), self._read_by_backward(types)
            choice = _choice(read, taken) if is_dense(types.in_grads) else "sparse"
            specs = [*map(Spec.stored_as, self.arg_specs, types.in_grads)]
            found = self._backwards[out_grads] = _Backward(types, choice, read != taken, specs)
        return found

    def _read_by_backward(self, types: BackwardTypes) -> Stypes:
        return [
            *types.out_grads,
            *(types.inputs[index] for index, _ in self.kept_arguments),
            *types.inputs[self.arguments :],
            *(types.outputs[index] for index, _ in self.kept_outputs),
        ]

    def forward(
        self,
        state: Any,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        if self.choice == "dense":
            return self._dense.forward(state, inputs, is_train, keep, out, is_lent)
        if self.choice == "sparse" and not self._converts:
            return self._kernel.forward(state, inputs, is_train, keep, out or (), self.out_specs)  # type: ignore[no-any-return]
        arrays, targets = list(inputs), list(out or ())
        if self.choice == "fallback":
            self._check_room()
        elif targets:
            self._fill_updated(arrays, targets)
        if self._converts:
            self._convert_inputs(arrays, self._types.inputs, range(self.arguments), "forward")
        if self.choice == "fallback":
            outputs = self._dense.forward(state, arrays, is_train, keep)
        else:
            outputs = self._kernel.forward(state, arrays, is_train, keep, targets, self.out_specs)
            for index, target in enumerate(targets):
                if out and outputs[index] is target:
                    outputs[index] = out[index]
        self._store_states(arrays, inputs)
        return outputs

    def _fill_updated(self, arrays: list[NDArray], targets: list[NDArray]) -> None:
        """A row-sparse input that is taken dense and updated in place stores all rows for good."""
        for position, array in enumerate(arrays[: self.arguments]):
            if isinstance(array, RowSparseNDArray) and self._types.inputs[position] == "default":
                for index, target in enumerate(targets):
                    if target._storage is array._storage:
                        arrays[position] = targets[index] = array._filled()

    def _check_room(self) -> None:
        made = [spec for spec in self.in_specs if spec.stype != "default"]
        specs = [*made, *filter(None, self.out_specs)]
        needed = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
        if needed > PHYSICAL_BYTES:
            raise AllocationError(
                f"there is no kernel for inputs stored as {', '.join(self._given)}, and dense "
                f"arrays need {needed >> 30} GiB of memory, but this machine has "
                f"{PHYSICAL_BYTES >> 30} GiB. Work on some of the rows at a time."
            )

    def _convert_inputs(
        self, arrays: list[Any], stypes: Stypes, arguments: Sequence[int], step: str
    ) -> None:
        for index in arguments:
            name = self.names.arguments[index]
            arrays[index] = self._as(arrays[index], stypes[index], name, step)
        for index in range(self.arguments, len(arrays)):
            state, stype = arrays[index], stypes[index]
            if isinstance(state, RowSparseNDArray) and stype == "default" and state.writable:
                arrays[index] = state._filled()
            elif state.stype != stype:
                arrays[index] = converted(state, stype)

    def _store_states(self, arrays: Sequence[NDArray], given: Sequence[NDArray]) -> None:
        """Write back the states of which the kernel had a converted copy."""
        for index in range(self.arguments, len(given)):
            array, state = arrays[index], given[index]
            was_filled = state.stype == "row_sparse" and array.stype == "default" and state.writable
            if array is not state and not was_filled and state.writable:
                state._assign(array)

    def _as(self, array: Any, stype: str, name: str, step: str) -> Any:
        if array._spec.stype == stype:
            return array
        if stype != "default":
            return converted(array, stype)._read_only()
        dense = NDArray(array._data, array._spec.stored_as(stype), Storage())
        if not (array.stype == "row_sparse" and array._value.is_full):  # which costs nothing
            self._warn_once(f"{step} has no kernel for a {array.stype} {name}")
        return dense

    def _warn_once(self, cause: str) -> None:
        if (key := (self.name, *self._given)) in _warned:
            return
        message = (
            f"{self.name} falls back to dense copies for inputs stored as "
            f"{', '.join(self._given)}: {cause}. Call tostype('default') first if this is meant."
        )
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        depth = sum(1 for _ in itertools.takewhile(lambda file: file.startswith(_PACKAGE), files))
        warnings.warn(message, StorageFallbackWarning, stacklevel=depth + 1)
        _warned.add(key)

    def backward(
        self,
        state: Any,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        key = tuple(map(_stype_of, out_grads))
        types, choice, converts, specs = self._backward_for(key)
        arrays = inputs
        if converts:
            pairs = zip(out_grads, types.out_grads, strict=True)
            out_grads = [self._as(grad, stype, "gradient", "backward") for grad, stype in pairs]
            arrays, kept = inputs.copy(), [index for index, _ in self.kept_arguments]
            self._convert_inputs(arrays, types.inputs, kept, "backward")
            for index, name in self.kept_outputs:
                outputs[index] = self._as(outputs[index], types.outputs[index], name, "backward")
        if choice == "sparse":
            grads = self._kernel.backward(
                state, out_grads, arrays, outputs, wanted, is_train, specs
            )
        else:
            grads = self._dense.backward(state, out_grads, arrays, outputs, wanted, is_train)
        if converts:
            self._store_states(arrays, inputs)
        return grads  # type: ignore[no-any-return]


def _choice(given: Stypes, *taken: Stypes) -> str:
    return "sparse" if not is_dense(*taken) else "dense" if is_dense(given) else "fallback"
