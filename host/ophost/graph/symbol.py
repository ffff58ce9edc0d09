"""Symbol: some outputs of a graph. `ophost.sym` attaches arithmetic and the operator methods."""

import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ophost.array.atomic import atomic_write
from ophost.array.ndarray import NDArray
from ophost.contract.inference import PartialShape
from ophost.errors import (
    BoundsError,
    ContractError,
    InputError,
    ParameterError,
    ShapeError,
    suggest,
)
from ophost.graph import binding, inference, symbol_json
from ophost.graph.executor import Executor
from ophost.graph.indexed import IndexedGraph
from ophost.graph.naming import checked_attributes
from ophost.graph.node import (
    HIDDEN_KEYS,
    Edge,
    Operation,
    Variable,
    in_order,
    stored_attributes,
    stored_key,
)
from ophost.registry.host import Host, current_host
from ophost.runtime.context import Context, as_context
from ophost.runtime.dtypes import as_dtype


class NodeView(NamedTuple):
    """One operator node, as `Symbol.rewrite` shows it."""

    op: str
    name: str
    prop: Any
    params: dict[str, Any]
    inputs: list["Symbol"]  # rewritten already


class Symbol:
    """One or more outputs of a graph of operators, to be bound to arrays and run."""

    __array_ufunc__ = None  # `np.float32(2) * symbol` comes to us

    def __init__(self, heads: Iterable[Edge]) -> None:
        self._heads = tuple(heads)

    @functools.cached_property
    def _graph(self) -> IndexedGraph:
        return IndexedGraph(self._heads)

    def _host(self) -> Host:
        operations = self._graph.operations
        return operations[-1].operator.host if operations else current_host()

    def _only_node(self) -> Variable | Operation | None:
        nodes = {node for node, _ in self._heads}
        return nodes.pop() if len(nodes) == 1 else None

    def _only_head(self) -> Edge:
        if len(self._heads) != 1:
            raise InputError(f"{self} has {len(self)} outputs. Pick one with an index.")
        return self._heads[0]

    # Names and outputs

    @property
    def name(self) -> str | None:
        """The node's name, or None for a group."""
        node = self._only_node()
        return node.name if node else None

    def list_arguments(self) -> list[str]:
        return self._graph.arguments.copy()

    def list_auxiliary_states(self) -> list[str]:
        return self._graph.states.copy()

    def list_inputs(self) -> list[str]:
        return list(self._graph.variables)

    def list_outputs(self) -> list[str]:
        return [node.output_name(index) for node, index in self._heads]

    def get_internals(self) -> "Symbol":
        """A group of every variable and every node's outputs."""
        return Symbol((node, index) for node in self._graph.nodes for index in range(node.visible))

    def get_children(self) -> "Symbol | None":
        """A group of the inputs of this symbol's nodes, or None if they have none."""
        nodes = dict.fromkeys(node for node, _ in self._heads)
        edges = [edge for node in nodes for edge in node.inputs]
        return Symbol(edges) if edges else None

    def __len__(self) -> int:
        return len(self._heads)

    def __iter__(self) -> Iterator["Symbol"]:
        return (Symbol([head]) for head in self._heads)

    def __getitem__(self, index: int | str | slice) -> "Symbol":
        if isinstance(index, slice):
            return Symbol(self._heads[index])
        if isinstance(index, str):
            names = self.list_outputs()
            if names.count(index) != 1:
                problem = "several outputs" if index in names else "no output"
                raise ParameterError(
                    f"{self} has {problem} named {index!r}.{suggest(index, names)}"
                )
            index = names.index(index)
        if not -len(self) <= operator.index(index) < len(self):
            raise BoundsError(f"{self} has {len(self)} outputs, so none at {index}")
        return Symbol([self._heads[index]])

    def __bool__(self) -> bool:
        raise InputError("a Symbol has no value to be true or false. Use sym.where.")

    def __repr__(self) -> str:
        name = self.name or f"group [{', '.join(node.name for node, _ in self._heads[:20])}]"
        return f"<Symbol {name}>"

    def debug_str(self) -> str:
        """One line for each operator node."""
        return "\n".join(
            f"{node.name} = {node.operator.name}"
            f"({', '.join(source.output_name(index) for source, index in node.inputs)})"
            for node in self._graph.operations
        )

    # Attributes

    def attr(self, key: str) -> str | None:
        """One of this node's attributes or parameters, as text."""
        return self.list_attr().get(stored_key(key))

    def list_attr(self) -> dict[str, str]:
        node = self._only_node()
        return _all_attributes(node) if node else {}

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """The attributes of every node that has any, by its name."""
        return {n.name: found for n in self._graph.nodes if (found := _all_attributes(n))}

    def _set_attr(self, **attributes: str) -> None:
        self._only_head()[0].attributes.update(stored_attributes(checked_attributes(attributes)))
        vars(self).pop("_graph", None)

    # New graphs from this one

    def _rebuilt(self, rebuild: Callable[[Any, list[Edge]], Sequence[Edge] | None]) -> "Symbol":
        """A graph in which `rebuild(node, new inputs)`, unless None, gives a node's outputs."""
        outputs: dict[Any, Sequence[Edge]] = {}
        for node in in_order(self._heads):
            inputs = [outputs[source][index] for source, index in node.inputs]
            replacement = rebuild(node, inputs)
            if replacement is None:
                is_same = isinstance(node, Variable) or tuple(inputs) == node.inputs
                kept = node if is_same else node.with_inputs(inputs)  # type: ignore[union-attr]
                replacement = [(kept, index) for index in range(node.visible)]
            outputs[node] = replacement
        return Symbol(outputs[node][index] for node, index in self._heads)

    def __call__(self, *args: "Symbol", name: str | None = None, **kwargs: "Symbol") -> "Symbol":
        """A copy in which these symbols replace the arguments, given in order or by name."""
        if len(args) > len(self._graph.arguments):
            raise InputError(f"{self} has only {len(self._graph.arguments)} arguments")
        given = dict(zip(self._graph.arguments, args, strict=False)) | kwargs
        binding.check_names(given, self._graph.variables)
        if not all(isinstance(each, Symbol) for each in given.values()):
            raise InputError("a graph is composed with symbols. To run it on arrays, use eval().")
        renamed: Any = self._only_node() if name else None

        def rebuild(node: Any, inputs: list[Edge]) -> list[Edge] | None:
            if isinstance(node, Variable):
                return [given[node.name]._only_head()] if node.name in given else None
            if node is not renamed:
                return None
            copy = node.with_inputs(inputs)
            copy.name = name
            return [(copy, index) for index in range(node.visible)]

        return self._rebuilt(rebuild)

    def rewrite(self, replace: Callable[[NodeView], "Symbol | None"]) -> "Symbol":
        """A copy in which `replace(node)`, unless it is None, stands for each operator node."""

        def rebuild(node: Any, inputs: list[Edge]) -> Sequence[Edge] | None:
            if isinstance(node, Variable):
                return None
            symbols = [Symbol([edge]) for edge in inputs]
            new = replace(
                NodeView(node.operator.name, node.name, node.prop, dict(node.params), symbols)
            )
            if new is not None and len(new) != node.visible:
                raise ContractError(
                    f"{node.name} has {node.visible} outputs, but {new} has {len(new)}"
                )
            return None if new is None else new._heads

        return self._rebuilt(rebuild)

    def _optimized(self, is_train: bool) -> IndexedGraph:
        """The graph after the host's passes."""
        host = self._host()
        key = ("passes", is_train, *(id(each) for each, _ in host._passes))
        graph: IndexedGraph = self._graph.cached(key, self._apply_passes, host, is_train)
        return graph

    def _apply_passes(self, host: Host, is_train: bool) -> IndexedGraph:
        symbol = self
        for each, provider in host._passes:
            what = f"the pass {each.name!r}"
            with host:
                symbol = host._import(each.target, provider, what)(symbol, is_train)
            is_alike = isinstance(symbol, Symbol) and len(symbol) == len(self)
            if not is_alike or symbol._graph.variables.keys() - self._graph.variables.keys():
                raise ContractError(
                    f"{what} should return a Symbol with the same outputs and no new input"
                )
        return symbol._graph

    # Inference

    def _given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self._graph.arguments):
            raise InputError(f"{self} has only {len(self._graph.arguments)} arguments")
        binding.check_names(kwargs, self._graph.variables)
        given = dict(zip(self._graph.arguments, args, strict=False)) | dict(kwargs)
        return {name: value for name, value in given.items() if value is not None}

    def _given_shapes(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, PartialShape]:
        return {name: _as_shape(name, shape) for name, shape in self._given(args, kwargs).items()}

    def _grouped(self, facts: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        graph, slots = self._graph, self._graph.variable_slots
        arguments, states = ([facts[slots[n]] for n in g] for g in (graph.arguments, graph.states))
        return arguments, [facts[slot] for slot in graph.head_slots], states

    def infer_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes of the arguments, outputs and auxiliary states, from those of some arguments.

        If the arguments' shapes do not all follow, this warns and gives three Nones.
        """
        shapes = inference.infer_shapes(self._graph, self._given_shapes(args, kwargs))
        try:
            inference.require_shapes(self._graph, shapes)
        except ShapeError as error:
            warnings.warn(str(error), stacklevel=2)
            return None, None, None
        groups = self._grouped(shapes)
        for name, shape in zip(self.list_outputs(), groups[1], strict=True):
            if not inference.is_complete(shape):
                raise ShapeError(
                    f"the shape of {name} is known only as {shape}: it depends on the values, or "
                    "on an extent that was left open. Use infer_shape_partial."
                )
        return groups

    def infer_shape_partial(self, *args: Any, **kwargs: Any) -> Any:
        """As `infer_shape`, with 0 for an unknown extent and () for an unknown shape."""
        shapes = inference.infer_shapes(self._graph, self._given_shapes(args, kwargs), partial=True)
        return self._grouped([tuple(extent or 0 for extent in shape or ()) for shape in shapes])

    def infer_type_partial(self, *args: Any, **kwargs: Any) -> Any:
        """As `infer_type`, with None for an unknown dtype."""
        given = {name: as_dtype(dtype) for name, dtype in self._given(args, kwargs).items()}
        dtypes = inference.infer_dtypes(self._graph, given)
        return self._grouped([None if dtype is None else dtype.type for dtype in dtypes])

    def infer_type(self, *args: Any, **kwargs: Any) -> Any:
        """The dtypes of the arguments, outputs and auxiliary states, or three Nones."""
        groups = self.infer_type_partial(*args, **kwargs)
        return (None, None, None) if any(None in group for group in groups) else groups

    # Running

    def bind(
        self,
        ctx: Context | None,
        args: Any,
        args_grad: Any = None,
        grad_req: Any = "write",
        aux_states: Any = None,
        group2ctx: Any = None,
        shared_exec: Executor | None = None,
    ) -> Executor:
        """An executor on these very arrays, each group a list in order or a dict by name.

        Without gradients, the labels of losses may be left out. All executors share one memory
        pool and this symbol's plans, so `shared_exec` adds nothing; `group2ctx` has no effect.
        """
        ctx, graph = as_context(ctx), self._graph
        arrays = binding.arrays_by_name(args, graph.arguments, "args", ctx)
        arrays |= binding.arrays_by_name(aux_states or None, graph.states, "aux_states", ctx)
        grads = binding.arrays_by_name(args_grad or None, graph.arguments, "args_grad", ctx)
        requests = binding.requests_by_name(grad_req, graph.arguments)
        arrays = binding.fill_in_labels(graph, arrays, ctx, bool(grads.keys() & requests.keys()))
        return Executor(self, ctx, arrays, grads, requests)

    def simple_bind(
        self,
        ctx: Context | None,
        grad_req: Any = "write",
        type_dict: Mapping[str, Any] | None = None,
        stype_dict: Mapping[str, str] | None = None,
        group2ctx: Any = None,
        shared_arg_names: Sequence[str] | None = None,
        shared_exec: Executor | None = None,
        shared_buffer: dict[str, NDArray] | None = None,
        **shapes: Any,
    ) -> Executor:
        """An executor on new arrays of zeros, whose shapes follow from those given.

        The arguments in `shared_arg_names`, their gradients and the auxiliary states are those of
        `shared_exec`. Other arguments are taken from `shared_buffer` if they fit, and added to it.
        """
        ctx, graph = as_context(ctx), self._graph
        if set((stype_dict or {}).values()) - {"default"}:
            raise ParameterError(f"the only storage type is 'default', but got {stype_dict}")
        dtypes = {name: as_dtype(t) for name, t in self._given((), type_dict or {}).items()}
        specs = binding.complete_specs(graph, self._given_shapes((), shapes), dtypes, ctx)
        requests = binding.requests_by_name(grad_req, graph.arguments)
        arrays = {n: x for n, x in (shared_buffer or {}).items() if x._spec is specs.get(n)}
        grads = {}
        if shared_exec is not None:
            binding.check_names(shared_arg_names or (), shared_exec.arg_dict, "argument")
            names = specs.keys() & set(shared_arg_names or ())
            arrays |= {name: shared_exec.arg_dict[name] for name in names}
            arrays |= {n: x for n, x in shared_exec.aux_dict.items() if n in graph.states}
            grads = {
                n: g for n in names & requests.keys() if (g := shared_exec.grad_dict[n]) is not None
            }
        allocated = [name for name in specs if name not in arrays]
        arrays |= {name: binding.new_array(specs[name]) for name in allocated}
        grads |= {name: binding.new_array(specs[name]) for name in requests if name not in grads}
        if shared_buffer is not None:
            shared_buffer.update({n: arrays[n] for n in allocated if n not in graph.states})
        return Executor(self, ctx, arrays, grads, requests, set(allocated) - shapes.keys())

    def eval(self, ctx: Context | None = None, **arrays: Any) -> list[NDArray]:
        """Bind to these arrays, auxiliary states included, and run forward."""
        binding.check_names(arrays, self._graph.variables)
        return self.bind(ctx, arrays, aux_states=arrays).forward()

    # Files

    def tojson(self, remove_amp_cast: bool = True) -> str:
        """The graph in the JSON of MXNet 1.9.1."""
        return symbol_json.dumps(self._heads)

    def save(self, fname: str | os.PathLike[str], remove_amp_cast: bool = True) -> None:
        """Write `tojson()` to a file. If that fails, what the file held before stays whole."""
        with atomic_write(fname) as file:
            file.write(self.tojson().encode())

    def __reduce__(self) -> tuple[Any, ...]:
        return load_json, (self.tojson(),)

    def __copy__(self) -> "Symbol":
        def rebuild(node: Any, inputs: list[Edge]) -> list[Edge]:
            is_variable = isinstance(node, Variable)
            copy = (
                Variable(node.name, node.attributes, node.origin)
                if is_variable
                else node.with_inputs(inputs)
            )
            return [(copy, index) for index in range(node.visible)]

        return self._rebuilt(rebuild)

    def __deepcopy__(self, memo: Any) -> "Symbol":
        return self.__copy__()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __neg__(self) -> "Symbol": ...
        def __add__(self, other: Any) -> "Symbol": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __mod__ = __rmod__ = __pow__ = __rpow__ = __lt__ = __le__ = __gt__ = __ge__ = __add__


def _all_attributes(node: Variable | Operation) -> dict[str, str]:
    found = symbol_json.attributes_of(node)
    return found | {key: found[f"__{key}__"] for key in HIDDEN_KEYS if f"__{key}__" in found}


def _as_shape(name: str, shape: Any) -> PartialShape:
    """A shape as the user gives it, where 0 is an unknown extent."""
    try:
        extents = [operator.index(extent or 0) for extent in shape]
    except TypeError:
        raise ShapeError(
            f"the shape of {name} should be a tuple of integers, not {shape!r}"
        ) from None
    if any(extent < -1 for extent in extents):
        raise ShapeError(f"the shape of {name} has a negative extent: {shape}")
    return tuple(extent if extent > 0 else None for extent in extents) or None


def load_json(json_str: str | bytes) -> Symbol:
    """The symbol that `tojson` wrote, in any version of MXNet or here."""
    return Symbol(symbol_json.loads(json_str, "the JSON text"))


def load(fname: str | os.PathLike[str]) -> Symbol:
    """The symbol in a `-symbol.json` file. An error lists every operator that is missing."""
    with open(fname, "rb") as file:
        return Symbol(symbol_json.loads(file.read(), os.fspath(fname)))
