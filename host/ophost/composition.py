"""Operators made of other operators."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, ClassVar

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec, spec_of
from ophost.contract.abstract_plan import DependsOnValues, abstract_array
from ophost.contract.array_op import ArrayOp
from ophost.contract.plan import Gradients, Plan
from ophost.dispatch.tape import Entry, Leaf, ancestors, gradients
from ophost.errors import ContractError, GradientError
from ophost.function_op import read_signature, register_function
from ophost.runtime.context import ABSTRACT, Context
from ophost.runtime.dtypes import FLOAT32, DType, Shape, as_dtype
from ophost.runtime.modes import ModeScope


class Composite(ArrayOp):
    """The prop of a `@composite` function. It has an ArrayOp's fields, but runs on NDArrays."""

    _function: ClassVar[Callable[..., Any]]

    def _run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        result = self._function(*inputs, **{name: getattr(self, name) for name in self.fields()})
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        if len(outputs) != len(self.outputs) or not all(isinstance(y, NDArray) for y in outputs):
            raise ContractError(
                f"the function should return an NDArray for each of {', '.join(self.outputs)}. "
                "Name several with @composite(outputs=...)."
            )
        return outputs

    def _run_abstractly(self, shapes: Sequence[Shape], dtypes: Sequence[DType]) -> list[NDArray]:
        with ModeScope(False, None), ABSTRACT:
            return self._run([abstract_array(*pair) for pair in zip(shapes, dtypes, strict=True)])

    def infer_shape(self, in_shape: Any) -> Any:
        shapes = list(map(tuple, in_shape))
        try:
            outputs = self._run_abstractly(shapes, [FLOAT32] * len(shapes))
        except DependsOnValues:
            return in_shape, [None] * len(self.outputs), []
        vars(self)["_workable_shapes"] = shapes
        return in_shape, [output.shape for output in outputs], []

    def infer_type(self, in_type: Any) -> Any:
        """The function can run only on shapes, and any that it has worked on will do."""
        shapes = vars(self).get("_workable_shapes")
        if any(dtype is None for dtype in in_type):
            return in_type, [None] * len(self.outputs), []
        if shapes is None:
            return in_type, [in_type[0] if in_type else FLOAT32] * len(self.outputs), []
        outputs = self._run_abstractly(shapes, list(map(as_dtype, in_type)))
        return in_type, [output.dtype for output in outputs], []

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> list[int]:
        return list(out_grad)  # the operators inside keep what they need

    def _plan(self, name: str, specs: Sequence[Spec], ctx: Context) -> Plan:
        return _CompositePlan(name, self, specs, ctx)


class _CompositePlan(Plan):
    """Runs the function on a tape of its own. The operators inside check their own inputs."""

    prop: Composite
    always_keeps = True  # to notice a recorded array that the function has captured
    takes_any_storage = True

    def __init__(self, name: str, prop: Composite, specs: Sequence[Spec], ctx: Context) -> None:
        super().__init__(name, prop, specs, ctx)
        self.out_specs = [None] * self.visible

    def static_specs(self) -> list[Spec | None]:
        if any(spec.stype != "default" for spec in self.in_specs):
            return self.out_specs  # only running it tells how the results are stored
        with contextlib.suppress(DependsOnValues):
            self.out_specs = [spec_of(*pair, self.ctx) for pair in self.inferred_outputs()]
        return self.out_specs

    def inferred_outputs(self) -> list[tuple[Any, DType]]:
        specs = self.in_specs
        outputs = self.prop._run_abstractly([s.shape for s in specs], [s.dtype for s in specs])
        return [(output.shape, output._spec.dtype) for output in outputs]

    def start(self, values: dict[str, Any] | None) -> "_InnerTape":
        return _InnerTape(self.prop._with_values(values) if values else self.prop)

    def forward(
        self,
        tape: "_InnerTape",
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        arrays = [array._read_only() for array in inputs]
        tape.leaves = [Leaf(array) for array in arrays] if keep else []
        with ModeScope(keep, is_train):
            results = tape.prop._run(arrays)
        tape.heads = [result._entry for result in results] if keep else []
        if any(type(node) is Leaf and node not in tape.leaves for node in ancestors(tape.heads)):
            raise GradientError(
                "the function uses a recorded array that is not among its inputs, whose gradient "
                "would be lost. Make it an input."
            )
        outputs: list[NDArray] = []
        for result, spec in zip(results, self.out_specs, strict=True):
            if spec and (result.shape, result._spec.dtype) != (spec.shape, spec.dtype):
                raise ContractError(
                    f"a result should be {spec.shape}, as inferred, but is {result.shape}"
                )
            is_shared = any(result._storage is other._storage for other in (*inputs, *outputs))
            outputs.append(
                result._copy() if is_shared or not result.writable else result._rewrapped()
            )
        return outputs

    def backward(
        self,
        tape: "_InnerTape",
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        reached = gradients(tape.heads, out_grads, True, set(compress(tape.leaves, wanted)))
        return [reached[leaf][0] if leaf in reached else None for leaf in tape.leaves]


class _InnerTape:
    def __init__(self, prop: Composite) -> None:
        self.prop = prop
        self.leaves: list[Leaf] = []
        self.heads: list[Entry | None] = []


def composite(
    function: Callable[..., Any] | str | None = None, /, *, outputs: Sequence[str] = ("output",)
) -> Any:
    """Register a function of other operators as an operator. Its shapes and gradient follow.

    Its positional parameters are the inputs, and its keyword-only ones are typed parameters. It
    is named after the function, or as in `@composite("name")`.

    >>> @composite
    ... def scaled_square(data, *, scale: float = 1.0):
    ...     return scale * data * data
    >>> nd.scaled_square(nd.array([3]), scale=2).asnumpy().tolist()
    [18.0]
    """
    if not callable(function):
        return functools.partial(_define, name=function, outputs=outputs)
    return _define(function, None, outputs)


def _define(function: Callable[..., Any], name: str | None, outputs: Sequence[str]) -> Any:
    members = {"outputs": tuple(outputs), "_function": staticmethod(function)}
    return register_function(function, name, Composite, read_signature(function), **members)
