"""Choose how an operator runs when its arrays are not on the CPU."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ophost.array.spec import Spec, spec_of
from ophost.contract.array_op import ArrayOp
from ophost.contract.device_plan import DeviceArrayPlan, FallbackPlan
from ophost.contract.plan import Plan
from ophost.errors import DeviceFallbackWarning
from ophost.registry.declarations import Provider
from ophost.runtime.context import CPU, Context

if TYPE_CHECKING:
    from ophost.registry.resolved import ResolvedOperator

_ANY_DEVICE = Context("*")
_warned: weakref.WeakKeyDictionary[object, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


def plan_on_device(
    operator: "ResolvedOperator",
    params: Mapping[str, Any],
    specs: Sequence[Spec],
    ctx: Context,
    absent: tuple[str, ...],
) -> Plan:
    """By the device's own kernel, by code for any device, or else by the CPU."""
    device = ctx.device
    prop = operator.build_prop(params, len(specs), absent)
    kernel = operator._choose(prop, specs, ctx) or operator._choose(prop, specs, _ANY_DEVICE)
    if kernel is None and (general := device.kernel_for(prop)):
        kernel = general, Provider(type(device).__name__)
    if kernel:
        prop = operator.build_prop(params, len(specs), absent, kernel)
    # Classic operators, and those made of others, work on NDArrays wherever they are.
    takes_raw_arrays = isinstance(prop, ArrayOp) and type(prop)._plan is ArrayOp._plan
    if isinstance(prop, ArrayOp) and takes_raw_arrays and not (kernel or prop.any_device):
        on_cpu = [spec_of(spec.shape, spec.dtype, CPU) for spec in specs]
        fallback = FallbackPlan(operator.make_plan(params, on_cpu, CPU, absent), specs, ctx)
        _warn_once(operator, ctx)
        return fallback

    def inside(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **options: Any) -> Any:
            with ctx, device.active():  # as in MXNet, the arrays that it makes are on the device
                return function(*args, **options)

        return wrapper

    plan: Plan = (
        inside(DeviceArrayPlan)(operator.name, prop, specs, ctx)
        if takes_raw_arrays
        else inside(prop._plan)(operator.name, specs, ctx)
    )
    plan.plugin = str(kernel[1] if kernel else operator.provider)
    plan.kernel = kernel[0].label if kernel else None
    for method in ("start", "forward", "backward"):
        setattr(plan, method, inside(getattr(plan, method)))
    return plan


def _warn_once(operator: "ResolvedOperator", ctx: Context) -> None:
    key, warned = (operator.name, ctx.device_type), _warned.setdefault(operator.host, set())
    if key not in warned:
        warnings.warn(
            f"{operator.name} has no kernel for this call on {ctx}, so it runs on the CPU, "
            "with copies both ways",
            DeviceFallbackWarning,
            stacklevel=1,
        )
        warned.add(key)
