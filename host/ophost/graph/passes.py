"""Apply the host's passes to a graph that is about to run."""

import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ophost.array.ndarray import NDArray
from ophost.array.storage import Storage
from ophost.contract.inference import PartialShape
from ophost.dispatch.keys import remember
from ophost.errors import ContractError, OphostError
from ophost.graph.constants import Constants
from ophost.graph.naming import NameManager
from ophost.graph.node_view import known_variables
from ophost.graph.planning import Program
from ophost.graph.storage_types import makes_sparse
from ophost.registry.host import Host
from ophost.runtime.context import Context
from ophost.runtime.dtypes import DType

if TYPE_CHECKING:
    from ophost.graph.symbol import Symbol


def optimized(
    symbol: "Symbol",
    host: Host,
    ctx: Context,
    is_train: bool,
    dtypes: Mapping[str, DType | None],
    shapes: Mapping[str, PartialShape],
) -> "Symbol":
    """The symbol after the passes. They run again only if something that they can see differs."""
    graph = symbol._graph
    weights = {name: shape for name, shape in shapes.items() if graph.is_weight(name)}

    def apply() -> "Symbol":
        token = known_variables.set((dtypes, weights))
        try:
            with host, ctx, NameManager():  # the program's automatic names must not be used up
                return _apply(symbol, host, is_train)
        finally:
            known_variables.reset(token)

    key = "passes", host._epoch, ctx, is_train, *dtypes.values(), *weights.values()
    result: Symbol = graph.cached(key, apply) if host.passes else symbol
    return result


def optimized_for(
    symbol: "Symbol", host: Host, ctx: Context, is_train: bool, arrays: Mapping[str, NDArray]
) -> "Symbol":
    specs = {name: arrays[name]._spec for name in symbol._graph.variables}
    if any(spec.stype != "default" for spec in specs.values()):
        return symbol
    if symbol._graph.cached("makes sparse", makes_sparse, symbol._graph):
        return symbol
    dtypes = {name: spec.dtype for name, spec in specs.items()}
    return optimized(symbol, host, ctx, is_train, dtypes, {n: s.shape for n, s in specs.items()})


def _apply(original: "Symbol", host: Host, is_train: bool) -> "Symbol":
    symbol = original
    for each, provider in host._passes:
        what = f"the pass {each.name!r}"
        key = "pass", id(each)
        if (found := host._plans.get(key)) is None:
            found = host._import(each.target, provider, what), each  # which keeps its id in use
            remember(host._plans, key, found)
        try:
            symbol = found[0](symbol, is_train)
        except Exception as error:
            error.add_note(f"raised in {what} of '{provider}'")
            raise
        if symbol is original:
            continue
        is_alike = isinstance(symbol, type(original)) and len(symbol) == len(original)
        if not is_alike or symbol._graph.variables.keys() - original._graph.variables.keys():
            raise ContractError(
                f"{what} should return a Symbol with the same outputs and no new input"
            )
    return symbol


def optimized_program(
    symbol: "Symbol",
    host: Host,
    arrays: Mapping[str, NDArray],
    ctx: Context,
    is_train: bool,
    wanted: Collection[str],
) -> Program:
    """The program of the graph after the passes. A fault is told of the graph as it was written."""
    try:
        graph = optimized_for(symbol, host, ctx, is_train or bool(wanted), arrays)._graph
    except OphostError:
        Program(symbol._graph, arrays, wanted, ctx)
        raise
    if graph is symbol._graph:
        return Program(graph, arrays, wanted, ctx)
    try:
        constants = None if is_train or wanted else graph.cached("constants", Constants, graph)
        split = _with_constants(constants, arrays, ctx) if constants and constants.names else None
        return split or Program(graph, arrays, wanted, ctx)
    except OphostError as error:
        cause = error
    program = Program(symbol._graph, arrays, wanted, ctx)
    warnings.warn(f"the graph runs without passes, after which: {cause}", RuntimeWarning, 2)
    return program


def _with_constants(
    constants: Constants, arrays: Mapping[str, NDArray], ctx: Context
) -> Program | None:
    """None if the shape of a constant depends on its values."""
    first = Program(constants.graph, arrays, (), ctx)
    nothing: Any = None  # a program looks only at the specs
    stand_ins = {}
    for name, slot in zip(constants.names, constants.graph.head_slots, strict=True):
        if (spec := first.specs[slot]) is None:
            return None
        stand_ins[name] = NDArray(nothing, spec, Storage())
    program = Program(constants.rest, {**arrays, **stand_ins}, (), ctx)
    program.constants = constants, first
    return program
