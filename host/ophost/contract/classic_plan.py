"""Runs an operator written as a `CustomOpProp` and a `CustomOp`.

`forward` and `backward` here are most of the cost of calling a small operator. They use plain
loops, as a comprehension is a function call in Python 3.11.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

from ophost.array.ndarray import NDArray
from ophost.array.sparse import converted
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.contract.classic_adapter import Adapter, needs_adapter
from ophost.contract.classic_arrays import Undeclared, Unsized
from ophost.contract.plan import Gradients, Plan
from ophost.errors import ContractError
from ophost.runtime.context import Context
from ophost.runtime.dtypes import TYPE_CODES

if TYPE_CHECKING:
    from ophost.contract.prop import CustomOpProp


def _unshared(op: Any, prop: "CustomOpProp") -> Any:
    """`op`, or a copy if what it keeps for backward could land on the prop, which calls share.

    MXNet makes a prop for each call, so one may be its own operator, hold it, or be held by it.
    """
    holders = [name for name, value in getattr(op, "__dict__", {}).items() if value is prop]
    if not holders and not any(op is value for value in (prop, *vars(prop).values())):
        return op
    own = copy.copy(op)
    vars(own).update(dict.fromkeys(holders, copy.copy(prop)))
    return own


class ClassicPlan(Plan):
    has_open_state = True

    def __init__(self, name: str, prop: "CustomOpProp", specs: Sequence[Spec], ctx: Context):
        super().__init__(name, prop, specs, ctx)
        self._infer()
        # Most operators have one output, which then needs no loop.
        self.only_output: Spec | None = self.out_specs[0] if self.visible == 1 else None
        self._requests = ["write"] * self.visible
        self._create: Callable[..., Any] = prop.create_operator
        self._given, self._given_intact = self._describe_inputs(), self._describe_inputs()
        self._fitting_type: type | None = None

        grads, inputs, outputs = self._backward_dependencies()
        names, declaration = self.names, "Add it to what declare_backward_dependency returns"
        top_grad = declaration if prop._needs_top_grad() else "Set need_top_grad=True"
        results = zip(self.out_specs, self.out_dtypes, strict=True)
        stand_ins = [spec or spec_of((0,), dtype, ctx) for spec, dtype in results]
        self._hidden_grads = _hide("out_grad", grads, names.outputs, stand_ins, top_grad)
        self._hides_grads = not all(grads)
        is_unary = self.arguments == self.visible == 1 and not self._has_states
        self._unary_input = specs[0] if is_unary and not self._hides_grads else None
        self.input_stand_ins[: self.arguments] = _hide(
            "in_data", inputs, names.arguments, specs, declaration
        )
        self.output_stand_ins = _hide("out_data", outputs, names.outputs, stand_ins, declaration)
        self.kept_arguments = list(compress(enumerate(names.arguments), inputs))
        self.kept_outputs = list(compress(enumerate(names.outputs), outputs))

    def _describe_inputs(self) -> tuple[Context, list[list[int]], list[int]]:
        specs = self.arg_specs
        return self.ctx, [list(s.shape) for s in specs], [TYPE_CODES[s.dtype] for s in specs]

    def _fit(self, op: Any) -> Any:
        if isinstance(op, type) or not hasattr(op, "forward"):
            raise ContractError(f"create_operator should return a CustomOp, but gave {op!r}")
        if (own := _unshared(op, self.prop)) is not op:
            op, prop = own, self.prop
            self._create = lambda *given: _unshared(prop.create_operator(*given), prop)
        if needs_adapter(op):
            return Adapter(op, self.ctx)
        self._fitting_type = type(op)
        return op

    def new_outputs(self) -> list[NDArray]:
        outputs: list[NDArray] = []
        for spec in self.out_specs:
            if spec is None:
                outputs.append(self._unsized(len(outputs)))
            else:
                outputs.append(NDArray(spec.zeros(), spec, Storage()))
        return outputs

    def _unsized(self, index: int) -> NDArray:
        name, pattern = self.names.outputs[index], self.out_shapes[index]
        return Unsized(name, pattern, self.out_dtypes[index], self.ctx)

    def start(self, values: dict[str, Any] | None) -> Any:
        if self._given != self._given_intact:  # comparing is cheaper than copying for each call
            self._given = self._describe_inputs()
        ctx, shapes, dtypes = self._given
        op = self._create(ctx, shapes, dtypes)
        return op if type(op) is self._fitting_type else self._fit(op)

    def forward(
        self,
        op: Any,
        inputs: Any,
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        in_data, aux = inputs, []
        if not is_lent:
            in_data = []
            for array in inputs:
                in_data.append(array._read_only())
            if self._has_states:
                del in_data[self.arguments :]
                aux = [state.detach() for state in inputs[self.arguments :]]
        spec = self.only_output
        if spec is None:
            outputs = self.new_outputs()
            out_data = outputs.copy()
        else:
            first = NDArray(spec.zeros(), spec, Storage())
            outputs, out_data = [first], [first]
        op.forward(is_train, self._requests.copy(), in_data, out_data, aux)
        if aux:
            _collect_states(aux, inputs[self.arguments :])
        if spec is not None and out_data[0] is first and first._entry is None:
            return outputs
        collect_assigned(out_data, outputs)
        # An output that the operator has recorded stays on that tape, under its own wrapper.
        return [array._rewrapped() for array in outputs]

    def backward(
        self,
        op: Any,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        spec = self._unary_input
        if spec is not None and type(out_grads[0]) is NDArray:  # the usual case, without loops
            grad = NDArray(spec.zeros(), spec, Storage())
            in_grad = [grad]
            op.backward(["write"], out_grads, inputs, outputs, in_grad, [])
            if in_grad[0] is not grad:
                collect_assigned(in_grad, [grad])
            grad._data.setflags(False)  # type: ignore[call-arg]
            return [grad]
        for grad in out_grads:
            if type(grad) is not NDArray:
                out_grads = [converted(each, "default")._read_only() for each in out_grads]
                break
        if self._hides_grads:
            pairs = zip(self._hidden_grads, out_grads, strict=True)
            out_grads = [grad if hidden is None else hidden for hidden, grad in pairs]
        aux = []
        if self._has_states:
            inputs, states = inputs[: self.arguments], inputs[self.arguments :]
            aux = [state.detach() for state in states]
        requests, grads = [], []
        for index, each in enumerate(self.arg_specs):
            requests.append("write" if wanted[index] else "null")
            grads.append(NDArray(each.zeros(), each, Storage()))
        in_grad = grads.copy()
        op.backward(requests, out_grads, inputs, outputs, in_grad, aux)
        if aux:
            _collect_states(aux, states)
        collect_assigned(in_grad, grads)
        for grad in grads:
            grad._data.setflags(False)  # type: ignore[call-arg]
        return grads  # type: ignore[return-value]


def collect_assigned(returned: list[Any], arrays: list[NDArray]) -> None:
    """Honour `out_data[0] = value`, which only sets an item of the list and in MXNet is lost."""
    for value, array in zip(returned, arrays, strict=False):
        if value is not array and value is not None:
            array._assign(value)


def _collect_states(returned: list[Any], states: Sequence[NDArray]) -> None:
    """The same for `aux[0] = value`."""
    for value, state in zip(returned, states, strict=False):
        if not isinstance(value, NDArray) or value._data is not state._data:
            state._assign(value)


def _hide(
    group: str, needed: Sequence[bool], names: Sequence[str], specs: Sequence[Spec], remedy: str
) -> list[Any]:
    """A stand-in for each array that backward did not declare, and None for the others."""
    complaint = "backward read {}[{}] ({}), which it did not declare. {}."
    return [
        None if is_needed else Undeclared(spec, complaint.format(group, index, name, remedy))
        for index, (is_needed, name, spec) in enumerate(zip(needed, names, specs, strict=False))
    ]
