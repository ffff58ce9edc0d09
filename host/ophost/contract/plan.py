"""A plan is an operator made ready for one set of parameters, shapes and dtypes.

All that can be worked out once is, so that running a plan costs little more than the operator's
own code. Plans are shared between calls and threads: what one call leaves for its backward pass
is in its own state and outputs. The eager call and the executor both run operators through plans.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec, spec_of
from ophost.contract.inference import (
    PartialShape,
    check_input_count,
    infer_dtypes,
    infer_shapes,
    names_of,
)
from ophost.errors import ContractError
from ophost.runtime.context import Context
from ophost.runtime.dtypes import DType

if TYPE_CHECKING:
    from ophost.contract.prop import CustomOpProp

Gradients = list[NDArray | None]


class Plan:
    #: Must be told of a recording even if no input is on the tape.
    always_keeps = False
    #: Backward reads only what is declared, so any other input or output may be overwritten.
    is_stateless = False
    #: The state is the author's object, on which forward may have put its inputs and outputs.
    has_open_state = False
    #: It only passes its inputs on to other operators, so they may be sparse.
    takes_any_storage = False
    #: If it runs on the engine, the ordinary plan that it runs there.
    inner: "Plan | None" = None
    #: Roughly what its prop and its `prepare` hold.
    table_bytes = 0
    #: For observers: who provides the code that runs, and the chosen kernel's label.
    plugin = ""
    kernel: str | None = None
    out_shapes: list[PartialShape]
    out_dtypes: list[DType]
    out_specs: list[Any]  # a Spec, or None where the shape depends on the values

    def __init__(self, name: str, prop: "CustomOpProp", specs: Sequence[Spec], ctx: Context):
        self.name, self.prop, self.in_specs, self.ctx = name, prop, list(specs), ctx
        self.names = names_of(prop)
        check_input_count(self.names, len(specs))
        self.arguments = len(self.names.arguments)
        self.visible = prop._visible_outputs()
        self._has_states = bool(self.names.states)
        self.arg_specs = self.in_specs[: self.arguments]
        constant = prop._constant_arguments()
        self.differentiable = [name not in constant for name in self.names.arguments]
        self.all_differentiable = all(self.differentiable)
        self.is_loss = not prop._needs_top_grad()
        # What backward reads: the index and name of each, and what stands in for the others.
        self.kept_arguments: list[tuple[int, str]] = []
        self.kept_outputs: list[tuple[int, str]] = []
        self.input_stand_ins: list[Any] = [None] * len(specs)
        self.output_stand_ins: list[Any] = [None] * len(self.names.outputs)

    def _infer(self) -> None:
        self.out_shapes = infer_shapes(self.prop, self.names, self.in_specs)
        self.out_dtypes = infer_dtypes(self.prop, self.names, self.in_specs)
        self.out_specs = [
            None if shape is None or None in shape else spec_of(shape, dtype, self.ctx)
            for shape, dtype in zip(self.out_shapes, self.out_dtypes, strict=True)
        ]

    def inferred_outputs(self) -> list[tuple[PartialShape, DType]]:
        """The shape and dtype of each visible output."""
        return list(zip(self.out_shapes, self.out_dtypes, strict=True))[: self.visible]

    def static_specs(self) -> list[Spec | None]:
        """The spec that every output is sure to have, or None if it depends on the values."""
        return self.out_specs

    def _backward_dependencies(self) -> tuple[list[bool], list[bool], list[bool]]:
        """Whether backward reads each incoming gradient, each argument and each output."""
        outputs, arguments = len(self.names.outputs), self.arguments
        ids = list(range(2 * outputs + arguments))
        groups = ids[:outputs], ids[outputs : outputs + arguments], ids[outputs + arguments :]
        declared = self.prop.declare_backward_dependency(*map(list, groups))
        if not isinstance(declared, list | tuple) or not all(item in ids for item in declared):
            raise ContractError(
                "declare_backward_dependency should return a list of the ids that it was given, "
                f"but gave {declared!r}"
            )
        grads, inputs, results = ([item in declared for item in group] for group in groups)
        return grads, inputs, results

    def start(self, values: dict[str, Any] | None) -> Any:
        """The state for one call, or for one node of a graph. `values` are run-time parameters."""
        raise NotImplementedError

    def forward(
        self,
        state: Any,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        """The outputs, with the hidden ones only if `keep`, which says that backward may follow.

        An array of `out` may be written directly, and is then returned; the caller copies the
        others. `is_lent` says that the inputs are read-only already, and nobody else's wrappers.
        """
        raise NotImplementedError

    def backward(
        self,
        state: Any,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        """The gradient of each argument for which `wanted` is true; None stands for zeros.

        `inputs` and `outputs` are the stand-ins, with the kept arrays in their places. Those
        arrays, but for the auxiliary states, and all gradients are read-only. Gradients may share
        memory.
        """
        raise NotImplementedError

    def overwritable_input(self, keep: bool) -> int | None:
        """An input whose memory could take the only output, if nobody needs it afterwards."""
        return None
