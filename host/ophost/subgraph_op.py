"""A whole graph as one operator."""

import functools
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, ClassVar

from ophost.array.ndarray import NDArray
from ophost.array.sparse import converted
from ophost.array.spec import Spec
from ophost.array.storage import Storage
from ophost.contract.array_op import ArrayOp
from ophost.contract.plan import Gradients, Plan
from ophost.errors import GradientError, InputError
from ophost.function_op import Declared, register_function
from ophost.graph import binding, inference
from ophost.graph.executor import Executor
from ophost.graph.node import Operation
from ophost.graph.planning import Program
from ophost.graph.run import Run, States
from ophost.graph.symbol import Symbol
from ophost.runtime.context import Context
from ophost.runtime.dtypes import as_dtype


class Subgraph(ArrayOp):
    """The prop of a graph. Its inputs are the variables that are not bound."""

    exec_type = "subgraph"
    _symbol: ClassVar[Symbol]
    _bound: ClassVar[dict[str, NDArray]]

    def _grouped(self, facts: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        graph = self._symbol._graph
        arguments, states = (
            [facts[graph.variable_slots[name]] for name in names]
            for names in (self.arguments, self.auxiliary_states)
        )
        return arguments, [facts[slot] for slot in graph.head_slots], states

    def _shapes(self, in_shape: Sequence[Any], partial: bool) -> Any:
        known = {name: array.shape for name, array in self._bound.items()}
        known.update(zip(self.arguments + self.auxiliary_states, in_shape, strict=False))
        return self._grouped(inference.infer_shapes(self._symbol._graph, known, partial))

    def infer_shape(self, in_shape: Any) -> Any:
        return self._shapes(in_shape, partial=False)

    def refine_shapes(self, in_shape: list[Any], out_shape: list[Any]) -> Any:
        if not any(in_shape):  # the declared shapes are only defaults
            return None
        arguments, outputs, states = self._shapes(in_shape, partial=True)
        return arguments + states, outputs

    def infer_type(self, in_type: Any) -> Any:
        known = {name: array._spec.dtype for name, array in self._bound.items()}
        for name, dtype in zip(self.arguments, in_type, strict=True):
            known[name] = dtype and as_dtype(dtype)
        return self._grouped(inference.infer_dtypes(self._symbol._graph, known))

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> list[int]:
        return list(out_grad)  # the run keeps what its nodes need

    def _plan(self, name: str, specs: Sequence[Spec], ctx: Context) -> Plan:
        return _SubgraphPlan(name, self, specs, ctx)


class _Inside:
    """The state of one call, or of one node of an outer graph."""

    run: Run | None = None

    def __init__(self) -> None:
        self.operators = States()


class _SubgraphPlan(Plan):
    prop: Subgraph
    always_keeps = True  # to notice a bound array whose gradient is wanted

    def __init__(self, name: str, prop: Subgraph, specs: Sequence[Spec], ctx: Context) -> None:
        super().__init__(name, prop, specs, ctx)
        self._infer()
        nothing: Any = None  # a program looks only at the specs
        self._stand_ins = self._named([NDArray(nothing, spec, Storage()) for spec in specs])

    def _named(self, inputs: Sequence[NDArray]) -> dict[str, NDArray]:
        return self.prop._bound | dict(zip(self.names.inputs, inputs, strict=True))

    @functools.cached_property
    def _executor(self) -> Executor:
        return Executor(self.prop._symbol, self.ctx, self._stand_ins, {}, {})

    def start(self, values: dict[str, Any] | None) -> _Inside:
        return _Inside()

    def forward(
        self,
        inside: _Inside,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        for name, array in self.prop._bound.items() if keep else ():
            if array._entry is not None:
                raise GradientError(
                    f"the gradient of the bound array {name} would be lost. Make it an input, or "
                    "bind its detach()."
                )
        inside.run, executor, arrays = None, self._executor, self._named(inputs)
        program = executor._program(arrays, is_train, tuple(self.names.arguments) if keep else ())
        run = executor._within(is_train, Run, program, inside.operators, arrays, is_train, None)
        if keep:
            inside.run = run
        return [converted(output, "default")._rewrapped() for output in run.outputs]

    def backward(
        self,
        inside: _Inside,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        run: Any = inside.run
        names, graph = self.names.arguments, run.program.graph
        if not all(wanted):  # which forward could not know
            fewer = tuple(compress(names, wanted))
            key = "narrowed", run.program, fewer
            run = run.narrowed(graph.cached(key, Program, graph, self._stand_ins, fewer, self.ctx))
        grads = self._executor._within(is_train, run.backward, out_grads)
        slots = graph.variable_slots
        return [grads[slots[name]] if name in slots else None for name in names]


def subgraph(name: str, graph: Symbol | Executor, params: Mapping[str, Any] | None = None) -> Any:
    """Register a graph as one operator. Returns a function that calls it, on arrays or symbols.

    `params` binds arrays to some of its variables, which then get no gradient. An executor brings
    its own weights and states. The other variables are the operator's inputs, in their order.

    >>> x, w = ophost.sym.var("x"), ophost.sym.var("w")
    >>> scaled = subgraph("scaled_by_two", x * w, {"w": nd.array([2])})
    >>> scaled(nd.array([3])).asnumpy().tolist()
    [6.0]
    """
    if not isinstance(name, str) or not isinstance(graph, Symbol | Executor):
        raise InputError("subgraph takes a name, and then a Symbol or an Executor")
    symbol = graph if isinstance(graph, Symbol) else graph._symbol
    indexed, bound = symbol._graph, {}
    if isinstance(graph, Executor):
        arrays = graph.arg_dict | graph.aux_dict
        bound = {key: array for key, array in arrays.items() if indexed.is_weight(key)}
    given = {_plain_name(key, indexed.variables): value for key, value in (params or {}).items()}
    binding.check_names(given, indexed.variables, "variable")
    bound |= {key: binding.as_array(value, key) for key, value in given.items()}

    heads = [node for node, _ in symbol._heads]
    return register_function(
        _documented,
        name,
        Subgraph,
        Declared(tuple(key for key in indexed.arguments if key not in bound), {}, {}),
        auxiliary_states=tuple(key for key in indexed.states if key not in bound),
        outputs=("output",) if len(heads) == 1 else tuple(symbol.list_outputs()),
        need_top_grad=any(not isinstance(n, Operation) or n.prop._needs_top_grad() for n in heads),
        _symbol=symbol,
        _bound=bound,
    )


def _documented() -> None:
    """A graph as one operator."""


def _plain_name(key: str, variables: Mapping[str, object]) -> str:
    """A `.params` file puts a prefix on each name."""
    return key[4:] if key not in variables and key[:4] in ("arg:", "aux:") else key
