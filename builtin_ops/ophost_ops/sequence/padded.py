"""Operators on a batch of sequences that are padded to one length."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import Array, ArrayOp, Call, DataError, Param, Sample, ShapeError, register
from ophost_ops.common.whole_numbers import whole_numbers

_USE_LENGTHS = {"use_sequence_length": True}
_Axis = Annotated[Literal[0, 1], Param("The time axis. The other of the two is the batch.")]


class _Padded(ArrayOp):
    use_sequence_length: Annotated[
        bool, Param("Take each sequence's length from the input `sequence_length`.")
    ] = False
    arguments = ("data", "sequence_length")
    non_differentiable = ("sequence_length",)

    @property
    def _time_axis(self) -> int:
        return int(self.axis)  # type: ignore[attr-defined]  # each subclass's last field

    def list_arguments(self) -> list[str]:
        return list(self.arguments[: 1 + self.use_sequence_length])

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if len(data) < 2:
            raise ShapeError(f"data should have a time axis and a batch axis, but is {data}")
        return [data, (data[1 - self._time_axis],)][: len(in_shape)], [data], []

    def _time_first(self, array: Array) -> Array:
        return array.swapaxes(0, self._time_axis)


@register("SequenceMask")
class SequenceMask(_Padded):
    """Set the steps past the end of each sequence to `value`. Without lengths, change nothing.

    A length beyond the data masks nothing, and one below 1, or NaN, masks everything.

    >>> nd.SequenceMask(nd.ones((2, 2)), nd.array([1, 2]), True, value=9).asnumpy().tolist()
    [[1.0, 1.0], [9.0, 1.0]]
    """

    value: Annotated[float, Param("What the masked steps hold.")] = 0.0
    axis: _Axis = 0
    writes_everything = True

    def forward(self, data: Array, sequence_length: Array | None, *, call: Call) -> Array:
        if sequence_length is None:
            return data
        return self._mask(data, sequence_length, self.value, call.output())

    def backward(self, grad: Array, sequence_length: Array | None, *, call: Call) -> Any:
        if sequence_length is None:
            return grad, None
        return self._mask(grad, sequence_length, 0, call.gradient()), None

    def _is_kept(self, data: Array, lengths: Array) -> Any:
        """For each step and sequence, in that order."""
        return np.arange(1, data.shape[self.axis] + 1)[:, None] <= lengths

    def _mask(self, source: Array, lengths: Array, value: float, out: Array) -> Array:
        out[...] = source
        with np.errstate(all="ignore"):
            self._time_first(out)[~self._is_kept(out, lengths)] = np.array(value).astype(out.dtype)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, lengths = rng.normal(size=(4, 3, 2)), np.array([2, 0, 9])
        yield Sample("time first", [data, lengths], _USE_LENGTHS | {"value": -3})
        yield Sample("batch first", [data[..., 0].T, lengths], _USE_LENGTHS | {"axis": 1})
        yield Sample("no lengths", [data])
        yield Sample("too few lengths", [data, lengths[:2]], _USE_LENGTHS, raises=ShapeError)


@register("SequenceLast")
class SequenceLast(_Padded):
    """The last step of each sequence. A length below 1 or beyond the data is an error.

    >>> nd.SequenceLast(nd.array([[1, 2], [3, 4]]), nd.array([2, 1]), True).asnumpy().tolist()
    [3.0, 2.0]
    """

    axis: _Axis = 0

    def infer_shape(self, in_shape: Any) -> Any:
        inputs, (data,), _ = super().infer_shape(in_shape)
        if data[self.axis] == 0:
            raise ShapeError(f"data should have at least one step, but is {data}")
        return inputs, [(data[1 - self.axis], *data[2:])], []

    def forward(self, data: Array, sequence_length: Array | None) -> Any:
        steps = self._time_first(data)
        return steps[_last_steps(steps, sequence_length)]

    def backward(self, grad: Array, sequence_length: Array | None, *, call: Call) -> Any:
        d_data = call.gradient()
        steps = self._time_first(d_data)
        steps[_last_steps(steps, sequence_length)] = grad
        return d_data, None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, lengths = rng.normal(size=(4, 3, 2)), np.array([2, 1, 4])
        yield Sample("time first", [data, lengths], _USE_LENGTHS)
        yield Sample("batch first", [data[..., 0].T, lengths], _USE_LENGTHS | {"axis": 1})
        yield Sample("no lengths", [data], {"axis": 1})
        yield Sample("empty sequence", [data, lengths - 1], _USE_LENGTHS, raises=DataError)


def _last_steps(steps: Array, lengths: Array | None) -> Any:
    if lengths is None:
        return -1
    return whole_numbers("sequence_length", lengths, 1, len(steps)) - 1, np.arange(len(lengths))


@register("SequenceReverse")
class SequenceReverse(_Padded):
    """Reverse each sequence, and leave its padding where it is.

    A length below 0 or beyond the data is an error.

    >>> nd.SequenceReverse(nd.array([[1], [2], [3]]), nd.array([2]), True).asnumpy().tolist()
    [[2.0], [1.0], [3.0]]
    """

    axis: _Axis = 0

    def forward(self, data: Array, sequence_length: Array | None) -> Array:
        steps = self._time_first(data)
        if sequence_length is None:
            return self._time_first(steps[::-1])
        lengths = whole_numbers("sequence_length", sequence_length, 0, len(steps))
        times = np.arange(len(steps))[:, None]
        sources = np.where(times < lengths, lengths - 1 - times, times)
        return self._time_first(steps[sources, np.arange(len(lengths))])

    def backward(self, grad: Array, sequence_length: Array | None) -> Any:
        return self.forward(grad, sequence_length), None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, lengths = rng.normal(size=(4, 3, 2)), np.array([3, 0, 4])
        yield Sample("time first", [data, lengths], _USE_LENGTHS)
        yield Sample("batch first", [data[..., 0].T, lengths], _USE_LENGTHS | {"axis": 1})
        yield Sample("no lengths", [data])
        yield Sample("too long", [data, lengths + 1], _USE_LENGTHS, raises=DataError)
