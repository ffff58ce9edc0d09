"""The describing half of MXNet's contract."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ophost.array.spec import Spec
from ophost.contract.classic_plan import ClassicPlan
from ophost.contract.custom_op import CustomOp
from ophost.contract.params import as_text, unknown_parameter
from ophost.contract.plan import Plan
from ophost.contract.quantized_form import FoldedForm, QuantizedForm
from ophost.contract.sample import Sample
from ophost.errors import ContractError, ParameterError
from ophost.runtime.context import Context
from ophost.runtime.dtypes import Shape

if TYPE_CHECKING:
    from numpy.random import Generator

_TOP_GRAD = ("need_top_grad", "needTopGrad", "need_top_grad_")
_SPELLINGS = (
    ("list_arguments", "listArguments"),
    ("list_outputs", "listOutputs"),
    ("list_auxiliary_states", "listAuxiliaryStates"),
    ("infer_shape", "inferShape"),
    ("infer_type", "inferType"),
    ("infer_storage_type", "inferStorageType"),
    ("infer_storage_type_backward", "inferStorageTypeBackward"),
    ("declare_backward_dependency", "declareBackwardDependency"),
    ("create_operator", "createOperator"),
    _TOP_GRAD,
)


def _give_all_spellings(cls: type) -> None:
    """Make each spelling name the nearest definition of any, so `super()` works by either."""
    for names in _SPELLINGS:
        owner = next(base for base in cls.__mro__ if vars(base).keys() & names)
        if owner is not cls and issubclass(owner, CustomOpProp):
            continue
        first, *others = (name for name in names if name in vars(owner))
        if others:
            raise ContractError(f"{owner.__name__} defines both {first} and {others[0]}. Keep one.")
        for name in names:
            setattr(cls, name, vars(owner)[first])


class CustomOpProp:
    """Describes an operator: its inputs, outputs, shapes and dtypes. Makes its `CustomOp`.

    Each method has a camelCase spelling too (`inferShape`); override or call either. The
    constructor gets the call's parameters as text, and `kwargs` holds the same.
    """

    kwargs: dict[str, str]
    #: False for a loss, whose backward reads no incoming gradient.
    need_top_grad: bool = True
    needTopGrad: bool = True
    need_top_grad_: bool = True
    #: The inputs whose gradient is zero by definition.
    non_differentiable: ClassVar[tuple[str, ...]] = ()
    #: All inputs and outputs have one shape, so that in a graph any of them tells the others'.
    same_shape: ClassVar[bool] = False
    #: "sync", "async", "cross_device_copy" or "subgraph". If None, the methods tell: see
    #: `execution.py`.
    exec_type: ClassVar[str | None] = None
    #: Storage inference reads a run-time field, so each value of it needs a plan of its own.
    runtime_sets_storage: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _give_all_spellings(cls)

    def __new__(cls, /, *args: Any, **params: Any) -> Self:
        # Not in __init__, which many subclasses never call.
        prop = super().__new__(cls)
        vars(prop)["kwargs"] = {name: as_text(value) for name, value in params.items()}
        return prop

    def __init__(self, need_top_grad: bool | None = None, *, needTopGrad: bool | None = None):
        given = needTopGrad if need_top_grad is None else need_top_grad
        if given is not None:
            self.need_top_grad = given

    def __setattr__(self, name: str, value: Any) -> None:
        for spelling in _TOP_GRAD if name in _TOP_GRAD else (name,):
            super().__setattr__(spelling, value)

    def list_arguments(self) -> list[str]:
        """The names of the inputs."""
        return ["data"]

    def list_outputs(self) -> list[str]:
        """The names of the outputs."""
        return ["output"]

    def list_auxiliary_states(self) -> list[str]:
        """The names of the arrays that the operator updates in place. They follow the inputs."""
        return []

    def infer_shape(self, in_shape: Any) -> Any:
        """The shapes of the inputs, of the outputs and (optionally) of the auxiliary states.

        An extent of an output that depends on the values is `None` or -1.
        """
        return in_shape, [in_shape[0]] * len(self.list_outputs()), []

    def refine_shapes(self, in_shape: list[Any], out_shape: list[Any]) -> Any:
        """Optionally, for graphs: what else follows from partly known shapes, either way.

        An unknown extent or shape is `None`. Returns a shape or `None` for each input and for each
        output, in two lists, which the host merges with what it knows; or just `None`.
        """
        known = [shape for shape in (*in_shape, *out_shape) if shape is not None]
        if not self.same_shape or len({len(shape) for shape in known}) != 1:
            return None
        axes = zip(*known, strict=True)
        shape = tuple(next((n for n in extents if n is not None), None) for extents in axes)
        return [shape] * len(in_shape), [shape] * len(out_shape)

    def infer_type(self, in_type: Any) -> Any:
        """The dtypes, in the same three groups. By default results follow the first input."""
        first = in_type[0] if in_type else "float32"
        outputs, states = self.list_outputs(), self.list_auxiliary_states()
        return in_type, [first] * len(outputs), [first] * len(states)

    def infer_storage_type(self, in_stype: Sequence[str]) -> Any:
        """The storage types, in the same three groups. By default all are dense.

        The host converts each input to the type that is returned for it.
        """
        groups = (in_stype, self.list_outputs(), self.list_auxiliary_states())
        return tuple(["default"] * len(group) for group in groups)

    def infer_storage_type_backward(
        self,
        ograd_stype: Sequence[str],
        in_stype: Sequence[str],
        out_stype: Sequence[str],
        igrad_stype: Sequence[str],
        aux_stype: Sequence[str],
    ) -> Any:
        """The same for the five groups of arrays that backward sees."""
        groups = (ograd_stype, in_stype, out_stype, igrad_stype, aux_stype)
        return tuple(["default"] * len(group) for group in groups)

    def infer_context(self, in_ctx: list[Context]) -> Context:
        """For a cross-device copy: given its inputs' contexts, where it runs."""
        return in_ctx[0]

    def declare_backward_dependency(
        self, out_grad: list[int], in_data: list[int], out_data: list[int]
    ) -> list[int]:
        """Those of the given ids whose arrays backward reads. Only these are kept alive."""
        return [*(out_grad if self._needs_top_grad() else ()), *in_data, *out_data]

    def create_operator(self, ctx: Context, in_shapes: Any, in_dtypes: Any) -> CustomOp:
        """A new `CustomOp` for inputs of these shapes and MXNet type codes."""
        raise ContractError(f"{type(self).__name__} defines no create_operator")

    def quantized_form(self) -> QuantizedForm | FoldedForm | None:
        """How `quantize_model` computes the operator in 8 bits, or None if it stays float."""
        return None

    @classmethod
    def samples(cls, rng: "Generator") -> Iterable[Sample]:
        """The calls on which `check_op` tries the operator."""
        return ()

    listArguments = list_arguments
    listOutputs = list_outputs
    listAuxiliaryStates = list_auxiliary_states
    inferShape = infer_shape
    inferType = infer_type
    inferStorageType = infer_storage_type
    inferStorageTypeBackward = infer_storage_type_backward
    declareBackwardDependency = declare_backward_dependency
    createOperator = create_operator

    # The rest is how the host handles a prop, which `ArrayOp` does differently.

    def _needs_top_grad(self) -> bool:
        flag: Any = self.need_top_grad
        return bool(flag() if callable(flag) else flag)

    def _infers_storage(self) -> bool:
        """Whether it could want anything sparse for dense inputs."""
        methods = ("infer_storage_type", "infer_storage_type_backward")
        return any(getattr(type(self), name) is not vars(CustomOpProp)[name] for name in methods)

    def _check_constants(self, inputs: Sequence[str]) -> None:
        if unknown := set(self.non_differentiable) - set(inputs):
            raise ContractError(f"non_differentiable names {sorted(unknown)}, which are no inputs")

    def _constant_arguments(self) -> set[str]:
        self._check_constants(self.list_arguments())
        return set(self.non_differentiable)

    def _visible_outputs(self) -> int:
        return len(self.list_outputs())

    def _shape_argument(self, shape: Shape | None) -> Any:
        """A shape, or the lack of one, as `infer_shape` expects it."""
        return list(shape or ())

    def _plan(self, name: str, specs: Sequence[Spec], ctx: Context) -> Plan:
        return ClassicPlan(name, self, specs, ctx)

    @classmethod
    def _parameters(cls) -> Mapping[str, inspect.Parameter]:
        """The named parameters, in the order in which they may follow the inputs."""
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        return {p.name: p for p in _constructor_parameters(cls) if p.kind in named}

    @classmethod
    def _build(cls, params: Mapping[str, Any], count: int, absent: tuple[str, ...] = ()) -> Self:
        """The prop for a call with these parameters and `count` inputs."""
        text = {name: as_text(value) for name, value in params.items()}
        known = cls._parameters()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in _constructor_parameters(cls))
        for name in text:
            if name not in known and not takes_any and not _reads_kwargs(cls):
                raise unknown_parameter(name, known)
        for name, parameter in known.items():
            if parameter.default is parameter.empty and name not in text:
                raise ParameterError(f"the parameter {name} is required")
        prop = cls.__new__(cls, **text)
        cls.__init__(prop, **{k: v for k, v in text.items() if takes_any or k in known})  # type: ignore[arg-type]
        return prop


def _constructor_parameters(cls: Any) -> list[inspect.Parameter]:
    if cls.__init__ is CustomOpProp.__init__:
        return []
    return list(inspect.signature(cls.__init__).parameters.values())[1:]


def _reads_kwargs(cls: type) -> bool:
    """Whether the prop takes its parameters from `self.kwargs`. If not, an extra one is a typo."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    functions = (getattr(member, "fget", member) for member in members)
    return any(inspect.isfunction(f) and "kwargs" in f.__code__.co_names for f in functions)
