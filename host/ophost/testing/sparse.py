"""The check that an operator's sparse kernels agree with its dense code."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from ophost.array.ndarray import NDArray
from ophost.array.sparse import BaseSparseNDArray
from ophost.array.spec import STORAGE_TYPES
from ophost.errors import SparseFormatError, StorageFallbackWarning
from ophost.runtime.context import CPU
from ophost.testing.subject import Subject

_MOST_VARIED = 2  # arguments, whose storage types are tried in every combination


class _Stored(Subject):
    """A subject whose first inputs have these storage types."""

    stypes: tuple[str, ...]
    _arrays: list[NDArray]  # the inputs and outputs of the last call

    def uploaded(self) -> list[NDArray]:
        pairs = itertools.zip_longest(super().uploaded(), self.stypes, fillvalue="default")
        return [array.tostype(stype) for array, stype in pairs]  # type: ignore[union-attr]

    def call(self, inputs: Sequence[Any], out: Any = None) -> list[Any]:
        outputs = super().call(inputs, out)
        self._arrays = [*inputs, *outputs]
        return outputs

    def check_formats(self) -> None:
        """Check the last call's results and gradients, even those that their kernel vouched for."""
        for array in [*self._arrays, *(array.grad for array in self._arrays)]:
            if isinstance(array, BaseSparseNDArray):
                try:
                    array._value.check_format()
                except SparseFormatError as error:
                    raise self.failure(str(error), "trusted() was called on it") from None


def check_sparse(subject: Subject) -> None:
    operator, inputs = subject.operator, [x.copy() for x in subject.inputs]
    if not (subject.plan.prop._infers_storage() or any(k.stypes for k, _ in operator.kernels)):
        return
    if len(inputs) == 1:  # among several, a missing row may mean more than zeros do
        inputs[0][:1] = 0
    dense, leading = subject.on(inputs), inputs[: min(subject.plan.arguments, _MOST_VARIED)]
    choices = [[s for s in STORAGE_TYPES if s != "csr" or x.ndim == 2] for x in leading]
    for stypes in itertools.product(*choices):
        stored = _Stored(operator, subject.sample, inputs)
        stored.stypes = stypes
        specs = [array._spec for array in stored.uploaded()]
        plan = operator.make_plan(subject.sample.params, specs, CPU)
        if getattr(plan, "choice", None) == "sparse":
            with warnings.catch_warnings(action="ignore", category=StorageFallbackWarning):
                found = stored.train()
            stored.check_formats()
            cause = "the sparse kernel computes something else, or zeros do not stay zero"
            dense.expect_same(f"stored as {', '.join(stypes)}", found, dense.train(), cause)
