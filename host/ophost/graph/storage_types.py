"""What storage inference has decided for each node and each gradient of a program."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ophost.array.ndarray import NDArray
from ophost.contract.storage_inference import ask_backward, ask_forward, is_dense
from ophost.graph.indexed import IndexedGraph
from ophost.graph.node import Operation
from ophost.graph.planning import Program, Step


class NodeStorage(NamedTuple):
    """One node's storage types. A choice is "dense", "sparse" or "fallback"."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    choice: str
    #: The gradients that it gives its arguments. Empty if it takes no part in backward.
    gradients: tuple[str, ...] = ()
    backward_choice: str | None = None


def _stypes(program: Program, slots: Collection[int]) -> tuple[str, ...]:
    return tuple(getattr(program.specs[slot], "stype", "default") for slot in slots)


def _walk_back(program: Program) -> tuple[dict[int, str], dict[Step, tuple[list[str], str]]]:
    """The storage type of the gradient in each slot, and each step's gradients and choice.

    A head's gradient is taken to be stored as the head is.
    """
    heads = program.graph.head_slots
    arriving, steps = dict(zip(heads, _stypes(program, heads), strict=True)), {}
    for step in program.backward_steps:
        slots = step.outputs[: step.node.visible]
        incoming = [*map(arriving.get, slots, _stypes(program, slots))]
        if hasattr(step.plan, "backward_types"):
            types, choice = step.plan.backward_types(incoming)
            steps[step] = types.in_grads, choice
        else:
            steps[step] = (
                ["default"] * len(step.wanted),
                "dense" if is_dense(incoming) else "fallback",
            )
        for position, slot in step.targets:
            stype = steps[step][0][position]
            arriving[slot] = stype if arriving.get(slot, stype) == stype else "default"
    return arriving, steps


def node_storage(program: Program) -> dict[str, NodeStorage]:
    backward, found = _walk_back(program)[1], {}
    for step in program.steps:
        grads, backward_choice = backward.get(step, ([], None))
        found[step.node.name] = NodeStorage(
            step.node.operator.name,
            _stypes(program, step.inputs),
            _stypes(program, step.outputs[: step.node.visible]),
            getattr(step.plan, "choice", "dense"),
            tuple(grads),
            backward_choice,
        )
    return found


def _gives_sparse(node: Operation) -> bool:
    """Whether it has a sparse output for dense inputs."""
    return node.prop._infers_storage() and not is_dense(
        ask_forward(node.prop, node.names, ["default"] * len(node.inputs)).outputs
    )


def _starts_sparse(node: Operation) -> bool:
    """Whether it has a sparse output or gradient in a graph that is otherwise dense."""
    if not node.prop._infers_storage():
        return False
    given = (["default"] * n for n in (node.visible, len(node.inputs), len(node.names.outputs)))
    return _gives_sparse(node) or not is_dense(ask_backward(node.prop, node.names, *given).in_grads)


def gradient_stypes(
    graph: IndexedGraph, arrays: Mapping[str, NDArray], wanted: Collection[str]
) -> dict[str, str]:
    """How the gradient of each wanted argument arrives."""
    is_plain = is_dense([array.stype for array in arrays.values()])
    if not wanted or (is_plain and not any(map(_starts_sparse, graph.operations))):
        return dict.fromkeys(wanted, "default")
    ctx = next(iter(arrays.values())).context
    arriving = _walk_back(Program(graph, arrays, wanted, ctx))[0]
    return {name: arriving.get(graph.variable_slots[name], arrays[name].stype) for name in wanted}


def makes_sparse(graph: IndexedGraph) -> bool:
    return any(map(_gives_sparse, graph.operations))
