"""Apply the host's passes to a graph that is about to run."""

from typing import TYPE_CHECKING

from ophost.errors import ContractError
from ophost.graph.indexed import IndexedGraph
from ophost.registry.host import Host

if TYPE_CHECKING:
    from ophost.graph.symbol import Symbol


def optimized(symbol: "Symbol", host: Host, is_train: bool) -> IndexedGraph:
    """The graph after the passes, which run once for each mode until the host's list changes."""
    results, passes = symbol._graph.after_passes, host._passes
    if is_train not in results or results[is_train][0] is not passes:
        results[is_train] = passes, _apply(symbol, host, is_train)
    return results[is_train][1]


def _apply(original: "Symbol", host: Host, is_train: bool) -> IndexedGraph:
    symbol = original
    for each, provider in host._passes:
        what = f"the pass {each.name!r}"
        rewrite = host._import(each.target, provider, what)
        try:
            with host:
                symbol = rewrite(symbol, is_train)
        except Exception as error:
            error.add_note(f"raised in {what} of '{provider}'")
            raise
        is_alike = isinstance(symbol, type(original)) and len(symbol) == len(original)
        if not is_alike or symbol._graph.variables.keys() - original._graph.variables.keys():
            raise ContractError(
                f"{what} should return a Symbol with the same outputs and no new input"
            )
    return symbol._graph
