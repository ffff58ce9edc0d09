"""Compare an operator on a device with the same on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ophost.contract.sample import Sample
from ophost.dispatch.invoke import invoke
from ophost.runtime.context import Context
from ophost.testing.check import resolve_operator
from ophost.testing.subject import Subject, failure, upload

_CAUSE = "the device's code differs from the CPU's"


def check_on_device(
    op: Any, sample: Sample, ctx: Context, dtypes: Sequence[Any] = (np.float32, np.float64)
) -> None:
    """Raise `CheckError` unless outputs, gradients, states and refusals on `ctx` are the CPU's.

    The sample's float inputs are cast to each of `dtypes` in turn.
    """
    operator = resolve_operator(op)
    if sample.raises:
        try:
            with ctx:
                inputs = upload([np.array(value, ndmin=1) for value in sample.inputs])
                invoke(operator, inputs, dict(sample.params))
        except sample.raises:
            return
        raise failure(operator.name, sample, f"it is not refused on {ctx}", _CAUSE)
    whole = Subject(operator, sample)
    for subject in filter(None, map(whole.cast, dtypes)):
        expected, inferred = subject.train(), subject.forward(train=False)
        with ctx:
            found, predicted = subject.train(), subject.forward(train=False)
        subject.expect_same(f"on {ctx}", found, expected, _CAUSE)
        for name, ours, theirs in zip(subject.names.outputs, predicted, inferred, strict=False):
            subject.expect_equal(f"in inference on {ctx}, {name}", ours, theirs, _CAUSE)
