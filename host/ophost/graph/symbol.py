"""Symbol: some outputs of a graph. `ophost.sym` attaches arithmetic and the operator methods."""

import functools
import importlib
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ophost.array.atomic import atomic_write
from ophost.array.ndarray import NDArray
from ophost.contract.inference import PartialShape
from ophost.errors import (
    BoundsError,
    InputError,
    ParameterError,
    ShapeError,
    suggest,
)
from ophost.graph import binding, inference, rewriting, symbol_json
from ophost.graph.binding import Binding
from ophost.graph.executor import Executor
from ophost.graph.indexed import IndexedGraph
from ophost.graph.naming import checked_attributes
from ophost.graph.node import (
    HIDDEN_KEYS,
    Edge,
    Operation,
    Variable,
    stored_attributes,
    stored_key,
)
from ophost.graph.node_view import NodeView, rewritten
from ophost.registry.host import Host, current_host
from ophost.runtime.context import Context, as_context
from ophost.runtime.dtypes import as_dtype


@functools.cache
def _attach_methods() -> None:
    """A symbol may be made before `ophost.sym` is imported, as when it is unpickled."""
    importlib.import_module("ophost.sym")


class Symbol:
    """One or more outputs of a graph of operators, to be bound to arrays and run."""

    __array_ufunc__ = None  # `np.float32(2) * symbol` comes to us

    def __init__(self, heads: Iterable[Edge]) -> None:
        self._heads = tuple(heads)
        _attach_methods()

    @functools.cached_property
    def _graph(self) -> IndexedGraph:
        return IndexedGraph(self._heads)

    def _host(self) -> Host:
        """The host that made the symbol. Its arithmetic, methods and executors keep to that."""
        nodes = (node for node, _ in self._heads if isinstance(node, Operation))
        return next((node.operator.host for node in nodes), current_host())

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

    @property
    def node(self) -> NodeView | None:
        """The operator node whose outputs these are, or None for a variable or a group."""
        node = self._only_node()
        return NodeView(node, type(self)) if isinstance(node, Operation) else None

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
        return Symbol(edge for node in self._graph.nodes for edge in rewriting.outputs_of(node))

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
        if not isinstance(index, numbers.Integral):
            raise InputError(f"an output is picked by a number, a name or a slice, not {index!r}")
        if not -len(self) <= index < len(self):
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

    def list_attr(self, recursive: bool = False) -> dict[str, str]:
        if recursive:
            raise ParameterError("list_attr tells of one node. Use attr_dict() for all of them.")
        node = self._only_node()
        return _all_attributes(node) if node else {}

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """The attributes of every node that has any, by its name."""
        return {n.name: found for n in self._graph.nodes if (found := _all_attributes(n))}

    def _set_attr(self, **attributes: str) -> None:
        self._only_head()[0].attributes.update(stored_attributes(checked_attributes(attributes)))
        vars(self).pop("_graph", None)
        IndexedGraph.attribute_epoch = object()

    # New graphs from this one

    def __call__(self, *args: "Symbol", name: str | None = None, **kwargs: "Symbol") -> "Symbol":
        """A copy in which these symbols replace the arguments, given in order or by name."""
        given = self._given(args, kwargs)
        if not all(isinstance(each, Symbol) for each in given.values()):
            raise InputError("a graph is composed with symbols. To run it on arrays, use eval().")
        heads = rewriting.substituted(self._heads, {n: s._only_head() for n, s in given.items()})
        has_one_node = isinstance(self._only_node(), Operation)
        return Symbol(rewriting.renamed(heads, name) if name and has_one_node else heads)

    def rewrite(self, replace: Callable[[NodeView], "Symbol | None"]) -> "Symbol":
        """A copy in which `replace(node)`, unless it is None, stands for each operator node."""
        return rewritten(self, replace)

    def has_operator(self, *classes: type) -> bool:
        """Whether any node is exactly one of these operators, so that a pass need look at it."""
        return not self._graph.operator_classes.isdisjoint(classes)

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
        given = self._given(args, kwargs)
        return {name: binding.as_shape(name, shape) for name, shape in given.items()}

    def _inferred(self, infer: Callable[..., Any], given: dict[str, Any], *options: Any) -> Any:
        graph = self._graph
        key = infer, graph.attribute_epoch, self._host()._epoch, options, *given.items()
        return graph.cached(key, infer, graph, given, *options)

    def _grouped(self, facts: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        graph, slots = self._graph, self._graph.variable_slots
        arguments, states = ([facts[slots[n]] for n in g] for g in (graph.arguments, graph.states))
        return arguments, [facts[slot] for slot in graph.head_slots], states

    def infer_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes of the arguments, outputs and auxiliary states, from those of some arguments.

        If the arguments' shapes do not all follow, this warns and gives three Nones.
        """
        shapes = self._inferred(inference.infer_shapes, self._given_shapes(args, kwargs))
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
        shapes = self._inferred(inference.infer_shapes, self._given_shapes(args, kwargs), True)
        return self._grouped([tuple(extent or 0 for extent in shape or ()) for shape in shapes])

    def infer_type_partial(self, *args: Any, **kwargs: Any) -> Any:
        """As `infer_type`, with None for an unknown dtype."""
        given = {name: as_dtype(dtype) for name, dtype in self._given(args, kwargs).items()}
        dtypes = self._inferred(inference.infer_dtypes, given)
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
        ctx = as_context(ctx)
        bound = binding.bind_given(self._graph, ctx, args, args_grad, grad_req, aux_states)
        return Executor(self, ctx, *bound)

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
        stypes = self._given((), stype_dict or {})
        dtypes = {name: as_dtype(t) for name, t in self._given((), type_dict or {}).items()}
        # As in MXNet, the shapes for a whole network also serve a part of it.
        known = {name: shape for name, shape in shapes.items() if name in graph.variables}
        try:
            specs = binding.complete_specs(graph, self._given_shapes((), known), dtypes, ctx)
        except ShapeError:
            binding.check_names(shapes, graph.variables)  # a misspelt name is the likely cause
            raise
        specs = {
            name: spec.stored_as(stypes.get(name) or graph.variables[name].stored_stype())
            for name, spec in specs.items()
        }
        shared = Binding({}, {}, {}, {})
        if shared_exec is not None:
            binding.check_names(shared_arg_names or (), shared_exec.arg_dict, "argument")
            shared = shared_exec._shared(specs.keys() & set(shared_arg_names or ()), graph.states)
        for name, array in (shared_buffer or {}).items():
            if name in specs and binding.fits(array, specs[name]):
                shared.arrays.setdefault(name, array)
        requests = binding.requests_by_name(grad_req, graph.arguments)
        bound = binding.bind_new(graph, specs, shapes, requests, shared)
        if shared_buffer is not None:
            new = (name for name in graph.arguments if name not in shared.arrays)
            shared_buffer.update({name: bound.arrays[name] for name in new})
        return Executor(self, ctx, *bound)

    def eval(self, ctx: Context | None = None, **arrays: Any) -> list[NDArray]:
        """Bind to these arrays, auxiliary states included, and run forward."""
        return self.bind(ctx, arrays, aux_states=arrays).forward()

    # Files

    def tojson(self, remove_amp_cast: bool = True) -> str:
        """The graph in the JSON of MXNet 1.9.1."""
        return symbol_json.dumps(self._graph)

    def save(self, fname: str | os.PathLike[str], remove_amp_cast: bool = True) -> None:
        """Write `tojson()` to a file. If that fails, what the file held before stays whole."""
        with atomic_write(fname) as file:
            file.write(self.tojson().encode())

    def __reduce__(self) -> tuple[Any, ...]:
        return load_json, (self.tojson(),)

    def __copy__(self) -> "Symbol":
        return Symbol(rewriting.copied(self._heads))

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


def load_json(json_str: str | bytes) -> Symbol:
    """The symbol that `tojson` wrote, in any version of MXNet or here."""
    return Symbol(symbol_json.loads(json_str, "the JSON text"))


def load(fname: str | os.PathLike[str]) -> Symbol:
    """The symbol in a `-symbol.json` file. An error lists every operator that is missing."""
    with open(fname, "rb") as file:
        return Symbol(symbol_json.loads(file.read(), os.fspath(fname)))
