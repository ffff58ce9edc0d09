"""Apply the host's passes to a graph that is about to run."""

import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ophost.array.ndarray import NDArray
from ophost.array.storage import Storage
from ophost.errors import ContractError, OphostError
from ophost.graph.constants import Constants
from ophost.graph.node_view import bound_specs
from ophost.graph.planning import Program
from ophost.registry.host import Host
from ophost.runtime.context import Context

if TYPE_CHECKING:
    from ophost.graph.symbol import Symbol


def optimized(
    symbol: "Symbol", host: Host, arrays: Mapping[str, NDArray], ctx: Context, is_train: bool
) -> "Symbol":
    """The symbol after the passes. They run again only if something that they can see differs."""
    graph = symbol._graph
    if not host.passes or any(array.stype != "default" for array in arrays.values()):
        return symbol
    specs = {name: arrays[name]._spec for name in graph.variables}
    seen = (spec if graph.is_weight(name) else spec.dtype for name, spec in specs.items())

    def apply() -> "Symbol":
        token = bound_specs.set(specs)
        try:
            with host, ctx:
                return _apply(symbol, host, is_train)
        finally:
            bound_specs.reset(token)

    result: Symbol = graph.cached(("passes", host._epoch, ctx, is_train, *seen), apply)
    return result


def _apply(original: "Symbol", host: Host, is_train: bool) -> "Symbol":
    symbol = original
    for each, provider in host._passes:
        what = f"the pass {each.name!r}"
        rewrite = host._import(each.target, provider, what)
        try:
            symbol = rewrite(symbol, is_train)
        except Exception as error:
            error.add_note(f"raised in {what} of '{provider}'")
            raise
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
        graph = optimized(symbol, host, arrays, ctx, is_train or bool(wanted))._graph
    except OphostError:
        Program(symbol._graph, arrays, wanted, ctx)
        raise
    if graph is symbol._graph:
        return Program(graph, arrays, wanted, ctx)
    try:
        constants = None if is_train or wanted else graph.cached("constants", Constants, graph)
        if constants is None or not constants.names:
            return Program(graph, arrays, wanted, ctx)
        return _with_constants(constants, arrays, ctx)
    except OphostError as error:
        cause = error
    program = Program(symbol._graph, arrays, wanted, ctx)
    warnings.warn(f"the graph runs without passes, after which: {cause}", RuntimeWarning, 2)
    return program


def _with_constants(constants: Constants, arrays: Mapping[str, NDArray], ctx: Context) -> Program:
    first = Program(constants.graph, arrays, (), ctx)
    nothing: Any = None  # a program looks only at the specs
    stand_ins = {}
    for name, slot in zip(constants.names, constants.graph.head_slots, strict=True):
        if (spec := first.specs[slot]) is None:
            raise ContractError("the shape of a constant depends on its values")
        stand_ins[name] = NDArray(nothing, spec, Storage())
    program = Program(constants.rest, {**arrays, **stand_ins}, (), ctx)
    program.constants = constants, first
    return program
