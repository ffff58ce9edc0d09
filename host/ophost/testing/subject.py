"""One operator on one sample, and the ways in which the checks run it."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ophost import autograd
from ophost.array.creation import array as make_array
from ophost.array.ndarray import NDArray
from ophost.contract.array_op import ArrayOp
from ophost.contract.plan import Plan
from ophost.contract.sample import Sample
from ophost.dispatch.invoke import invoke
from ophost.errors import OphostError
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import Array
from ophost.runtime.streams import private_streams

# Of the largest magnitude in an array, by the size of the narrowest float involved.
_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 1e-7}
Cause = str | Callable[[], str]  # a function, if finding it takes work
_INDEX_NAME = re.compile(r"label|target|index|indices|length|mask|(^|_)(id|idx|len)s?$")


class CheckError(OphostError, AssertionError):
    """An operator failed one of `check_op`'s checks."""


def failure(operator: str, sample: Sample, problem: str, cause: str) -> CheckError:
    error = CheckError(f"{operator}, sample {sample.name!r}: {problem}\n  Likely cause: {cause}.")
    error.operator = operator
    return error


def is_index_name(name: str) -> bool:
    """Whether an input of this name holds, by custom, whole numbers: classes, positions, flags."""
    return bool(_INDEX_NAME.search(name.lower()))


class BroadcastWarning(UserWarning):
    """An array was broadcast into an output or a gradient, which is often a mistake."""


def same_random_numbers() -> contextlib.AbstractContextManager[object]:
    return private_streams(0)


def upload(values: Sequence[Array]) -> list[NDArray]:
    return [make_array(value, dtype=value.dtype) for value in values]


@dataclasses.dataclass
class Result:
    outputs: list[Array]
    grads: list[Array | None]  # for each argument; None where none was asked for
    states: list[Array]


class Subject:
    def __init__(
        self, operator: ResolvedOperator, sample: Sample, inputs: Sequence[Any] | None = None
    ) -> None:
        self.operator, self.sample = operator, sample
        given = sample.inputs if inputs is None else inputs
        self.inputs: list[Array] = [np.array(value, order="C", ndmin=1) for value in given]
        self.plan = self.new_plan()
        self.names = self.plan.names
        # Such an operator refuses a gradient, where a non-differentiable one would give zeros.
        is_forward_only = sample.skip_gradient and (
            getattr(type(self.plan.prop), "backward", None) is ArrayOp.backward
        )
        self.varied = [
            index
            for index, is_differentiable in enumerate(self.plan.differentiable)
            if is_differentiable and self.inputs[index].dtype.kind == "f" and not is_forward_only
        ]

    def new_plan(self) -> Plan:
        specs = [array._spec for array in upload(self.inputs)]
        return self.operator.make_plan(self.sample.params, specs, CPU)

    def uploaded(self) -> list[NDArray]:
        return upload(self.inputs)

    def on(self, inputs: Sequence[Array]) -> "Subject":
        return Subject(self.operator, self.sample, inputs)

    def with_kernels(self, kernels: Any) -> "Subject":
        """The subject with these kernels only, and with a prop that no call has used."""
        old = self.operator
        operator = ResolvedOperator(old.host, old.declaration, old.provider, old.cls, kernels)
        return Subject(operator, self.sample, self.inputs)

    def holds_indices(self, index: int) -> bool:
        values = self.inputs[index]
        return is_index_name(self.names.inputs[index]) and bool((values == values.round()).all())

    def cast(self, dtype: Any) -> "Subject | None":
        """The subject with its float inputs in another dtype, if the operator takes that."""
        try:
            return self.on([x.astype(dtype) if x.dtype.kind == "f" else x for x in self.inputs])
        except OphostError:
            return None

    def call(self, inputs: Sequence[Any], out: Any = None) -> list[Any]:
        with same_random_numbers():
            result = invoke(self.operator, inputs, dict(self.sample.params), out)
        return list(result) if isinstance(result, list | tuple) else [result]

    def forward(self, inputs: Sequence[Array] | None = None, train: bool = True) -> list[Array]:
        with autograd.pause(train):
            arrays = upload(self.inputs if inputs is None else inputs)
            return [output.asnumpy() for output in self.call(arrays)]

    def heads(self, outputs: Sequence[Any]) -> list[Array]:
        """Incoming gradients that differ everywhere, and that float16 holds exactly."""
        rng = np.random.default_rng(1)
        values = [
            rng.integers(64, 192, y.shape) / 128 * rng.choice((-1, 1), y.shape) for y in outputs
        ]
        return [
            (value if np.dtype(y.dtype).kind == "f" else 0 * value).astype(y.dtype)
            for value, y in zip(values, outputs, strict=True)
        ]

    def train(
        self,
        requests: dict[int, str] | None = None,
        start: float = 0,
        between: Callable[[], object] | None = None,
        head_scale: int = 1,
    ) -> Result:
        """Run forward, `between` and backward, with gradient arrays that hold `start` before."""
        requests = dict.fromkeys(self.varied, "write") if requests is None else requests
        arrays = self.uploaded()
        for index, request in requests.items():
            arrays[index].attach_grad(request)
            if arrays[index].grad is not None:
                arrays[index].grad[:] = start
        with autograd.record():
            outputs = self.call(arrays)
        if between:
            between()
        if any(request != "null" for request in requests.values()):
            autograd.backward(outputs, [head * head_scale for head in self.heads(outputs)])
        count = self.plan.arguments
        for name, array, before in zip(self.names.arguments, arrays, self.inputs, strict=False):
            cause = "the operator writes into an input, or into a view of one"
            self.expect_equal(f"input {name}, after the call", array.asnumpy(), before, cause, True)
        return Result(
            [output.asnumpy() for output in outputs],
            [None if x.grad is None else x.grad.asnumpy() for x in arrays[:count]],
            [state.asnumpy() for state in arrays[count:]],
        )

    def failure(self, problem: str, cause: Cause) -> CheckError:
        text = cause if isinstance(cause, str) else cause()
        return failure(self.operator.name, self.sample, problem, text)

    def warn_of_broadcast(self, problem: str) -> None:
        warnings.warn(f"{self.operator.name}: {problem}", BroadcastWarning, stacklevel=2)

    def expect_equal(
        self, what: str, found: Array, expected: Array, cause: Cause, exact: bool = False
    ) -> None:
        if found.shape != expected.shape:
            raise self.failure(f"{what} has shape {found.shape}, expected {expected.shape}", cause)
        sizes = [x.itemsize for x in (found, expected, *self.inputs) if x.dtype.kind == "f"]
        is_rounded = not exact and found.dtype.kind == "f"
        if where := first_difference(found, expected, _TOLERANCES[min(sizes)] if is_rounded else 0):
            problem = f"{what} is {found[where]!s} at {where}, expected {expected[where]!s}"
            raise self.failure(problem, cause)

    def expect_same(
        self, how: str, found: Result, expected: Result, cause: Cause, exact: bool = False
    ) -> None:
        gradients = [f"the gradient of {name}" for name in self.names.arguments]
        for names, ours, theirs in (
            (self.names.outputs, found.outputs, expected.outputs),
            (gradients, found.grads, expected.grads),
            (self.names.states, found.states, expected.states),
        ):
            for name, one, other in zip(names, ours, theirs, strict=False):
                if one is not None and other is not None:
                    self.expect_equal(f"{how}, {name}", one, other, cause, exact)


def first_difference(
    found: Array, expected: Array, tolerance: float, floor: float = 0.25
) -> tuple[int, ...] | None:
    """Where two arrays first differ by more than `tolerance` of the largest expected magnitude."""
    with np.errstate(all="ignore"):
        same = (found == expected) | ((found != found) & (expected != expected))
        if tolerance:
            wide = expected.astype(np.float64)
            scale = np.abs(wide[np.isfinite(wide)]).max(initial=floor)
            same |= np.abs(found - wide) <= tolerance * scale
    return None if same.all() else tuple(map(int, np.argwhere(~same)[0]))
