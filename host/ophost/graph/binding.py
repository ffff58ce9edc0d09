"""Find or make an array for every input of a graph."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ophost.array.ndarray import NDArray, borrow
from ophost.array.sparse import zeros_of
from ophost.array.spec import Spec, spec_of
from ophost.contract.inference import PartialShape
from ophost.dispatch.gradient_arrays import checked_request
from ophost.errors import DeviceError, InputError, ShapeError, suggest
from ophost.graph.indexed import IndexedGraph
from ophost.graph.inference import infer_dtypes, infer_shapes, is_complete, require_shapes
from ophost.graph.storage_types import gradient_stypes
from ophost.runtime.context import Context
from ophost.runtime.dtypes import FLOAT32, DType


class Binding(NamedTuple):
    """The arrays of an executor, by name."""

    arrays: dict[str, NDArray]  # arguments and auxiliary states
    grads: dict[str, NDArray]
    requests: dict[str, str]
    blank: dict[str, NDArray]  # weights that are zeros only because nothing has set them yet


def check_names(given: Collection[str], known: Collection[str], what: str = "input") -> None:
    for name in given:
        if name not in known:
            hint = suggest(name, known) or f" It has {', '.join(list(known)[:20])}."
            raise InputError(f"the graph has no {what} {name!r}.{hint}")


def by_name(given: Any, names: Sequence[str], what: str) -> dict[str, Any]:
    """A list in the order of `names`, or a dict, as a dict of those names that it has."""
    if given is None or isinstance(given, Mapping):
        return {name: given[name] for name in names if given and given.get(name) is not None}
    if not isinstance(given, list | tuple) or len(given) != len(names):
        raise InputError(f"{what} should be a dict, or a list for {', '.join(names)}")
    return {name: value for name, value in zip(names, given, strict=True) if value is not None}


def as_shape(name: str, shape: Any) -> PartialShape:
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


def as_array(value: Any, name: str) -> NDArray:
    if not isinstance(value, NDArray | np.ndarray):
        raise InputError(f"{name} should be an array, but is a {type(value).__name__}")
    return value if isinstance(value, NDArray) else borrow(value)


def arrays_by_name(given: Any, names: Sequence[str], what: str, ctx: Context) -> dict[str, NDArray]:
    arrays = {name: as_array(value, name) for name, value in by_name(given, names, what).items()}
    for name, array in arrays.items():
        if array.context is not ctx:
            raise DeviceError(f"{name} is on {array.context}, not {ctx}. Use as_in_context().")
    return arrays


def requests_by_name(grad_req: Any, names: Sequence[str]) -> dict[str, str]:
    """The arguments whose gradient is wanted, each with "write" or "add"."""
    given = [grad_req] * len(names) if isinstance(grad_req, str) else grad_req
    requests = by_name(given, names, "grad_req").items()
    return {name: request for name, request in requests if checked_request(request) != "null"}


def complete_specs(
    graph: IndexedGraph,
    shapes: Mapping[str, PartialShape],
    dtypes: Mapping[str, DType],
    ctx: Context,
    fallbacks: Mapping[str, PartialShape] | None = None,
) -> dict[str, Spec]:
    """A spec for every variable. `fallbacks` are shapes for those that inference leaves open."""
    fallbacks, slots = fallbacks or {}, graph.variable_slots

    def infer() -> dict[str, Spec]:
        found = infer_shapes(graph, shapes)
        if late := {n: s for n, s in fallbacks.items() if not is_complete(found[slots[n]])}:
            found = infer_shapes(graph, {**late, **shapes})
        require_shapes(graph, found)
        types = dict(dtypes)
        if types.keys() != slots.keys():
            inferred: list[Any] = infer_dtypes(graph, dtypes, FLOAT32)
            types = {name: inferred[slot] for name, slot in slots.items()}
        return {name: spec_of(found[slot], types[name], ctx) for name, slot in slots.items()}

    given = (tuple(group.items()) for group in (shapes, dtypes, fallbacks))
    key = ("specs", graph.attribute_epoch, ctx, *given)
    specs: dict[str, Spec] = graph.cached(key, infer)
    return specs


def new_array(spec: Spec) -> NDArray:
    return zeros_of(spec)


def bind_given(
    graph: IndexedGraph, ctx: Context, args: Any, args_grad: Any, grad_req: Any, aux_states: Any
) -> Binding:
    arrays = arrays_by_name(args, graph.arguments, "args", ctx)
    arrays |= arrays_by_name(aux_states or None, graph.states, "aux_states", ctx)
    grads = arrays_by_name(args_grad or None, graph.arguments, "args_grad", ctx)
    requests = requests_by_name(grad_req, graph.arguments)
    arrays = _fill_in_labels(graph, arrays, ctx, bool(grads.keys() & requests.keys()))
    return Binding(arrays, grads, requests, {})


def bind_new(
    graph: IndexedGraph,
    specs: Mapping[str, Spec],
    inputs: Collection[str],
    requests: dict[str, str],
    shared: Binding,
) -> Binding:
    """Zeros for all that `shared` lacks. `inputs` are the variables that the user will feed."""
    new = {name: new_array(spec) for name, spec in specs.items() if name not in shared.arrays}
    stypes = gradient_stypes(graph, shared.arrays | new, requests)
    grads = {n: new_array(specs[n].stored_as(stypes[n])) for n in requests if n not in shared.grads}
    blank = {
        name: array
        for name, array in new.items()
        if graph.is_weight(name) or not (name in inputs or graph.follows_batch(name))
    }
    return Binding(shared.arrays | new, shared.grads | grads, requests, shared.blank | blank)


def still_blank(blank: Mapping[str, NDArray], bound: Mapping[str, NDArray]) -> list[str]:
    """Those of the arrays that are still bound, and that nothing has written."""
    return [
        name
        for name, array in blank.items()
        if bound.get(name) is array and not array._storage.version and not array._storage.exposed
    ]


def _fill_in_labels(
    graph: IndexedGraph, arrays: dict[str, NDArray], ctx: Context, is_training: bool
) -> dict[str, NDArray]:
    """An array for every variable. Only inference may go without its losses' labels."""
    missing = [name for name in graph.variables if name not in arrays]
    if required := [name for name in missing if is_training or name not in graph.labels()]:
        raise InputError(f"no array was given for {', '.join(required[:20])}")
    if not missing:
        return arrays
    shapes = {name: array.shape for name, array in arrays.items()}
    specs = complete_specs(graph, shapes, {n: x._spec.dtype for n, x in arrays.items()}, ctx)
    return arrays | {name: new_array(specs[name]) for name in missing}


def refitted_specs(
    graph: IndexedGraph,
    arrays: Mapping[str, NDArray],
    shapes: Mapping[str, PartialShape],
    ctx: Context,
    is_free: Collection[str] = (),
) -> dict[str, Spec]:
    """Every variable's spec once some have new shapes. Labels and states follow; weights cannot."""
    old = {name: array.shape for name, array in arrays.items() if name not in shapes}
    loose = {n: s for n, s in old.items() if n in is_free or graph.follows_batch(n)}
    fixed = {name: shape for name, shape in old.items() if name not in loose}
    dtypes = {name: array._spec.dtype for name, array in arrays.items()}
    specs = complete_specs(graph, {**fixed, **shapes}, dtypes, ctx, loose)
    return {name: spec.stored_as(arrays[name].stype) for name, spec in specs.items()}


def fits(array: NDArray, spec: Spec) -> bool:
    found = array.shape, array._spec.dtype, array.context, array.stype
    return found == (spec.shape, spec.dtype, spec.ctx, spec.stype)


def check_shape(name: str, given: NDArray, bound: NDArray) -> None:
    if given.shape != bound.shape:
        raise ShapeError(f"{name} should be {bound.shape}, but is {given.shape}")
