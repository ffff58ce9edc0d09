"""One direction of one recurrent layer, over all time steps."""

from typing import NamedTuple

import numpy as np

from ophost import Array, Call
from ophost_ops.common.matmul import product
from ophost_ops.sequence.rnn_cells import Cell


class Weights(NamedTuple):
    """Views of the flat parameters, or of their gradient."""

    input: Array  # (gates * size, input width)
    recurrent: Array  # (gates * size, output width)
    projection: Array  # (output width, size), or empty
    biases: Array  # (2, gates * size)


class Trace(NamedTuple):
    """What a sweep computes, as (steps, batch, width) in the order of the data's steps.

    The states have a further step, for their initial value: the first, or the last when the sweep
    runs backwards. An array that a cell does not use has no width.
    """

    gates: Array
    outputs: Array  # a state
    memory: Array  # a state
    unprojected: Array


class Sweep(NamedTuple):
    cell: Cell
    weights: Weights
    trace: Trace
    is_reversed: bool

    @property
    def outputs(self) -> Array:
        return self._before_and_after(self.trace.outputs)[1]

    def _before_and_after(self, state: Array) -> tuple[Array, Array]:
        return (state[1:], state[:-1]) if self.is_reversed else (state[:-1], state[1:])

    def _times(self) -> range:
        return range(len(self.trace.gates))[:: -1 if self.is_reversed else 1]

    def forward(self, data: Array, states: list[Array], call: Call) -> list[Array]:
        """Fill the trace, from the initial output (and cell state). Returns the final ones."""
        weights, trace, step = self.weights, self.trace, self.cell.step
        first, last = (-1, 0) if self.is_reversed else (0, -1)
        histories = (trace.outputs, trace.memory)[: len(states)]
        for history, state in zip(histories, states, strict=True):
            history[first] = state
        previous, outputs = self._before_and_after(trace.outputs)
        memory = self._before_and_after(trace.memory)[1]
        before = self._before_and_after(histories[-1])[0]

        gates, is_projected = trace.gates, weights.projection.size > 0
        product(_rows(data), weights.input.T, _rows(gates))
        recurrent, transposed = call.scratch(gates.shape[1:], gates.dtype), weights.recurrent.T
        results = trace.unprojected if is_projected else outputs
        biases = weights.biases
        for t in self._times():
            product(previous[t], transposed, recurrent)
            step(gates[t], recurrent, biases, before[t], memory[t], results[t])
            if is_projected:
                product(results[t], weights.projection.T, outputs[t])
        return [history[last] for history in histories]

    def backward(
        self, grad: Array, d_states: list[Array], data: Array, d_weights: Weights | None, call: Call
    ) -> Array:
        """Turn `d_states` from the final states' gradients into the initial ones', in place.

        `grad` belongs to the outputs. Returns the gradient of the input's product.
        """
        cell, weights, trace = self.cell, self.weights, self.trace
        gates, dtype, is_projected = trace.gates, grad.dtype, weights.projection.size > 0
        previous = self._before_and_after(trace.outputs)[0]
        old_memory, memory = self._before_and_after(trace.memory)
        is_lstm = len(d_states) == 2
        before, d_next = old_memory if is_lstm else previous, d_states[0]
        carry = d_states[1] if is_lstm else np.zeros_like(d_next)

        d_gates, d_outputs = call.scratch(gates.shape, dtype), call.scratch(grad.shape, dtype)
        d_recurrent = d_gates if cell.adds_products else call.scratch(gates.shape, dtype)
        d_unprojected = call.scratch(trace.unprojected.shape[1:], dtype)
        for t in reversed(self._times()):
            d_out = np.add(grad[t], d_next, out=d_outputs[t])
            if is_projected:
                d_out = product(d_out, weights.projection, d_unprojected)
            d_other = d_recurrent[t]
            cell.step_gradient(d_out, gates[t], before[t], memory[t], carry, d_gates[t], d_other)
            product(d_other, weights.recurrent, d_next)
        if not is_lstm:
            d_next += carry

        if d_weights is not None:
            product(_rows(d_gates).T, _rows(data), d_weights.input)
            product(_rows(d_recurrent).T, _rows(previous), d_weights.recurrent)
            if is_projected:
                product(_rows(d_outputs).T, _rows(trace.unprojected), d_weights.projection)
            d_first, d_second = d_weights.biases
            _rows(d_gates).sum(axis=0, out=d_first)
            d_second[...] = d_first if cell.adds_products else _rows(d_recurrent).sum(axis=0)
        return _rows(d_gates)


def _rows(steps: Array) -> Array:
    """All steps as one matrix."""
    return steps.reshape(len(steps) * steps.shape[1], steps.shape[2])
