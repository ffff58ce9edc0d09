"""An operator as one host has resolved it: its class, its provider, and the choice of kernel."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ophost.array.spec import Spec
from ophost.contract.array_op import ArrayOp
from ophost.contract.plan import Plan
from ophost.contract.prop import CustomOpProp
from ophost.errors import ContractError, InputError, ParameterError, PluginError
from ophost.registry.declarations import Kernel, Operator, Provider
from ophost.runtime.context import ABSTRACT, Context
from ophost.runtime.dtypes import as_dtype

if TYPE_CHECKING:
    from ophost.registry.host import Host


@dataclass(frozen=True)
class Description:
    """What `Host.describe` tells of an operator. Inputs and outputs are those by default."""

    name: str
    aliases: tuple[str, ...]
    provider: str
    priority: int
    cls: type[CustomOpProp]
    doc: str
    arguments: tuple[str, ...] | None  # None if they depend on a parameter that has no default
    outputs: tuple[str, ...] | None
    parameters: Mapping[str, inspect.Parameter]
    kernels: tuple[Kernel, ...]


def as_prop_class(target: Any) -> type[CustomOpProp]:
    if not (isinstance(target, type) and issubclass(target, CustomOpProp)):
        raise ContractError(f"an operator should be a subclass of CustomOpProp, not {target!r}")
    return target


class ResolvedOperator:
    def __init__(
        self,
        host: "Host",
        declaration: Operator,
        provider: Provider,
        cls: type[CustomOpProp],
        kernels: Sequence[tuple[Kernel, Provider]] = (),
    ) -> None:
        self.host, self.declaration, self.provider, self.cls = host, declaration, provider, cls
        self.name = declaration.name
        self.kernels = sorted(kernels, key=lambda pair: (-pair[0].priority, self.is_own(pair[1])))
        self.parameters = cls._parameters()
        self.parameter_names = frozenset(self.parameters)
        # A classic prop tells these only once it is built.
        self.declared_inputs: tuple[str, ...] = ()
        self.optional_inputs: tuple[str, ...] = ()
        self.runtime_fields: frozenset[str] = frozenset()
        if issubclass(cls, ArrayOp):
            self.declared_inputs = (*cls.arguments, *cls.auxiliary_states)
            self.optional_inputs = cls.optional_arguments
            self.runtime_fields = frozenset(n for n, f in cls.fields().items() if f.param.runtime)
        self._kernel_classes: dict[int, type[CustomOpProp]] = {}

    def is_own(self, provider: Provider) -> bool:
        """Whether it is the operator's package, whose kernels give way to others' at a tie."""
        return str(provider) == str(self.provider)

    def build_prop(
        self,
        params: Mapping[str, Any],
        count: int,
        absent: tuple[str, ...] = (),
        kernel: tuple[Kernel, Provider] | None = None,
    ) -> CustomOpProp:
        cls = self.cls if kernel is None else self._kernel_class(*kernel)
        # `bias=None` leaves an input out, and is no parameter.
        given = {k: v for k, v in params.items() if v is not None or k not in self.declared_inputs}
        for name in given.keys() & self.declared_inputs:
            raise InputError(f"{name} should be an array, but is a {type(given[name]).__name__}")
        return cls._build(given, count, absent)

    def make_plan(
        self,
        params: Mapping[str, Any],
        specs: Sequence[Spec],
        ctx: Context,
        absent: tuple[str, ...] = (),
    ) -> Plan:
        if not ctx.is_cpu:
            from ophost.registry.placement import plan_on_device

            return plan_on_device(self, params, specs, ctx, absent)
        prop = self.build_prop(params, len(specs), absent)
        chosen = self._choose(prop, specs, ctx) if self.kernels else None
        if chosen:
            prop = self.build_prop(params, len(specs), absent, chosen)
        plan = _plan_with_storage(self.name, prop, specs, ctx)
        plan.plugin = str(chosen[1] if chosen else self.provider)
        plan.kernel = chosen[0].label if chosen else None
        return plan

    def fitting_kernels(
        self, prop: CustomOpProp, specs: Sequence[Spec], ctx: Context
    ) -> list[tuple[Kernel, Provider]]:
        """The kernels that could serve this call, best first."""
        fitting = [pair for pair in self.kernels if kernel_fits(pair[0], prop, specs, ctx)]
        return [pair for pair in fitting if pair[0].stypes and pair[0].priority >= 0] or fitting

    def _choose(
        self, prop: CustomOpProp, specs: Sequence[Spec], ctx: Context
    ) -> tuple[Kernel, Provider] | None:
        fitting = [pair for pair in self.fitting_kernels(prop, specs, ctx) if pair[0].priority >= 0]
        for kernel, provider in fitting[1:]:
            best, best_provider = fitting[0]
            is_rival = provider != best_provider and not self.is_own(provider)
            if kernel.priority == best.priority and is_rival:
                raise PluginError(
                    f"'{best_provider}' and '{provider}' both provide a kernel for this call. "
                    "Give one a higher priority, or block one."
                )
        return fitting[0] if fitting else None

    def _kernel_class(self, kernel: Kernel, provider: Provider) -> type[CustomOpProp]:
        """The operator's class with the kernel's methods in front, so `super()` is the original."""
        if id(kernel) not in self._kernel_classes:
            target = self.host._import(kernel.target, provider, f"the kernel {kernel.label!r}")
            if not isinstance(target, type):
                method = "forward" if issubclass(self.cls, ArrayOp) else "create_operator"
                target = type(kernel.label, (), {method: target})
            if not issubclass(target, self.cls):
                target = type(target.__name__, (target, self.cls), {})
            self._kernel_classes[id(kernel)] = target
        return self._kernel_classes[id(kernel)]

    def describe(self) -> Description:
        cls, parameters = self.cls, self.parameters
        arguments = self.declared_inputs or None
        outputs = None
        if all(parameter.default is not parameter.empty for parameter in parameters.values()):
            with contextlib.suppress(ParameterError):  # the defaults alone may not be a valid call
                prop = cls._build({}, len(arguments or ()))
                arguments = arguments or (*prop.list_arguments(), *prop.list_auxiliary_states())
                outputs = tuple(prop.list_outputs()[: prop._visible_outputs()])
        return Description(
            name=self.name,
            aliases=tuple(self.declaration.aliases),
            provider=str(self.provider),
            priority=self.declaration.priority,
            cls=cls,
            doc=inspect.cleandoc(cls.__doc__ or ""),
            arguments=arguments,
            outputs=outputs,
            parameters=parameters,
            kernels=tuple(kernel for kernel, _ in self.kernels),
        )


def _plan_with_storage(name: str, prop: CustomOpProp, specs: Sequence[Spec], ctx: Context) -> Plan:
    dense_specs = [spec.stored_as("default") for spec in specs]
    plan = prop._plan(name, dense_specs, ctx)
    if ctx is ABSTRACT or (dense_specs == list(specs) and not prop._infers_storage()):
        return plan
    if plan.takes_any_storage:
        return prop._plan(name, specs, ctx)
    from ophost.contract.storage_plan import with_storage

    return with_storage(plan, specs)


def kernel_fits(kernel: Kernel, prop: CustomOpProp, specs: Sequence[Spec], ctx: Context) -> bool:
    if kernel.device != ctx.device_type:
        return False
    if kernel.dtypes is not None and specs and specs[0].dtype not in map(as_dtype, kernel.dtypes):
        return False
    if kernel.stypes and not any(spec.stype in kernel.stypes for spec in specs):
        return False
    layout = getattr(prop, "layout", None) or prop.kwargs.get("layout")
    if kernel.layout is not None and kernel.layout != layout:
        return False
    return kernel.when is None or kernel.when(prop, [spec.shape for spec in specs])
