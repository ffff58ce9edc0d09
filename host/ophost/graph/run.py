"""One pass through a program, forward and then perhaps backward.

Unlike the tape, this has its whole schedule in advance, which halves the cost of a small node.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ophost.array.ndarray import NDArray
from ophost.contract.saving import Guard, check_intact, save, save_attributes
from ophost.dispatch.gradient_arrays import add_into, added, head_gradient, with_zeros
from ophost.graph import overlap
from ophost.graph.constants import Constants
from ophost.graph.planning import Program, Step

Monitor = Callable[[Step, list[NDArray], list[NDArray]], None]


class States:
    """A state for each step: for a classic operator, its `CustomOp`.

    Passes make one program for training and another for inference, and a node has the same state
    in both.
    """

    def __init__(self) -> None:
        self._of_nodes: dict[object, Any] = {}
        self._of_programs: WeakKeyDictionary[Program, list[Any]] = WeakKeyDictionary()

    def of(self, program: Program) -> list[Any]:
        states = self._of_programs.get(program)
        if states is None:
            states = self._of_programs[program] = [self._state(step) for step in program.steps]
        return states

    def _state(self, step: Step) -> Any:
        if not step.plan.is_stateless and step.node.identity in self._of_nodes:
            return self._of_nodes[step.node.identity]
        try:
            state = step.plan.start(step.runtime_values)
        except Exception as error:
            step.node.explain(error, "create_operator")
            raise
        if not step.plan.is_stateless:
            self._of_nodes[step.node.identity] = state
        return state


class Run:
    """Runs forward as it is made, and then holds only what backward needs."""

    def __init__(
        self,
        program: Program,
        operators: States,
        inputs: Mapping[str, NDArray],
        is_train: bool,
        monitor: Monitor | None,
    ) -> None:
        if program.constants:
            inputs = _with_constants(*program.constants, inputs)
        states = operators.of(program)
        self.program, self._states, self._is_train = program, states, is_train
        self._guards: list[Guard] = []
        self._values = values = program.initial.copy()
        slots = program.graph.variable_slots
        for name, slot in slots.items():
            values[slot] = inputs[name]
        for name in program.kept_arguments:
            values[slots[name]] = save(inputs[name]._read_only(), name, self._guards)

        try:
            for step in program.steps:
                given = step.gather(values)
                out = None if step.overwrites is None or monitor else (given[step.overwrites],)
                values[step.written] = step.plan.forward(
                    states[step.number], given, is_train, step.keep, out, step.is_lent
                )
                if monitor:
                    monitor(step, step.gather(values), values[step.visible])
                if step.frozen:  # a test costs less than an empty loop
                    for slot in step.frozen:
                        values[slot]._data.setflags(False)
                if step.dead:
                    for slot in step.dead:
                        values[slot] = None
        except Exception as error:
            overlap.finish(program.queued, states, "forward")
            step.node.explain(error, "forward")
            raise
        if program.queued:
            overlap.finish(program.queued, states, "forward")
        for number, watched in program.watched:
            if states[number].__dict__:
                save_attributes(states[number], [values[slot] for slot in watched], self._guards)
        #: The heads, as arrays that are the caller's alone.
        self.outputs: list[NDArray] = []
        for slot, is_taken in program.heads:
            array = values[slot]
            is_shared = is_taken or array._storage.viewed
            is_shared = is_shared or type(array) is not NDArray or not array._data.flags.writeable
            self.outputs.append(array._copy() if is_shared else array._rewrapped())

    def backward(self, head_grads: Sequence[Any]) -> list[NDArray | None]:
        """The gradient at each variable's slot. None stands for zeros."""
        grads = self.start_backward(head_grads)
        self.continue_backward(self.program.backward_steps, grads)
        return grads

    def start_backward(self, head_grads: Sequence[Any]) -> list[NDArray | None]:
        check_intact(self._guards)
        program = self.program
        grads: list[Any] = [None] * program.graph.size
        for index, slot in enumerate(program.graph.head_slots):
            given = head_grads[index] if index < len(head_grads) else None
            grad = head_gradient(self.outputs[index]._spec, given)
            grads[slot] = grad if grads[slot] is None else added(grads[slot], grad)
        return grads

    def continue_backward(self, steps: Sequence[Step], grads: list[Any]) -> None:
        values, states, is_train = self._values, self._states, self._is_train
        try:
            for step in steps:
                grad = grads[step.first]
                if grad is not None and step.has_one_output:
                    out_grads, grads[step.first] = [grad], None
                else:
                    out_grads = with_zeros(grads[step.visible], self._output_specs(step))
                    grads[step.visible] = [None] * len(out_grads)
                inputs, outputs = step.gather_inputs(values), step.gather_outputs(values)
                results = step.plan.backward(
                    states[step.number], out_grads, inputs, outputs, step.wanted, is_train
                )
                for position, slot in step.targets:
                    grad = results[position]
                    if grads[slot] is None:
                        grads[slot] = grad
                    elif grad is not None:
                        add_into(grads, slot, grad)
        except Exception as error:
            overlap.finish(self.program.queued, states, "backward")
            step.node.explain(error, "backward")
            raise
        if self.program.queued:
            overlap.finish(self.program.queued, states, "backward")

    def narrowed(self, program: Program) -> "Run":
        """This run for the backward pass of a program that wants only some of its gradients."""
        run, size = copy.copy(self), program.graph.size
        run.program, run._values = program, self._values[:size] + program.initial[size:]
        return run

    def _output_specs(self, step: Step) -> list[Any]:
        return [y._spec for y in self._values[step.visible]] if None in step.specs else step.specs


def _with_constants(
    constants: Constants, program: Program, inputs: Mapping[str, NDArray]
) -> dict[str, NDArray]:
    values = constants.values(inputs, lambda: Run(program, States(), inputs, False, None).outputs)
    return {**inputs, **values}
