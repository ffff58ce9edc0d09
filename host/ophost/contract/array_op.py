"""The short way to write an operator: typed fields, and functions of NumPy arrays."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec, spec_of
from ophost.contract.array_plan import ArrayPlan
from ophost.contract.custom_op import CustomOp, missing_backward
from ophost.contract.params import REQUIRED, Field, as_text, fields_of, parse_fields, type_text
from ophost.contract.plan import Plan
from ophost.contract.prop import CustomOpProp
from ophost.contract.saving import SavedCall
from ophost.errors import ContractError, DTypeError, ReadOnlyError
from ophost.runtime.context import CPU, Context
from ophost.runtime.dtypes import DType, Shape, as_dtype


class ArrayOp(CustomOpProp):
    """A frozen `CustomOpProp` whose `forward` and `backward` take and return NumPy arrays.

    Annotated class attributes are its parameters. `forward(self, *inputs)` gets a contiguous,
    read-only array for each of `arguments` (None for one left out), then the writable auxiliary
    states, and returns the outputs, hidden ones last. `backward(self, *grads, *needs)` gets a
    gradient for each visible output, then the arrays of `backward_needs`, and returns a gradient
    or None for each of `arguments`. Either may take a keyword-only `call`: see `Call`.
    """

    #: The names of the inputs. A last one like "*data" stands for any number of them.
    #: Override `list_arguments` to leave some out according to the parameters.
    arguments: ClassVar[tuple[str, ...]] = ("data",)
    #: The inputs that a caller may leave out.
    optional_arguments: ClassVar[tuple[str, ...]] = ()
    #: Arrays that follow the inputs and are updated in place.
    auxiliary_states: ClassVar[tuple[str, ...]] = ()
    #: The input whose dtype the outputs take, and all differentiable inputs must have.
    dtype_like: ClassVar[str | None] = None
    #: The dtypes which that input may have. None allows all.
    dtypes: ClassVar[Sequence[Any] | None] = None
    #: The host widens float16 inputs to float32, and narrows the results.
    widens_float16: ClassVar[bool] = False
    #: Every element of each buffer from `call` is written, so the host need not zero it.
    writes_everything: ClassVar[bool] = False
    #: Pairs (input, output) that may be the same memory. Needs `writes_everything`.
    inplace: ClassVar[tuple[tuple[str, str], ...]] = ()
    #: A contiguous view of the first input is returned to the caller as a view, not copied.
    returns_view: ClassVar[bool] = False
    #: The code needs only `call.xp` and NumPy's dispatch, so it runs on any device's own arrays.
    any_device: ClassVar[bool] = False
    #: Forward uses `call.derived`.
    derives: ClassVar[bool] = False

    #: The field that is the output's shape, if its zeros are extents for a graph to infer.
    shape_parameter: ClassVar[str | None] = None

    _fields: ClassVar[dict[str, Field]]
    _count: int = 0
    _absent: tuple[str, ...] = ()

    @property
    def outputs(self) -> Sequence[str]:
        """The names of the outputs that the caller gets."""
        return ("output",)

    @property
    def hidden_outputs(self) -> Sequence[str]:
        """The names of further outputs, which only backward sees: a mask, an argmax."""
        return ()

    @property
    def backward_needs(self) -> Sequence[str] | None:
        """The inputs, outputs and states that backward gets. By default, those that it names."""
        return None

    def __new__(cls, /, **params: Any) -> Self:
        return object.__new__(cls)

    def __init__(self, /, **params: Any) -> None:
        vars(self).update(parse_fields(self.fields(), params), _given=params)
        self.validate()

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise ReadOnlyError(
            f"cannot set {name}: an ArrayOp is shared between calls, so it is frozen. "
            "Return what backward needs as one of `hidden_outputs`."
        )

    @classmethod
    def fields(cls) -> dict[str, Field]:
        """The parameters, by name."""
        if "_fields" not in vars(cls):  # on first use, as reading annotations is slow
            cls._fields = fields_of(cls, ArrayOp)
        return cls._fields

    @property
    def kwargs(self) -> dict[str, str]:  # type: ignore[override]
        return {name: as_text(value) for name, value in vars(self)["_given"].items()}

    def validate(self) -> None:
        """Raise a `ParameterError` if the fields, each of them valid, do not fit together."""

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        """Work out, once, what depends only on fields, shapes and dtypes: `call.prepared`."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise ContractError(f"{type(self).__name__} defines no forward")

    def backward(self, *arrays: Any, **options: Any) -> Any:
        raise missing_backward(type(self))

    def forward_sparse(self, *inputs: Any, **options: Any) -> Any:
        """`forward`, where `infer_storage_type` makes an array sparse: a `Csr` or a `RowSparse`."""
        raise ContractError(
            f"{type(self).__name__} infers sparse storage, but has no forward_sparse"
        )

    def backward_sparse(self, *arrays: Any, **options: Any) -> Any:
        """The same for `backward` and `infer_storage_type_backward`."""
        raise ContractError(
            f"{type(self).__name__} infers sparse storage, but has no backward_sparse"
        )

    def list_arguments(self) -> list[str]:
        names = [name for name in self.arguments if name not in self._absent]
        if not names or not names[-1].startswith("*"):
            return names
        fixed = len(names) - 1 + len(self.auxiliary_states)
        count = max(self._count - fixed, 0 if len(self.arguments) > 1 else 1)
        return names[:-1] + [f"arg{index}" for index in range(count)]

    def list_outputs(self) -> list[str]:
        return [*self.outputs, *self.hidden_outputs]

    def list_auxiliary_states(self) -> list[str]:
        return list(self.auxiliary_states)

    def infer_type(self, in_type: Any) -> Any:
        names = self.list_arguments()
        if not names:
            return super().infer_type(in_type)
        free = self._members(self.non_differentiable)
        given = dict(zip(names, in_type, strict=True))
        # In a graph the leading input's dtype may be unknown yet, and follow from another's.
        leaders = [self.dtype_like or names[0], *(name for name in names if name not in free)]
        leader = next((name for name in leaders if given[name] is not None), None)
        dtype = None if leader is None else np.dtype(given[leader])
        if (
            dtype is not None
            and self.dtypes is not None
            and dtype not in map(as_dtype, self.dtypes)
        ):
            allowed = " or ".join(sorted(as_dtype(each).name for each in self.dtypes))
            raise DTypeError(f"{leader} should be {allowed}, but is {dtype}. Use astype().")
        inputs = [own if name in free else dtype for name, own in given.items()]
        return inputs, [dtype] * len(self.list_outputs()), [dtype] * len(self.auxiliary_states)

    def declare_backward_dependency(
        self, out_grad: list[int], in_data: list[int], out_data: list[int]
    ) -> list[int]:
        needs = self._members(self._needs())
        names = (*self.list_arguments(), *self.list_outputs())
        arrays = [id_ for name, id_ in zip(names, in_data + out_data, strict=True) if name in needs]
        return [*out_grad[: self._incoming()], *arrays]

    def create_operator(self, ctx: Context, in_shapes: Any, in_dtypes: Any) -> CustomOp:
        return _AsCustomOp(self)

    def _incoming(self) -> int:
        """How many gradients backward is given."""
        return len(self.outputs) if self._needs_top_grad() else 0

    def _needs(self) -> Sequence[str]:
        declared = self.backward_needs
        if declared is None:
            return _positional_names(type(self).backward)[1 + self._incoming() :]
        return declared

    def _members(self, names: Sequence[str]) -> set[str]:
        """The names, with that of the variadic input replaced by those of its members."""
        members = set(names)
        if self.arguments and self.arguments[-1] in (f"*{name}" for name in names):
            members |= set(self.list_arguments()) - set(self.arguments)
        return members

    def _constant_arguments(self) -> set[str]:
        self._check_constants([name.lstrip("*") for name in self.arguments])
        return self._members(self.non_differentiable)

    def _visible_outputs(self) -> int:
        return len(self.outputs)

    def _shape_argument(self, shape: Shape | None) -> Any:
        return shape

    def _plan(self, name: str, specs: Sequence[Spec], ctx: Context) -> Plan:
        return ArrayPlan(name, self, specs, ctx)

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy whose run-time fields have one call's values."""
        fields, copy = self.fields(), object.__new__(type(self))
        state = {**vars(self), **values}
        state["_given"] = state["_given"] | values
        for name, value in values.items():
            if type(value) is not fields[name].free_type:
                state[name] = fields[name].parse(value)
        object.__setattr__(copy, "__dict__", state)
        return copy

    @classmethod
    def _parameters(cls) -> Mapping[str, inspect.Parameter]:
        return {
            name: inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.default is REQUIRED else field.default,
                annotation=type_text(field.kind),
            )
            for name, field in cls.fields().items()
        }

    @classmethod
    def _build(cls, params: Mapping[str, Any], count: int, absent: tuple[str, ...] = ()) -> Self:
        op = cls.__new__(cls)
        vars(op).update(_count=count, _absent=absent)
        cls.__init__(op, **params)
        # Too few inputs by position leave out the last optional ones.
        names = op.list_arguments()
        lacking = len(names) + len(cls.auxiliary_states) - count
        if lacking > 0 and not absent:
            optional = [name for name in names if name in cls.optional_arguments]
            vars(op)["_absent"] = tuple(optional[-lacking:])
        return op


@functools.lru_cache(maxsize=1024)
def _positional_names(function: Any) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    names = (p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return tuple(name for name in names if name != "on_complete")


class _AsCustomOp(CustomOp):
    """Serves whoever drives an ArrayOp through MXNet's interface. The host calls it directly."""

    def __init__(self, op: ArrayOp) -> None:
        self._op = op

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        inputs: list[NDArray] = [*in_data, *aux]
        op = self._op._build(vars(self._op)["_given"], len(inputs), self._op._absent)
        specs = [array._spec for array in inputs]
        name, ctx = type(op).__name__, out_data[0].context
        if ctx.is_cpu:
            self._plan = op._plan(name, specs, ctx)
        else:
            from ophost.contract.device_plan import FallbackPlan

            on_cpu = [spec_of(spec.shape, spec.dtype, CPU) for spec in specs]
            self._plan = FallbackPlan(op._plan(name, on_cpu, CPU), specs, ctx)
        state = self._plan.start(None)
        outputs = self._plan.forward(state, inputs, is_train, keep=True)
        self._saved = SavedCall(self._plan, state, inputs, outputs, is_train)
        for destination, request, output in zip(out_data, req, outputs, strict=False):
            self.assign(destination, request, output)

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        plan = self._plan
        wanted = [r != "null" and d for r, d in zip(req, plan.differentiable, strict=True)]
        incoming = [grad._read_only() for grad in out_grad[: self._op._incoming()]]
        grads = self._saved(incoming, wanted) if any(wanted) else [None] * len(req)
        for destination, request, grad in zip(in_grad, req, grads, strict=True):
            self.assign(destination, request, 0 if grad is None else grad)
