"""Stacked recurrent layers, with their parameters in one vector."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.common.matmul import product
from ophost_ops.nn.dropout import draw_dropout_mask
from ophost_ops.sequence.rnn_cells import CELLS
from ophost_ops.sequence.rnn_sweep import Sweep, Trace, Weights

_CLIP = Param("Refused unless None: MXNet clips the cell state only on a GPU.")


@register("RNN")
class RNN(ArrayOp):
    """Run recurrent layers over (steps, batch, features) data.

    With `W x + b` from the input and `R h + d` from the previous output, each cut into gates:

    - rnn_tanh, rnn_relu: `h = f(W x + b + R h + d)`.
    - lstm, gates i, f, g, o: `c = f * c + i * g` and `h = o * tanh(c)`, times the projection
      matrix if there is one. g is a tanh, and the others are sigmoids.
    - gru, gates r, z, n: `n = tanh(W x + b + r * (R h + d))` and `h = (1 - z) * n + z * h`.

    `parameters` holds W, R and any projection, by layer and then direction, followed by b and d
    in the same order. States are (layers * directions, batch, width). The output has the two
    directions side by side. Sequence lengths and state clipping, which MXNet ignores or refuses
    on a CPU, are refused.

    >>> steps, weights, state = nd.ones((3, 1, 1)), nd.array([1, 2, 0, 0]), nd.zeros((1, 1, 1))
    >>> out = nd.RNN(steps, weights, state, mode="rnn_relu", state_size=1, num_layers=1)
    >>> out.asnumpy().ravel().tolist()
    [1.0, 3.0, 7.0]
    """

    state_size: Annotated[int, Param("The width of a layer's state.", min=1)]
    num_layers: Annotated[int, Param("How many layers are stacked.", min=1)]
    bidirectional: Annotated[bool, Param("Each layer also runs backwards in time.")] = False
    mode: Annotated[Literal["gru", "lstm", "rnn_relu", "rnn_tanh"], Param("The kind of cell.")]
    p: Annotated[float, Param("The dropout between layers, in training.", min=0, max=1)] = 0.0
    state_outputs: Annotated[bool, Param("Also return the final states.")] = False
    projection_size: Annotated[int | None, Param("The width of an LSTM's output.", min=1)] = None
    lstm_state_clip_min: Annotated[float | None, _CLIP] = None
    lstm_state_clip_max: Annotated[float | None, _CLIP] = None
    lstm_state_clip_nan: Annotated[bool, Param("Ignored, as there is no clipping.")] = False
    use_sequence_length: Annotated[
        bool, Param("Refused if true: MXNet honours lengths only on a GPU.")
    ] = False
    arguments = ("data", "parameters", "state", "state_cell")
    hidden_outputs = ("trace", "mask")
    backward_needs = ("data", "parameters", "trace", "mask")
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    @property
    def outputs(self) -> Sequence[str]:
        states = ("state_output", "statecell_output")[: len(self._state_widths)]
        return ("output", *states) if self.state_outputs else ("output",)

    @property
    def _directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def _width(self) -> int:
        """Of the output of one direction."""
        return self.projection_size or self.state_size

    @property
    def _state_widths(self) -> tuple[int, ...]:
        return (self._width, self.state_size) if self.mode == "lstm" else (self._width,)

    def list_arguments(self) -> list[str]:
        return list(self.arguments[: 2 + len(self._state_widths)])

    def validate(self) -> None:
        if self.projection_size and self.mode != "lstm":
            raise ParameterError(f"projection_size needs the mode lstm, but that is {self.mode}")
        if (self.lstm_state_clip_min, self.lstm_state_clip_max) != (None, None):
            raise ParameterError(
                "clipping the cell state is not supported, as in MXNet on a CPU. Leave out "
                "lstm_state_clip_min and lstm_state_clip_max, or run one step a call and clip."
            )
        if self.use_sequence_length:
            raise ParameterError(
                "use_sequence_length is not supported, as in MXNet on a CPU. Run each direction "
                "over the padded batch, with SequenceReverse, SequenceMask and SequenceLast."
            )

    def _weight_shapes(self, features: int, layer: int) -> list[Shape]:
        rows = CELLS[self.mode].gates * self.state_size
        columns = self._directions * self._width if layer else features
        return [(rows, columns), (rows, self._width), (self.projection_size or 0, self.state_size)]

    def _bias_shape(self) -> Shape:
        return 2, CELLS[self.mode].gates * self.state_size

    def _trace_shapes(self, steps: int, batch: int) -> list[Shape]:
        cell, size = CELLS[self.mode], self.state_size
        return [
            (steps, batch, cell.gates * size),
            (steps + 1, batch, self._width),
            (steps + 1, batch, size if cell.has_memory else 0),
            (steps, batch, size if self.projection_size else 0),
        ]

    def infer_shape(self, in_shape: Any) -> Any:
        data, layers = in_shape[0], self.num_layers
        if len(data) != 3:
            raise ShapeError(f"data should be (steps, batch, features), but is {data}")
        steps, batch, features = data
        sweeps = layers * self._directions
        first, later = (_size(self._weight_shapes(features, layer)) for layer in (0, 1))
        count = self._directions * (first + (layers - 1) * later)
        count += sweeps * math.prod(self._bias_shape())
        states = [(sweeps, batch, width) for width in self._state_widths]
        out = (steps, batch, self._directions * self._width)
        trace = (sweeps, _size(self._trace_shapes(steps, batch)))
        mask = (layers - 1 if self.p else 0, *out)
        visible = [out, *states][: len(self.outputs)]
        return [data, (count,), *states], [*visible, trace, mask], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        """Where each sweep's weights lie in the parameters, and its arrays in its trace."""
        steps, batch, features = in_shapes[0]
        layers = [layer for layer in range(self.num_layers) for _ in range(self._directions)]
        shapes = [shape for layer in layers for shape in self._weight_shapes(features, layer)]
        places = _lay_out(shapes + [self._bias_shape()] * len(layers))
        biases = places[len(shapes) :]
        weights = [[*places[3 * i : 3 * i + 3], bias] for i, bias in enumerate(biases)]
        return weights, _lay_out(self._trace_shapes(steps, batch))

    def _layer(self, layer: int, parameters: Array, trace: Array, call: Call) -> dict[int, Sweep]:
        """The sweeps of a layer, by their row in the states."""
        weights, parts = call.prepared
        first = layer * self._directions
        return {
            index: Sweep(
                CELLS[self.mode],
                Weights(*_cut(parameters, weights[index])),
                Trace(*_cut(trace[index % len(trace)], parts)),
                is_reversed=index > first,
            )
            for index in range(first, first + self._directions)
        }

    def forward(self, data: Array, parameters: Array, *states: Any, call: Call) -> Any:
        states, visible = states[: len(self._state_widths)], len(self.outputs)
        finals = [call.output(index) for index in range(1, visible)]
        if call.will_backward:
            trace = call.output(visible)
        else:  # each layer can overwrite the one before, whose output has been copied
            trace = call.scratch((self._directions, call.out_shapes[visible][1]), data.dtype)
        mask = call.output(visible + 1)
        if self._drops(call):
            draw_dropout_mask(mask, self.p, call)

        out = call.output()
        with np.errstate(all="ignore"):
            for layer in range(self.num_layers):
                sweeps = self._layer(layer, parameters, trace, call)
                for index, sweep in sweeps.items():
                    lasts = sweep.forward(data, [state[index] for state in states], call)
                    for final, last in zip(finals, lasts, strict=False):
                        final[index] = last
                data = self._join(layer, sweeps, mask, out, call)
        return out, *finals, trace, mask

    def _drops(self, call: Call) -> bool:
        return call.is_train and self.p > 0

    def _join(self, layer: int, sweeps: Any, mask: Array, out: Array, call: Call) -> Array:
        """Write what a layer passes on into `out`."""
        np.concatenate([sweep.outputs for sweep in sweeps.values()], axis=2, out=out)
        if self._drops(call) and layer < len(mask):
            out *= mask[layer]
        return out

    def backward(self, grad: Array, *arrays: Array, call: Call) -> Any:
        *d_finals, data, parameters, trace, mask = arrays
        d_states = [call.gradient(2 + index) for index in range(len(self._state_widths))]
        for index, d_state in enumerate(d_states):
            d_state[...] = d_finals[index] if d_finals else 0
        d_parameters = call.gradient(1) if call.wants(1) else None
        joined = call.scratch(grad.shape, grad.dtype)

        with np.errstate(all="ignore"):
            for layer in reversed(range(self.num_layers)):
                source = data
                if layer:
                    below = self._layer(layer - 1, parameters, trace, call)
                    source = self._join(layer - 1, below, mask, joined, call)
                sweeps = self._layer(layer, parameters, trace, call)
                grad = self._layer_backward(sweeps, grad, source, d_states, d_parameters, call)
                if layer and self._drops(call):
                    grad *= mask[layer - 1]
        return grad, d_parameters, *(*d_states, None)[:2]

    def _layer_backward(
        self,
        sweeps: dict[int, Sweep],
        grad: Array,
        source: Array,
        d_states: list[Array],
        d_parameters: Array | None,
        call: Call,
    ) -> Array:
        """Fill in a layer's part of the gradients, and return that of its input, `source`."""
        d_source = call.scratch(source.shape, source.dtype)
        d_rows = d_source.reshape(math.prod(source.shape[:2]), source.shape[2])
        for (index, sweep), own in zip(sweeps.items(), np.dsplit(grad, len(sweeps)), strict=True):
            places = call.prepared[0][index]
            d_weights = None if d_parameters is None else Weights(*_cut(d_parameters, places))
            d_gates = sweep.backward(own, [d[index] for d in d_states], source, d_weights, call)
            if sweep.is_reversed:
                d_rows += product(d_gates, sweep.weights.input, np.empty_like(d_rows))
            else:
                product(d_gates, sweep.weights.input, d_rows)
        return d_source

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        def sample(name: str, **params: Any) -> Sample:
            params = {"state_size": 5, "num_layers": 1, **params}
            shapes = cls(**params).infer_shape([(4, 3, 7)])[0]
            return Sample(name, [rng.normal(0, 0.5, shape) for shape in shapes], params)

        deep = {"num_layers": 2, "bidirectional": True, "state_outputs": True}
        for mode in CELLS:
            yield sample(mode, mode=mode)
            yield sample(f"deep {mode}", mode=mode, **deep)
        yield sample("dropout", mode="gru", num_layers=3, p=0.3)
        yield sample("projection", mode="lstm", projection_size=2, **deep)
        plain = sample("", mode="lstm")
        wider = {**plain.params, "state_size": 6}
        yield Sample("too few parameters", plain.inputs, wider, raises=ShapeError)
        clipped = {**plain.params, "lstm_state_clip_min": -1, "lstm_state_clip_max": 1}
        yield Sample("clipping", plain.inputs, clipped, raises=ParameterError)


def _size(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _lay_out(shapes: list[Shape]) -> list[tuple[slice, Shape]]:
    """The places of arrays of these shapes, one after another in a vector."""
    ends = itertools.accumulate(map(math.prod, shapes), initial=0)
    spans = itertools.starmap(slice, itertools.pairwise(ends))
    return list(zip(spans, shapes, strict=True))


def _cut(vector: Array, places: list[tuple[slice, Shape]]) -> list[Array]:
    return [vector[span].reshape(shape) for span, shape in places]
