"""The loss of connectionist temporal classification."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    BoundsError,
    Call,
    CLibrary,
    Param,
    Sample,
    ShapeError,
    kernel,
    register,
)

_LIBRARIES = {
    np.dtype(name): CLibrary(Path(__file__).with_name(f"ctc_{name}.c"))
    for name in ("float32", "float64")
}
# Above this loss, the exponents of the float32 lattice are too large to be exact.
_FLOAT32_REACH = 2.0**20


@kernel
def _read_lengths(given: Array, longest: int, lengths: Array) -> int:
    """Convert lengths to integers. Returns the first sample whose length is out of range, or -1."""
    for sample in range(len(given)):
        if not 0 <= given[sample] <= longest:
            return sample
        lengths[sample] = given[sample]
    return -1


def _fill_lengths(name: str, given: Array | None, longest: int, lengths: Array) -> None:
    if given is None:
        lengths.fill(longest)
    elif (sample := _read_lengths(given, longest, lengths)) >= 0:
        raise BoundsError(
            f"{name} should hold 0 to {longest}, but {name}[{sample}] is {given[sample]}"
        )


@kernel
def _read_labels(
    given: Array, lowest: int, highest: int, is_padded: bool, labels: Array, lengths: Array
) -> tuple[int, int]:
    """Convert labels to integers, and if they are padded, cut their lengths at the padding.

    Returns the place of the first letter that is out of range, or (-1, -1).
    """
    for sample in range(len(given)):
        for position in range(lengths[sample]):
            letter = given[sample, position]
            if is_padded and letter == lowest - 1:
                lengths[sample] = position
                break
            if not lowest <= letter < highest + 1:
                return sample, position
            labels[sample, position] = letter
    return -1, -1


@register("CTCLoss", aliases=("ctc_loss", "_contrib_CTCLoss", "_contrib_ctc_loss"))
class CTCLoss(ArrayOp):
    """Minus the log probability of each label, summed over its alignments with the frames.

    `data` holds logits `(frames, samples, letters)`, the blank among the letters, and `label` is
    `(samples, longest label)`. The result is one loss for each sample. Without `label_lengths` a
    label ends at its first padding value: see `blank_label`. Frames beyond `data_lengths` are not
    read, and get a zero gradient.

    A label that cannot be aligned has an infinite loss (MXNet gives 0) and a zero gradient. A
    letter that is out of range or is the blank is an error, as is a length out of range. A logit
    of minus infinity rules a letter out. Probabilities never underflow, but the gradient of a loss
    above 1e15 is only approximate.

    >>> loss = nd.CTCLoss(nd.zeros((2, 3, 2)), nd.array([[1, 0], [0, 0], [1, 1]]))
    >>> np.exp(-loss.asnumpy()).round(6).tolist()
    [0.75, 0.25, 0.0]
    """

    use_data_lengths: Annotated[
        bool, Param("Take the input `data_lengths`: how many frames each sample has.")
    ] = False
    use_label_lengths: Annotated[
        bool, Param("Take the input `label_lengths`: how many letters each label has.")
    ] = False
    blank_label: Annotated[
        Literal["first", "last"],
        Param("Which letter is the blank. Labels are padded with 0 for 'first', -1 for 'last'."),
    ] = "first"
    arguments = ("data", "label", "data_lengths", "label_lengths")
    non_differentiable = ("label", "data_lengths", "label_lengths")
    outputs = ("output0",)
    hidden_outputs = ("slopes",)  # each loss's derivative, (samples, frames, letters)
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def list_arguments(self) -> list[str]:
        used = (True, True, self.use_data_lengths, self.use_label_lengths)
        return [name for name, is_used in zip(self.arguments, used, strict=True) if is_used]

    def infer_shape(self, in_shape: Any) -> Any:
        data, label = in_shape[:2]
        if len(data) != 3 or not data[2]:
            raise ShapeError(
                "data should be (frames, samples, letters), with a letter for the blank, "
                f"but is {data}"
            )
        if label is not None and len(label) != 2:
            raise ShapeError(f"label should be (samples, longest label), but is {label}")
        frames, samples, letters = data
        label = (samples, None if label is None else label[1])
        lengths = [(samples,)] * (self.use_data_lengths + self.use_label_lengths)
        return [data, label, *lengths], [(samples,), (samples, frames, letters)], []

    def forward(
        self,
        data: Array,
        label: Array,
        data_lengths: Array | None,
        label_lengths: Array | None,
        *,
        call: Call,
    ) -> tuple[Array, Array | None]:
        loss, slopes = call.output(), call.output(1) if call.will_backward else None
        frames, samples, letters = data.shape
        lengths = np.empty((2, samples), np.int64)
        _fill_lengths("data_lengths", data_lengths, frames, lengths[0])
        _fill_lengths("label_lengths", label_lengths, label.shape[1], lengths[1])
        labels = self._checked_labels(label, letters, lengths[1])
        self._solve(data, labels, lengths, loss, slopes)
        if slopes is not None and data.dtype == np.float32:
            self._refine_slopes(data, labels, lengths, loss, slopes)
        return loss, slopes

    def backward(self, grad: Array, slopes: Array, *, call: Call) -> Any:
        out = call.gradient()
        _LIBRARIES[out.dtype].gradient(slopes, grad, out, *out.shape)
        return out, None, None, None

    def _checked_labels(self, label: Array, letters: int, lengths: Array) -> Array:
        lowest, highest = (1, letters - 1) if self.blank_label == "first" else (0, letters - 2)
        labels, is_padded = np.empty(label.shape, np.int64), not self.use_label_lengths
        sample, position = _read_labels(label, lowest, highest, is_padded, labels, lengths)
        if sample >= 0:
            padding = f", or {lowest - 1} for padding" if is_padded else ""
            raise BoundsError(
                f"with {letters} letters and the blank {self.blank_label}, label should hold "
                f"{lowest} to {highest}{padding}, but label[{sample}, {position}] is "
                f"{label[sample, position]}"
            )
        return labels

    def _solve(
        self, data: Array, labels: Array, lengths: Array, loss: Array, slopes: Array | None
    ) -> None:
        blank = 0 if self.blank_label == "first" else data.shape[2] - 1
        losses = _LIBRARIES[data.dtype].losses
        losses(data, labels, lengths, loss, slopes, *data.shape, labels.shape[1], blank)

    def _refine_slopes(
        self, data: Array, labels: Array, lengths: Array, loss: Array, slopes: Array
    ) -> None:
        """Compute again, in float64, the slopes of the samples whose loss is huge."""
        for sample in (loss > _FLOAT32_REACH).nonzero()[0]:
            if loss[sample] < np.inf:
                with np.errstate(invalid="ignore"):  # unused frames may hold signalling NaNs
                    wide = data[:, sample : sample + 1].astype(np.float64, order="C")
                exact, own_lengths = np.empty(slopes.shape[1:]), lengths[:, sample].copy()
                self._solve(wide, labels[sample : sample + 1], own_lengths, np.empty(1), exact)
                slopes[sample] = exact

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, label = rng.normal(size=(7, 2, 5)), np.array([[1, 3, 3], [2, 0, 0]])
        both = {"use_data_lengths": True, "use_label_lengths": True}
        yield Sample("blank first", [data, label])
        yield Sample("blank last", [data, label - 1.0], {"blank_label": "last"})
        yield Sample("both lengths", [data, label, np.array([6, 4]), np.array([3, 0])], both)
        yield Sample("label lengths", [data, label, np.array([2, 1])], {"use_label_lengths": True})
        yield Sample("unknown letter", [data, label + 2], raises=BoundsError)
        yield Sample("batches differ", [data, label[:1]], raises=ShapeError)
