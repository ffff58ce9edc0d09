"""Turn a graph and its inputs' specs into flat lists of steps, forward and backward."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec
from ophost.contract.array_plan import ArrayPlan
from ophost.contract.plan import Gradients
from ophost.contract.saving import SavedCall
from ophost.dispatch.invoke import plan_for
from ophost.errors import ShapeError
from ophost.graph import overlap
from ophost.graph.constants import Constants
from ophost.graph.indexed import IndexedGraph
from ophost.graph.inference import infer_shapes, is_complete, open_shape
from ophost.graph.node import Operation
from ophost.runtime.context import Context

Gather = Callable[[list[Any]], list[Any]]


def _gatherer(slots: Sequence[int]) -> Gather:
    """A function that picks these slots out of a list, as a new list."""
    if not slots or list(slots) == list(range(slots[0], slots[0] + len(slots))):
        return itemgetter(slice(slots[0], slots[-1] + 1) if slots else slice(0))
    pick = itemgetter(*slots)
    return lambda values: [*pick(values)]


class _LatePlan:
    """Stands in for the plan of a node whose inputs' shapes are known only once it runs."""

    is_stateless = has_open_state = False
    inner = None
    table_bytes = 0

    def __init__(self, node: Operation, params: dict[str, Any], ctx: Context) -> None:
        self._node, self._params, self._ctx = node, params, ctx
        self.kept_arguments: list[tuple[int, str]] = []  # its own SavedCall keeps them
        self.kept_outputs: list[tuple[int, str]] = []
        self.input_stand_ins = [None] * len(node.inputs)
        self.output_stand_ins = [None] * len(node.names.outputs)

    def static_specs(self) -> list[None]:
        return self.output_stand_ins

    def overwritable_input(self, keep: bool) -> None:
        return None

    def start(self, values: dict[str, Any] | None) -> dict[str, Any]:
        return {"values": values, "plan": None}

    def forward(
        self, state: dict[str, Any], inputs: list[NDArray], is_train: bool, keep: bool, *rest: Any
    ) -> list[NDArray]:
        node, specs = self._node, [array._spec for array in inputs]
        plan = plan_for(node.operator, specs, self._params, node.absent, self._ctx)
        if plan is not state["plan"]:
            state.update(plan=plan, own=plan.start(state["values"]))
        plan = node.operator.host._observers.fit(plan, node.name)
        outputs = plan.forward(state["own"], inputs, is_train, keep)
        state["saved"] = SavedCall(plan, state["own"], inputs, outputs, is_train) if keep else None
        return outputs

    def backward(
        self, state: Any, out_grads: Any, inputs: Any, outputs: Any, wanted: Any, is_train: bool
    ) -> Gradients:
        grads: Gradients = state["saved"](out_grads, wanted)
        return grads


class Step:
    """One node, and where in the list of values it finds and leaves things."""

    gather: Gather
    written: slice  # the outputs that forward returns
    gather_inputs: Gather  # for backward: the kept arrays, and stand-ins for the rest
    gather_outputs: Gather

    def __init__(
        self, number: int, node: Operation, plan: Any, inputs: list[int], outputs: range
    ) -> None:
        self.number, self.first, self.has_one_output = number, outputs.start, node.visible == 1
        self.node, self.inputs, self.outputs = node, inputs, outputs
        self.plan = node.operator.host._observers.fit(plan, node.name)
        self.visible = slice(outputs.start, outputs.start + node.visible)
        self.specs: list[Spec | None] = plan.static_specs()[: node.visible]
        runtime = node.operator.runtime_fields
        self.runtime_values = {k: v for k, v in node.params.items() if k in runtime} or None
        self.is_loss = not node.prop._needs_top_grad()
        self.wanted = [False] * len(node.names.arguments)
        self.keep = False  # it takes part in backward
        self.is_lent = False
        self.overwrites: int | None = None  # the input whose memory takes the output
        self.frozen: list[int] = []  # outputs to make read-only
        self.dead: list[int] = []  # values that nothing needs once it has run
        self.targets: list[tuple[int, int]] = []  # each wanted input's position and slot


def _returns_view(step: Step) -> bool:
    return bool(step.plan.is_stateless and step.plan.prop.returns_view)


def _may_only_reshape(step: Step) -> bool:
    """Whether its one output has the elements of its first input in another shape."""
    plan = step.plan
    if type(plan) is not ArrayPlan or not step.inputs or len(step.outputs) > 1:
        return False
    before, after = plan.in_specs[0], plan.out_specs[0]
    if after is None or after.shape == before.shape:
        return False
    return before.ctx.is_cpu and math.prod(after.shape) == math.prod(before.shape)


class Program:
    """The steps for one graph on inputs of fixed specs. It is shared, and never changes."""

    #: If some of its variables are computed from the weights: which, and the program for them.
    constants: tuple[Constants, "Program"] | None = None
    #: The same for all of one symbol's programs on these specs, whose steps share their operators.
    states_key: object = None

    def __init__(
        self,
        graph: IndexedGraph,
        arrays: Mapping[str, NDArray],
        wanted: Collection[str],
        ctx: Context,
    ) -> None:
        self.graph, specs = graph, {name: arrays[name]._spec for name in graph.variables}
        self.specs: list[Spec | None] = [None] * graph.size
        for name, slot in graph.variable_slots.items():
            self.specs[slot] = specs[name]
        self.steps = self._plan_nodes(specs, ctx)
        self.backward_steps = self._choose_backward_steps(wanted)
        #: The steps that run on the engine.
        self.queued = [*filter(overlap.is_queued, self.steps)]
        if self.queued:
            self._overlap()
        #: The values before a run: nothing in the graph's own slots, then the stand-ins.
        self.initial: list[Any] = [None] * graph.size
        kept = self._arrange_backward()
        self.kept_arguments = [n for n in graph.arguments if graph.variable_slots[n] in kept]
        self._arrange_forward(kept)
        #: Operators that may have put on `self` a value that the user can change, with its slots.
        self.watched = self._find_watched(kept)
        #: Each head's slot, and whether its array is also a variable's or an earlier head's.
        self.heads: list[tuple[int, bool]] = []
        taken = set(graph.variable_slots.values())
        for slot in graph.head_slots:
            self.heads.append((slot, slot in taken))
            taken.add(slot)

    def _plan_nodes(self, specs: Mapping[str, Spec], ctx: Context) -> list[Step]:
        graph, shapes = self.graph, []
        steps: list[Step] = []
        if any(map(open_shape, graph.operations)):
            shapes = infer_shapes(graph, {name: spec.shape for name, spec in specs.items()})
        for node in graph.operations:
            inputs, outputs, params = graph.inputs[node], graph.outputs(node), node.params
            given: list[Any] = [self.specs[slot] for slot in inputs]
            try:
                if open_shape(node):
                    if not is_complete(shapes[outputs[0]]):
                        raise ShapeError(f"the shape {shapes[outputs[0]]} cannot be completed")
                    params = params | {node.prop.shape_parameter: shapes[outputs[0]]}  # type: ignore[attr-defined]
                with node.operator.host:
                    plan = (
                        _LatePlan(node, params, ctx)
                        if None in given
                        else plan_for(node.operator, given, params, node.absent, ctx)
                    )
                    steps.append(Step(len(steps), node, plan, inputs, outputs))
            except Exception as error:
                node.explain(error, "the constructor or the inference")
                raise
            self.specs[steps[-1].visible] = steps[-1].specs
        return steps

    def _choose_backward_steps(self, wanted: Collection[str]) -> list[Step]:
        """Those that lie between an argument whose gradient is wanted and a head or a loss."""
        slots = self.graph.variable_slots
        varying = {slots[name] for name in wanted if name in slots}
        for step in self.steps if varying else ():
            constant, names = step.node.prop._constant_arguments(), step.node.names.arguments
            pairs = zip(names, step.inputs, strict=False)
            step.wanted = [slot in varying and name not in constant for name, slot in pairs]
            if any(step.wanted):
                varying.update(step.outputs)
        reached, chosen = set(self.graph.head_slots), []
        for step in reversed(self.steps):
            if any(step.wanted) and (step.is_loss or not reached.isdisjoint(step.outputs)):
                step.keep = True
                step.targets = [(i, step.inputs[i]) for i, flag in enumerate(step.wanted) if flag]
                reached.update(slot for _, slot in step.targets)
                chosen.append(step)
        return chosen

    def _overlap(self) -> None:
        states = {self.graph.variable_slots[name] for name in self.graph.states}
        self.steps = overlap.forward_order(self.steps, states)
        self.backward_steps = overlap.backward_order(self.backward_steps, states)
        for number, step in enumerate(self.steps):
            step.number = number
        for step in self.queued:
            step.plan = copy.copy(step.plan)
            step.plan.gives_read_only = True

    def _arrange_backward(self) -> set[int]:
        """Returns the slots whose values backward reads."""
        kept: set[int] = set()

        def gatherer(slots: Sequence[int], needed: set[int], stand_ins: list[Any]) -> Gather:
            kept.update(slots[index] for index in needed)
            first = len(self.initial)
            self.initial += stand_ins
            return _gatherer([s if i in needed else first + i for i, s in enumerate(slots)])

        for step in self.backward_steps:
            plan, states = step.plan, range(len(step.wanted), len(step.inputs))
            inputs = {index for index, _ in plan.kept_arguments} | set(states)
            outputs = {index for index, _ in plan.kept_outputs}
            step.gather_inputs = gatherer(step.inputs, inputs, plan.input_stand_ins)
            step.gather_outputs = gatherer(step.outputs, outputs, plan.output_stand_ins)
            if None in step.specs:  # then only the outputs themselves tell their gradients' shapes
                kept.update(step.outputs[: step.node.visible])
        for step in reversed(self.steps):
            if _returns_view(step) and not kept.isdisjoint(step.outputs):
                kept.add(step.inputs[0])
        return kept

    def _find_watched(self, kept: set[int]) -> list[tuple[int, list[int]]]:
        graph, watched = self.graph, []
        reachable = {*(graph.variable_slots[n] for n in graph.arguments), *graph.head_slots} - kept
        for step in self.backward_steps:
            slots = [slot for slot in (*step.inputs, *step.outputs) if slot in reachable]
            if slots and step.plan.has_open_state:
                watched.append((step.number, slots))
        return watched

    def _arrange_forward(self, kept: set[int]) -> None:
        producers = {slot: step for step in self.steps for slot in step.outputs}
        uses = Counter(slot for step in self.steps for slot in step.inputs)
        last_user = producers | {slot: step for step in self.steps for slot in step.inputs}
        heads = set(self.graph.head_slots)
        # An operator with state may hold on to any array that it has seen, and a view does too.
        held = {
            slot
            for step in self.steps
            if not step.plan.is_stateless or _returns_view(step)
            for slot in (*step.inputs, *step.outputs)
        }
        frozen, lasting = set(kept), kept | heads
        for step in self.steps:
            step.gather = _gatherer(step.inputs)
            step.written = (
                slice(step.outputs.start, step.outputs.stop) if step.keep else step.visible
            )
            if not step.plan.is_stateless and all(
                s in producers and uses[s] == 1 for s in step.inputs
            ):
                step.is_lent = True
                frozen.update(step.inputs)
            index = step.plan.overwritable_input(step.keep)
            slot = None if index is None else step.inputs[index]
            if (
                slot in producers
                and last_user[slot] is step
                and slot not in lasting
                and slot not in held
            ):
                step.overwrites = index
            elif _may_only_reshape(step):
                own = step.inputs[0]
                if own in producers and uses[own] == 1 and not (own in lasting or own in held):
                    step.plan = copy.copy(step.plan)
                    step.plan.owns_input = True
        for slot, producer in producers.items():
            if slot in frozen and getattr(self.specs[slot], "stype", "default") == "default":
                producer.frozen.append(slot)
            if slot not in lasting:
                last_user[slot].dead.append(slot)
        for step in self.queued:
            step.frozen = []
