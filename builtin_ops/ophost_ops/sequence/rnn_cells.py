"""One time step of each recurrent cell, between its matrix products. Rows are the batch.

A forward step gets the input's product in `gates` and the previous output's in `recurrent`, both
without their `biases`. It leaves the activated gates in `gates`, and its output in `out`. `memory`
is what else backward needs: an LSTM's cell state, or the recurrent term of a GRU's candidate.
`before` is the previous cell state of an LSTM, and the previous output of the others.

A backward step gets the gradient of `out`, and writes those of the two products. `carry` is the
gradient that bypasses the recurrent product, on its way to `before`.

The steps are serial: they alternate with BLAS, whose threads would fight those of the pool.
"""

from typing import Any, NamedTuple

from ophost import Array, kernel, vmath


@kernel(inline=True)
def _sigmoid(x: Any, one: Any) -> Any:
    return one / (one + vmath.exp(-x))


@kernel(fastmath={"contract"})
def _open_gates(gates: Array, recurrent: Array, biases: Array, start: int, stop: int) -> None:
    """The sigmoid of the summed terms, for a range of one row's gates."""
    own, other = gates[start:stop], recurrent[start:]
    first, second, one = biases[0, start:], biases[1, start:], gates.dtype.type(1)
    for i in range(len(own)):
        own[i] = _sigmoid(own[i] + other[i] + (first[i] + second[i]), one)


@kernel(fastmath={"contract"})
def _squash_gates(gates: Array, recurrent: Array, biases: Array, start: int, stop: int) -> None:
    """The same with tanh."""
    own, other = gates[start:stop], recurrent[start:]
    first, second = biases[0, start:], biases[1, start:]
    for i in range(len(own)):
        own[i] = vmath.tanh(own[i] + other[i] + (first[i] + second[i]))


@kernel(fastmath={"contract"})
def _lstm(
    gates: Array, recurrent: Array, biases: Array, before: Array, memory: Array, out: Array
) -> None:
    size = out.shape[1]
    for row in range(len(out)):
        own, other = gates[row], recurrent[row]
        _open_gates(own, other, biases, 0, 2 * size)
        _squash_gates(own, other, biases, 2 * size, 3 * size)
        _open_gates(own, other, biases, 3 * size, 4 * size)
        admit, keep, news, emit = own, own[size:], own[2 * size :], own[3 * size :]
        old, cell, result = before[row], memory[row], out[row]
        for i in range(size):
            state = keep[i] * old[i] + admit[i] * news[i]
            cell[i], result[i] = state, emit[i] * vmath.tanh(state)


@kernel(fastmath={"contract"})
def _lstm_gradient(
    grad: Array,
    gates: Array,
    before: Array,
    memory: Array,
    carry: Array,
    d_gates: Array,
    d_recurrent: Array,
) -> None:
    size, one = grad.shape[1], grad.dtype.type(1)
    for row in range(len(grad)):
        own, d_own = gates[row], d_gates[row]
        admit, keep, news, emit = own, own[size:], own[2 * size :], own[3 * size :]
        d_admit, d_keep, d_news, d_emit = d_own, d_own[size:], d_own[2 * size :], d_own[3 * size :]
        g, old, cell, d_cell = grad[row], before[row], memory[row], carry[row]
        # Short loops, as one that touches many arrays needs too many overlap tests to vectorise.
        for i in range(size):
            squashed, passed = vmath.tanh(cell[i]), g[i] * emit[i]
            d_emit[i] = passed * squashed * (one - emit[i])
            d_cell[i] += passed * (one - squashed * squashed)
        for i in range(size):
            passed, gate, new = d_cell[i] * admit[i], admit[i], news[i]
            d_admit[i], d_news[i] = passed * new * (one - gate), passed * (one - new * new)
        for i in range(size):
            passed = d_cell[i] * keep[i]
            d_keep[i], d_cell[i] = passed * old[i] * (one - keep[i]), passed


@kernel(fastmath={"contract"})
def _gru(
    gates: Array, recurrent: Array, biases: Array, before: Array, memory: Array, out: Array
) -> None:
    size = out.shape[1]
    first, second = biases[0, 2 * size :], biases[1, 2 * size :]
    for row in range(len(out)):
        own = gates[row]
        _open_gates(own, recurrent[row], biases, 0, 2 * size)
        reset, keep, news, other = own, own[size:], own[2 * size :], recurrent[row, 2 * size :]
        old, recalled, result = before[row], memory[row], out[row]
        for i in range(size):
            recalled[i] = other[i] + second[i]
        for i in range(size):
            new = vmath.tanh(news[i] + first[i] + reset[i] * recalled[i])
            news[i], result[i] = new, new + keep[i] * (old[i] - new)


@kernel(fastmath={"contract"})
def _gru_gradient(
    grad: Array,
    gates: Array,
    before: Array,
    memory: Array,
    carry: Array,
    d_gates: Array,
    d_recurrent: Array,
) -> None:
    size, one = grad.shape[1], grad.dtype.type(1)
    for row in range(len(grad)):
        own, d_own, d_other = gates[row], d_gates[row], d_recurrent[row]
        reset, keep, news = own, own[size:], own[2 * size :]
        d_reset, d_keep, d_news = d_own, d_own[size:], d_own[2 * size :]
        g, old, recalled, d_old = grad[row], before[row], memory[row], carry[row]
        d_recalled = d_other[2 * size :]
        for i in range(size):
            total, gate, new = g[i] + d_old[i], keep[i], news[i]
            passed = total * (one - gate)
            d_keep[i] = passed * gate * (old[i] - new)
            d_news[i], d_old[i] = passed * (one - new * new), total * gate
        for i in range(size):
            passed = d_news[i] * reset[i]
            d_reset[i], d_recalled[i] = passed * recalled[i] * (one - reset[i]), passed
        for i in range(2 * size):
            d_other[i] = d_own[i]


@kernel
def _tanh(
    gates: Array, recurrent: Array, biases: Array, before: Array, memory: Array, out: Array
) -> None:
    for row in range(len(out)):
        _squash_gates(gates[row], recurrent[row], biases, 0, out.shape[1])
        for i in range(out.shape[1]):
            out[row, i] = gates[row, i]


@kernel(fastmath={"contract"})
def _tanh_gradient(
    grad: Array,
    gates: Array,
    before: Array,
    memory: Array,
    carry: Array,
    d_gates: Array,
    d_recurrent: Array,
) -> None:
    one = grad.dtype.type(1)
    for row in range(len(grad)):
        for i in range(grad.shape[1]):
            d_gates[row, i] = grad[row, i] * (one - gates[row, i] * gates[row, i])


@kernel
def _relu(
    gates: Array, recurrent: Array, biases: Array, before: Array, memory: Array, out: Array
) -> None:
    zero = out.dtype.type(0)
    for row in range(len(out)):
        for i in range(out.shape[1]):
            total = gates[row, i] + recurrent[row, i] + (biases[0, i] + biases[1, i])
            gates[row, i] = out[row, i] = zero if total < 0 else total


@kernel
def _relu_gradient(
    grad: Array,
    gates: Array,
    before: Array,
    memory: Array,
    carry: Array,
    d_gates: Array,
    d_recurrent: Array,
) -> None:
    zero = grad.dtype.type(0)
    for row in range(len(grad)):
        for i in range(grad.shape[1]):
            passed = grad[row, i]
            d_gates[row, i] = passed if gates[row, i] > 0 else zero


class Cell(NamedTuple):
    gates: int
    step: Any
    step_gradient: Any
    has_memory: bool = False
    #: Whether the two products have the same gradient, so that `d_recurrent` is not written.
    adds_products: bool = True


CELLS = {
    "lstm": Cell(4, _lstm, _lstm_gradient, has_memory=True),
    "gru": Cell(3, _gru, _gru_gradient, has_memory=True, adds_products=False),
    "rnn_tanh": Cell(1, _tanh, _tanh_gradient),
    "rnn_relu": Cell(1, _relu, _relu_gradient),
}
