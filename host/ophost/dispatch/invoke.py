"""The eager call: find the plan, run it, and put it on the tape."""

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

from numpy import ndarray

from ophost.array.ndarray import NDArray, share
from ophost.array.sparse import BaseSparseNDArray
from ophost.array.spec import Spec
from ophost.contract.abstract_plan import AbstractPlan
from ophost.contract.execution import exec_type_of
from ophost.contract.plan import Plan
from ophost.contract.saving import SavedCall
from ophost.contract.tables import bytes_held
from ophost.dispatch.arguments import arrange
from ophost.dispatch.destinations import (
    check_destinations,
    check_overwritable,
    check_recordable,
    deliver,
)
from ophost.dispatch.keys import exact_key, is_plain, quick_key, remember
from ophost.dispatch.tape import Node
from ophost.errors import DeviceError, blame
from ophost.registry.host import Host
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.context import ABSTRACT, Context, current_context
from ophost.runtime.modes import Modes, this_thread

_rewrapped = methodcaller("_rewrapped")


def invoke(
    operator: ResolvedOperator,
    inputs: Sequence[Any],
    params: dict[str, Any],
    out: Any = None,
    absent: tuple[str, ...] = (),
) -> Any:
    """Call an operator. Returns its output, or a list if it has several, or `out`."""
    key: list[Any] = [operator, absent]
    for array in inputs:
        if type(array) is not NDArray and not isinstance(array, BaseSparseNDArray):
            return _invoke_numpy(operator, inputs, params, out)
        key.append(array._spec)
    if params:
        key.append(quick_key(params) if params.keys() <= operator.parameter_names else None)
    found = operator.host._calls.get(tuple(key))
    if found is None:
        found = _look_up(operator, inputs, params, absent, key)
        if found is None:
            return _invoke_arranged(operator, inputs, params, out)
    plan, state, values = found

    modes = this_thread.modes
    try:
        if state is None:
            state = plan.start(values)
        if modes.recording:
            outputs = _run_recording(operator.host, plan, state, inputs, out, modes)
        elif out is None:
            outputs = plan.forward(state, inputs, modes.training, False)
        else:
            destinations = check_destinations(plan, out)
            deliver(plan.forward(state, inputs, modes.training, False, destinations), destinations)
    except Exception as error:
        blame(error, operator.name, "forward")
        raise
    if out is not None:
        return out
    return outputs[0] if len(outputs) == 1 else outputs


def _look_up(
    operator: ResolvedOperator,
    inputs: Sequence[NDArray],
    params: dict[str, Any],
    absent: tuple[str, ...],
    quick: list[Any],
) -> tuple[Plan, Any, dict[str, Any] | None] | None:
    """A call's plan, its state if calls can share one, and its run-time parameters.

    None if there is an array among the parameters, which must be arranged first.
    """
    is_quick = inputs and quick[-1] is not None and is_plain(params.values())
    if not is_quick and any(isinstance(value, (NDArray, ndarray)) for value in params.values()):
        return None
    calls, fixed = operator.host._calls, params.copy()
    values = {name: fixed.pop(name) for name in operator.runtime_fields if name in params}
    # A learning rate changes at every step, so a call is also filed without such values.
    general = (*quick[:-1], quick_key(fixed), *values) if is_quick and values else ()
    similar = calls.get(general)
    try:
        if similar is None:
            specs = [array._spec for array in inputs]
            plan = plan_for(operator, specs, params, absent, current_context())
        else:
            plan = similar[0]
        found = plan, plan.start(values) if plan.is_stateless else None, values
    except Exception as error:
        blame(error, operator.name, "the constructor or the inference")
        raise
    if is_quick:
        remember(calls, tuple(quick), found)
    if general and similar is None and not plan.prop.runtime_sets_storage:
        remember(calls, general, found)
    return found


def _run_recording(
    host: Host, plan: Plan, state: Any, inputs: Sequence[NDArray], out: Any, modes: Modes
) -> list[NDArray]:
    parents = []
    for array in inputs[: plan.arguments]:
        parents.append(array._entry)
    wanted = parents if plan.all_differentiable else _differentiable(plan, parents)
    keep = any(wanted) or plan.always_keeps
    if out is not None:
        destinations = check_destinations(plan, out)
        if any(wanted):
            check_recordable(out)
        for array in destinations:
            if any(parents) or array._entry:
                check_overwritable(array)
        # What backward needs must survive being overwritten by the result.
        inputs = [x._copy() if keep and _is_among(x, destinations) else x for x in inputs]

    modes.recording = False  # what the operator itself calls is not the caller's to record
    try:
        results = plan.forward(state, inputs, modes.training, keep)
    finally:
        modes.recording = True

    saved = SavedCall(plan, state, inputs, results, modes.training) if keep else None
    outputs = results[: plan.visible]
    if not plan.is_stateless:  # it lives on, and must not reach the tape through what it holds
        outputs = [*map(_rewrapped, outputs)]
    if out is not None:
        deliver(outputs, destinations)
        outputs = destinations
        for array in outputs:
            array._entry = None
    if any(parents):
        Node(plan.name, saved, parents, wanted, outputs, host, plan.is_loss)
    return outputs


def _differentiable(plan: Plan, parents: list[Any]) -> list[Any]:
    return [
        entry if flag else None for entry, flag in zip(parents, plan.differentiable, strict=True)
    ]


def _is_among(array: NDArray, destinations: list[NDArray]) -> bool:
    return any(array._storage is destination._storage for destination in destinations)


def _invoke_numpy(
    operator: ResolvedOperator, args: Sequence[Any], params: dict[str, Any], out: Any
) -> Any:
    """The usual call on NumPy arrays, which needs no arranging: all are shared, in their order."""
    inputs = []
    for data in args:
        array = share(data) if type(data) is ndarray else None
        if array is None:
            return _invoke_arranged(operator, args, params, out)
        inputs.append(array)
    for value in params.values():
        if isinstance(value, (NDArray, ndarray)):
            return _invoke_arranged(operator, args, params, out)
    result = invoke(operator, inputs, params, out)
    return _unwrapped(result) if out is None else out


def _unwrapped(result: Any) -> Any:
    if type(result) is list:
        return [*map(_unwrapped, result)]
    return result._data if result._spec.stype == "default" else result


def _invoke_arranged(
    operator: ResolvedOperator, args: Sequence[Any], keywords: dict[str, Any], out: Any
) -> Any:
    """A call with mixed or strided arrays, inputs by name, or parameters by position."""
    try:
        inputs, params, absent, is_numpy, copied = arrange(operator, args, keywords)
    except Exception as error:
        blame(error, operator.name, "the arguments")
        raise
    result = invoke(operator, inputs, params, out, absent)
    for original, copy in copied:
        if copy._storage.version:  # an auxiliary state
            original[...] = copy._data.reshape(original.shape)
    return _unwrapped(result) if is_numpy and out is None else result


def plan_for(
    operator: ResolvedOperator,
    specs: Sequence[Spec],
    params: dict[str, Any],
    absent: tuple[str, ...],
    ctx: Context,
) -> Plan:
    """The plan that a call on such arrays would use. `ctx` serves an operator without inputs."""
    key = (
        operator,
        absent,
        ctx if not specs else None,
        *specs,
        *exact_key(params, operator.runtime_fields),
    )
    plans = operator.host._plans  # this one: adding an observer meanwhile replaces it
    plan: Plan | None = plans.get(key)
    if plan is None:
        contexts = {spec.ctx for spec in specs} or {ctx}
        if ABSTRACT in contexts:
            plan = AbstractPlan(operator.make_plan(params, specs, ABSTRACT, absent))
        elif operator.cls.exec_type == "cross_device_copy":
            from ophost.dispatch.queued import copying_plan  # on demand, as it loads the engine

            plan = copying_plan(operator, specs, params, absent, ctx)
        elif len(contexts) > 1:
            listed = " and ".join(sorted(map(str, contexts)))
            raise DeviceError(f"the inputs are on {listed}. Move them with as_in_context().")
        else:
            plan = _queued_if_async(operator.make_plan(params, specs, contexts.pop(), absent))
        prepared = getattr(plan.inner or plan, "prepared", None)
        plan.table_bytes = bytes_held((plan.prop, prepared))
        if operator.host._allowance.is_exceeded_by(plan.table_bytes):
            plans.clear()
            operator.host._calls.clear()
        plan = operator.host._observers.fit(plan)
        if not plan.prop.runtime_sets_storage:
            remember(plans, key, plan)
    return plan


def _queued_if_async(plan: Plan) -> Plan:
    """An operator on sparse arrays stays inline, as their size is not known in advance."""
    is_dense = all(spec.stype == "default" for spec in plan.in_specs)
    if exec_type_of(plan.prop) != "async" or not is_dense or plan.prop._infers_storage():
        return plan
    from ophost.dispatch.queued import QueuedPlan

    return QueuedPlan(plan, plan.in_specs, is_copy=False)
