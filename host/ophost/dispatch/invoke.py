"""The eager call: find the plan, run it, and put it on the tape."""

from collections.abc import Sequence
from typing import Any

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec
from ophost.contract.abstract_plan import AbstractPlan
from ophost.contract.plan import Plan
from ophost.contract.saving import SavedCall
from ophost.dispatch.arguments import arrange, extend_key, remember
from ophost.dispatch.destinations import check_destinations, check_overwritable, deliver
from ophost.dispatch.tape import Node
from ophost.errors import DeviceError, blame
from ophost.registry.host import Host
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.context import ABSTRACT, Context, current_context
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
    plan = operator.host._plans.get(tuple(key))
    modes = this_thread.modes
    try:
        plan = plan or _new_plan(operator, [array._spec for array in inputs], params, absent, key)
        state = plan.start(values)
        if modes.recording:
            outputs = _run_recording(operator.host, plan, state, inputs, out, modes)
        elif out is None:
            outputs = plan.forward(state, inputs, modes.training, False)
        else:
            destinations = check_destinations(plan, out)
            deliver(plan.forward(state, inputs, modes.training, False, destinations), destinations)
    except Exception as error:
        blame(error, operator.name, "forward" if plan else "the constructor or the inference")
        raise
    if out is not None:
        return out
    return outputs[0] if len(outputs) == 1 else outputs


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
    outputs = []
    for array in results[: plan.visible]:
        # The operator's state lives on, and must not reach the tape through what it holds.
        outputs.append(array if plan.is_stateless else array._rewrapped())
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


def plan_for(
    operator: ResolvedOperator,
    specs: Sequence[Spec],
    params: dict[str, Any],
    absent: tuple[str, ...],
    ctx: Context,
) -> Plan:
    """The plan that a call on such arrays would use. `ctx` serves an operator without inputs."""
    key: list[Any] = [operator, absent, *specs]
    extend_key(key, params, operator.runtime_fields)
    if not specs:
        key.append(ctx)
    with ctx:
        return operator.host._plans.get(tuple(key)) or _new_plan(
            operator, specs, params, absent, key
        )


def _new_plan(
    operator: ResolvedOperator,
    specs: Sequence[Spec],
    params: dict[str, Any],
    absent: tuple[str, ...],
    key: list[Any],
) -> Plan:
    contexts = {spec.ctx for spec in specs} or {current_context()}
    if ABSTRACT in contexts:
        plan: Plan = AbstractPlan(operator.make_plan(params, specs, ABSTRACT, absent))
    elif len(contexts) > 1:
        listed = " and ".join(sorted(map(str, contexts)))
        raise DeviceError(f"the inputs are on {listed}. Move them with as_in_context().")
    else:
        plan = operator.make_plan(params, specs, contexts.pop(), absent)
    remember(operator.host._plans, tuple(key), plan)
    return plan
