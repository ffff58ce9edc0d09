"""Operators made of other operators."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec
from ophost.contract.abstract_plan import abstract_array
from ophost.contract.array_op import ArrayOp
from ophost.contract.plan import Gradients, Plan
from ophost.dispatch.tape import Leaf, ancestors, gradients
from ophost.errors import ContractError, GradientError
from ophost.nd.functions import function_for
from ophost.registry.host import register
from ophost.runtime.context import Context
from ophost.runtime.dtypes import FLOAT32, DType, Shape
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
        with ModeScope(False, None):
            return self._run([abstract_array(*pair) for pair in zip(shapes, dtypes, strict=True)])

    def infer_shape(self, in_shape: Any) -> Any:
        outputs = self._run_abstractly(list(map(tuple, in_shape)), [FLOAT32] * len(in_shape))
        return in_shape, [output.shape for output in outputs], []

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> list[int]:
        return list(out_grad)  # the operators inside keep what they need

    def _plan(self, name: str, specs: Sequence[Spec], ctx: Context) -> Plan:
        return _CompositePlan(name, self, specs, ctx)


class _CompositePlan(Plan):
    """Runs the function on a tape of its own. The operators inside check their own inputs."""

    prop: Composite
    always_keeps = True  # to notice a recorded array that the function has captured

    def __init__(self, name: str, prop: Composite, specs: Sequence[Spec], ctx: Context) -> None:
        super().__init__(name, prop, specs, ctx)
        self.out_specs = [None] * self.visible

    def inferred_outputs(self) -> list[tuple[Any, DType]]:
        specs = self.in_specs
        outputs = self.prop._run_abstractly([s.shape for s in specs], [s.dtype for s in specs])
        return [(output.shape, output._spec.dtype) for output in outputs]

    def forward(
        self,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        values: dict[str, Any] | None = None,
    ) -> tuple[list[NDArray], Any]:
        prop = self.prop._with_values(values) if values else self.prop
        arrays = [array._read_only() for array in inputs]
        leaves = [Leaf(array) for array in arrays] if keep else []
        with ModeScope(keep, is_train):
            results = prop._run(arrays)
        outputs: list[NDArray] = []
        for result in results:
            is_shared = any(result._storage is other._storage for other in (*inputs, *outputs))
            fresh = NDArray(result._data, result._spec, result._storage)
            outputs.append(fresh._copy() if is_shared or not result.writable else fresh)
        entries = [result._entry for result in results]
        if keep and any(type(node) is Leaf and node not in leaves for node in ancestors(entries)):
            raise GradientError(
                "the function uses a recorded array that is not among its inputs, whose gradient "
                "would be lost. Make it an input."
            )
        return outputs, (leaves, entries)

    def backward(self, kept: Any, out_grads: list[NDArray], wanted: Sequence[Any]) -> Gradients:
        leaves, entries = kept
        targets = {leaf for leaf, is_wanted in zip(leaves, wanted, strict=True) if is_wanted}
        reached = gradients(entries, out_grads, retain=True, targets=targets)
        return [reached[leaf][0] if leaf in reached else None for leaf in leaves]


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
    name = name or function.__name__
    hints = typing.get_type_hints(function, include_extras=True)
    arguments: list[str] = []
    namespace: dict[str, Any] = {"__annotations__": {}}
    for parameter in inspect.signature(function).parameters.values():
        has_default = parameter.default is not parameter.empty
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments.append(f"*{parameter.name}")
        elif parameter.kind is parameter.KEYWORD_ONLY or has_default:
            guess = type(parameter.default) if has_default else Any
            kind = hints.get(parameter.name, guess if guess in (float, int, bool, str) else Any)
            namespace["__annotations__"][parameter.name] = kind
            if has_default:
                namespace[parameter.name] = parameter.default
        elif parameter.kind is not parameter.VAR_KEYWORD:
            arguments.append(parameter.name)
    namespace.update(
        arguments=tuple(arguments),
        outputs=tuple(outputs),
        _function=staticmethod(function),
        __doc__=function.__doc__,
        __module__=function.__module__,
    )
    prop = register(name)(type(name, (Composite,), namespace))
    return function_for(name, prop, by_op_type=True)
