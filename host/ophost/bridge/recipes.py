"""What to run, before shapes are known: an operator with its parameters, or a graph."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ophost.array.spec import Spec, spec_of
from ophost.bridge.prepared import Layout, Prepared, PreparedOperator
from ophost.bridge.prepared_symbol import PreparedSymbol
from ophost.contract.array_op import ArrayOp
from ophost.contract.params import as_text
from ophost.dispatch.arguments import prop_for
from ophost.dispatch.invoke import plan_for
from ophost.dispatch.keys import exact_key, remember
from ophost.errors import FileFormatError, InputError, ParameterError, blame
from ophost.graph import binding
from ophost.graph.symbol import Symbol, load_json
from ophost.registry.host import Host, current_host
from ophost.runtime.context import CPU, Context
from ophost.runtime.dtypes import DType, Shape, as_dtype


class Recipe:
    """An operator or a graph on one host. It is hashable, and pickled as its `text`."""

    name: str
    host: Host
    _identity: tuple[Any, ...]

    def __init__(self) -> None:
        self._prepared: dict[Layout, Prepared] = {}

    def prepare(self, layout: Layout) -> Prepared:
        """The recipe made ready for inputs with this tuple of (shape, dtype) pairs. Cached."""
        prepared = self._prepared.get(layout)
        if prepared is None:
            try:
                prepared = self._prepare_on(CPU, layout)
            except Exception as error:
                blame(error, self.name, "the constructor or the inference")
                raise
            remember(self._prepared, layout, prepared)
        return prepared

    def _prepare_on(self, ctx: Context, layout: Layout) -> Prepared:
        with self.host:
            specs = [_spec(shape, dtype, ctx) for shape, dtype in layout]
            prepared = self._prepare(specs, [tuple(shape) for shape, _ in layout])
        prepared.on = functools.cache(functools.partial(self._prepare_on, layout=layout))
        return prepared

    @functools.cached_property
    def text(self) -> str:
        """JSON that `from_text` reads. It names operators, but neither a host nor any code."""
        return json.dumps(self._fields())

    @staticmethod
    def from_text(text: str) -> "Recipe":
        """The recipe that `text` describes, on the current host."""
        host = current_host()
        recipe: Recipe | None = host._calls.get(("recipe", text))
        if recipe is None:
            recipe = _parse(text)
            remember(host._calls, ("recipe", text), recipe)
        return recipe

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._identity == other._identity

    def __repr__(self) -> str:
        return f"<Recipe {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe.from_text, (self.text,)

    def __deepcopy__(self, memo: Any) -> "Recipe":
        return self  # it never changes, and so a copy stays on the same host

    def _prepare(self, specs: list[Spec], shapes: list[Shape]) -> Prepared:
        raise NotImplementedError

    def _fields(self) -> dict[str, Any]:
        raise NotImplementedError


class OperatorRecipe(Recipe):
    """One operator with its parameters. `arrange` makes these."""

    def __init__(
        self, name: str, is_custom: bool, params: dict[str, Any], absent: tuple[str, ...]
    ) -> None:
        super().__init__()
        self.host = host = current_host()
        self._operator = host._resolve_op_type(name) if is_custom else host._resolve_name(name)
        self.name, self._absent = self._operator.name, absent
        # A list among the parameters is the caller's, who may change it.
        self.params = {key: _copied(value) for key, value in params.items()}
        self.parameter_names = self._operator.parameter_names
        self._lookup = {"op_type" if is_custom else "op": name}
        self._identity = (self._operator, absent, *exact_key(params, frozenset()))

    @classmethod
    def of(
        cls, name: str, is_custom: bool, params: dict[str, Any], absent: tuple[str, ...]
    ) -> "OperatorRecipe":
        """The host's own recipe for this call, which remembers what has been prepared."""
        recipe = cls(name, is_custom, params, absent)
        key = ("recipe", *recipe._identity)
        known: OperatorRecipe = recipe.host._plans.get(key, recipe)
        remember(recipe.host._plans, key, known)
        return known

    @property
    def states(self) -> list[str]:
        """The names of the auxiliary states."""
        count = len(self._operator.declared_inputs) - len(self._absent)
        try:
            return prop_for(self._operator, self.params, count, self._absent)[1].states.copy()
        except Exception as error:
            blame(error, self.name, "the constructor")
            raise

    def _prepare(self, specs: list[Spec], shapes: list[Shape]) -> Prepared:
        operator, params = self._operator, self.params
        values = {name: params[name] for name in operator.runtime_fields & params.keys()}
        plan = plan_for(operator, specs, params, self._absent, CPU)
        plan = plan.inner or plan  # the caller needs the results at once
        return PreparedOperator(plan, values, self.host, shapes)

    def _fields(self) -> dict[str, Any]:
        convert = _as_json if issubclass(self._operator.cls, ArrayOp) else as_text
        params = {name: convert(value) for name, value in self.params.items()}
        return {**self._lookup, "params": params, "absent": self._absent}


class SymbolRecipe(Recipe):
    """A whole graph as one operator. Its inputs are `arguments`, then `states`."""

    def __init__(self, symbol: Symbol) -> None:
        super().__init__()
        if not isinstance(symbol, Symbol):
            raise InputError(f"expected a Symbol, but got a {type(symbol).__name__}")
        self.symbol, self.host, self.name = symbol, symbol._host(), repr(symbol)
        self._identity = (symbol._graph,)
        self.arguments, self.states = symbol.list_arguments(), symbol.list_auxiliary_states()
        graph = symbol._graph
        #: The arguments that only a loss reads, which inference does not need.
        self.labels = [name for name in self.arguments if name in graph.labels()]
        #: The arguments that are learnt parameters, by MXNet's naming.
        self.weights = [name for name in self.arguments if graph.is_weight(name)]

    def complete(self, known: Mapping[str, tuple[Shape, Any]]) -> dict[str, tuple[Shape, DType]]:
        """The shape and dtype of every input, from those of some."""
        graph = self.symbol._graph
        binding.check_names(known, graph.variables)
        given = {name: _spec(*pair) for name, pair in known.items()}
        shapes = {name: spec.shape for name, spec in given.items()}
        specs = binding.complete_specs(graph, shapes, {n: s.dtype for n, s in given.items()}, CPU)
        return {name: (spec.shape, spec.dtype) for name, spec in specs.items()}

    def _prepare(self, specs: list[Spec], shapes: list[Shape]) -> Prepared:
        return PreparedSymbol(self.name, self.symbol, specs, shapes)

    def _fields(self) -> dict[str, Any]:
        return {"symbol": json.loads(self.symbol.tojson())}


def _spec(shape: Shape, dtype: Any, ctx: Context = CPU) -> Spec:
    return spec_of(tuple(map(int, shape)) or (1,), as_dtype(dtype), ctx)


def _copied(value: Any) -> Any:
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [*map(_as_json, value)]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype | type):
        return as_dtype(value).name
    if value is None or isinstance(value, int | float | str):
        return value
    raise ParameterError(f"a parameter that is a {type(value).__name__} cannot be written as text")


def _from_json(value: Any) -> Any:
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


def _parse(text: str) -> Recipe:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    match fields:
        case {"symbol": dict(graph)}:
            return SymbolRecipe(load_json(json.dumps(graph)))
        case {"params": dict(params), "absent": list(absent)} if fields.keys() & {"op", "op_type"}:
            name = fields.get("op_type", fields.get("op"))
            params = {key: _from_json(value) for key, value in params.items()}
            return OperatorRecipe.of(str(name), "op_type" in fields, params, tuple(absent))
    raise FileFormatError(f"this is not the text of a recipe: {text!r:.80}")
