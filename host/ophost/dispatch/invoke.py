"""The eager call: find the plan, run it, and put it on the tape."""

from collections.abc import Sequence
from typing import Any

from ophost.array.ndarray import NDArray
from ophost.contract.abstract_plan import AbstractPlan
from ophost.contract.plan import Plan
from ophost.dispatch.arguments import arrange, extend_key, remember
from ophost.dispatch.destinations import check_destinations, check_overwritable, deliver
from ophost.dispatch.tape import Node
from ophost.errors import DeviceError, blame
from ophost.registry.host import Host
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.context import ABSTRACT, current_context
from ophost.runtime.modes import Modes, this_thread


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
        if type(array) is not NDArray:
            return _invoke_arranged(operator, inputs, params, out)
        key.append(array._spec)
    values = None
    if params:
        runtime = operator.runtime_fields
        if not extend_key(key, params, runtime):
            return _invoke_arranged(operator, inputs, params, out)
        if runtime:
            values = {name: params[name] for name in runtime if name in params}
    if not inputs:
        key.append(current_context())
    plan = operator.host._plans.get(tuple(key)) or _make_plan(operator, inputs, params, absent, key)

    modes = this_thread.modes
    try:
        if modes.recording:
            outputs = _run_recording(operator.host, plan, inputs, out, values, modes)
        elif out is None:
            outputs = plan.forward(inputs, modes.training, False, None, values)[0]
        else:
            destinations = check_destinations(plan, out)
            deliver(
                plan.forward(inputs, modes.training, False, destinations, values)[0], destinations
            )
    except Exception as error:
        blame(error, operator.name, "forward")
        raise
    if out is not None:
        return out
    return outputs[0] if len(outputs) == 1 else outputs


def _run_recording(
    host: Host, plan: Plan, inputs: Sequence[NDArray], out: Any, values: Any, modes: Modes
) -> list[NDArray]:
    parents = []
    for array in inputs[: plan.arguments]:
        parents.append(array._entry)
    wanted = parents if plan.all_differentiable else _differentiable(plan, parents)
    keep = any(wanted) or plan.always_keeps
    if out is not None:
        destinations = check_destinations(plan, out)
        for array in destinations:
            if any(parents) or array._entry:
                check_overwritable(array)
        # What backward needs must survive being overwritten by the result.
        inputs = [x._copy() if keep and _is_among(x, destinations) else x for x in inputs]

    modes.recording = False  # what the operator itself calls is not the caller's to record
    try:
        outputs, kept = plan.forward(inputs, modes.training, keep, None, values)
    finally:
        modes.recording = True

    if out is not None:
        deliver(outputs, destinations)
        outputs = destinations
        for array in outputs:
            array._entry = None
    if any(parents):
        Node(plan, host, kept, parents, wanted, outputs)
    return outputs


def _differentiable(plan: Plan, parents: list[Any]) -> list[Any]:
    return [
        entry if flag else None for entry, flag in zip(parents, plan.differentiable, strict=True)
    ]


def _is_among(array: NDArray, destinations: list[NDArray]) -> bool:
    return any(array._storage is destination._storage for destination in destinations)


def _invoke_arranged(
    operator: ResolvedOperator, args: Sequence[Any], keywords: dict[str, Any], out: Any
) -> Any:
    """A call with NumPy arrays, inputs by name, or parameters by position."""
    try:
        inputs, params, absent, is_plain = arrange(operator, args, keywords)
    except Exception as error:
        blame(error, operator.name, "the arguments")
        raise
    result = invoke(operator, inputs, params, out, absent)
    if not is_plain or out is not None:
        return result
    return [each._data for each in result] if type(result) is list else result._data


def _make_plan(
    operator: ResolvedOperator,
    inputs: Sequence[NDArray],
    params: dict[str, Any],
    absent: tuple[str, ...],
    key: list[Any],
) -> Plan:
    specs = [array._spec for array in inputs]
    contexts = {spec.ctx for spec in specs} or {current_context()}
    try:
        if ABSTRACT in contexts:
            plan: Plan = AbstractPlan(operator.make_plan(params, specs, ABSTRACT, absent))
        elif len(contexts) > 1:
            listed = " and ".join(sorted(map(str, contexts)))
            raise DeviceError(f"the inputs are on {listed}. Move them with as_in_context().")
        else:
            plan = operator.make_plan(params, specs, contexts.pop(), absent)
    except Exception as error:
        blame(error, operator.name, "the set-up (constructor, infer_shape or infer_type)")
        raise
    remember(operator.host._plans, tuple(key), plan)
    return plan
