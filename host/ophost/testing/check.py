"""`check_op`, and those of its checks that compare one way of running an operator with another."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ophost import autograd
from ophost.contract.inference import fits
from ophost.contract.prop import CustomOpProp
from ophost.contract.sample import Sample
from ophost.errors import ContractError, OphostError, ShapeError
from ophost.registry.declarations import SCRIPT, Operator
from ophost.registry.host import current_host
from ophost.registry.resolved import ResolvedOperator, as_prop_class
from ophost.runtime.clibrary import instruction_set
from ophost.runtime.context import CPU
from ophost.runtime.threads import instruction_sets
from ophost.testing.bound import check_in_graph
from ophost.testing.crashes import explained
from ophost.testing.gradient import check_gradients
from ophost.testing.leaks import check_leaks
from ophost.testing.lopsided import check_lopsided
from ophost.testing.sparse import check_sparse
from ophost.testing.subject import CheckError, Result, Subject, upload
from ophost.testing.writes import check_writes


def all_samples(names: Sequence[str] | None = None) -> Iterator[tuple[str, Sample]]:
    """Each sample of these operators (by default the current host's), with the operator's name."""
    host = current_host()
    for name in host.operators() if names is None else names:
        operator = host._resolve_op_type(name)
        if names is not None or operator.name == name:  # and not once more for each alias
            yield from ((name, sample) for sample in samples_of(name))


def check_op(op: Any, sample: Sample | None = None) -> None:
    """Check an operator, given by name or as its class, on a sample or on all of its own.

    Raises `CheckError` at the first fault. This proves that the operator is consistent, not that
    it computes what was meant: test that with known answers.
    """
    check_samples(op, samples_of(op) if sample is None else [sample], is_whole=sample is None)


def check_samples(op: Any, samples: Sequence[Sample], is_whole: bool = True) -> None:
    """If these are all that the operator is checked on, one must be a call that it accepts."""
    operator = resolve_operator(op)
    if is_whole and all(sample.raises for sample in samples):
        lack = "only samples that it refuses" if samples else "no samples"
        raise CheckError(f"{operator.name} has {lack}, so nothing was checked. Pass a Sample.")
    checked = []
    for sample in samples:
        with explained(operator.name, sample):
            if sample.raises:
                _check_refusal(operator, sample)
            else:
                subject = Subject(operator, sample)
                checked.append((subject, _check_sample(subject)))
    for subject, result in checked if len(checked) > 1 else ():
        with explained(operator.name, subject.sample):
            cause = "a parameter or a shape is kept on a class or in a module, for all calls"
            subject.expect_same("after the other samples", subject.train(), result, cause, True)


def samples_of(op: Any) -> list[Sample]:
    return list(resolve_operator(op).cls.samples(np.random.default_rng(0)))


def resolve_operator(op: Any) -> ResolvedOperator:
    host = current_host()
    if isinstance(op, str):
        return host._resolve_op_type(op)
    cls: type[CustomOpProp] = as_prop_class(getattr(op, "prop", op))
    return ResolvedOperator(host, Operator(cls.__name__, cls), SCRIPT, cls)


def _check_refusal(operator: ResolvedOperator, sample: Sample) -> None:
    expected = sample.raises or Exception
    try:
        subject = Subject(operator, sample)
        subject.forward()
    except expected:
        return
    raise subject.failure(
        f"it should be refused with {expected.__name__}, but was accepted",
        "validate, infer_shape or forward lacks the test for it",
    )


def _check_sample(subject: Subject) -> Result:
    result = subject.train()
    check_writes(subject)
    _check_inference(subject, result)
    check_leaks(subject, result)
    _check_modes(subject, result)
    check_gradients(subject)
    _check_requests(subject, result)
    _check_out(subject, result)
    _check_strided(subject, result)
    check_in_graph(subject, result)
    check_lopsided(subject)
    _check_empty(subject)
    _check_dtypes(subject)
    _check_kernels(subject)
    check_sparse(subject)
    return result


def _check_inference(subject: Subject, result: Result) -> None:
    try:
        inferred = subject.plan.inferred_outputs()
    except ShapeError:  # a composite with a data-dependent step inside
        return
    for name, (shape, dtype), found in zip(
        subject.names.outputs, inferred, result.outputs, strict=False
    ):
        if not fits(found.shape, shape) or found.dtype != dtype:
            raise subject.failure(
                f"{name} is {found.dtype}{found.shape}, inferred {dtype}{shape}",
                "infer_shape or infer_type disagrees with forward",
            )


def _check_modes(subject: Subject, result: Result) -> None:
    cause = "the outputs depend on whether backward will follow"
    subject.expect_same("when not recorded", Result(subject.forward(), [], []), result, cause)


def _check_requests(subject: Subject, result: Result) -> None:
    if not subject.varied:
        return
    cause = "backward treats `req` wrongly, or one gradient relies on another being computed"
    overwritten = subject.train(start=77)
    subject.expect_same("with req='write' over old values", overwritten, result, cause, exact=True)
    sums = [None if grad is None else grad + grad.dtype.type(1) for grad in result.grads]
    added = subject.train(dict.fromkeys(subject.varied, "add"), start=1)
    subject.expect_same("with req='add'", added, dataclasses.replace(result, grads=sums), cause)
    for index in subject.varied[:8] if len(subject.varied) > 1 else ():
        requests = dict.fromkeys(subject.varied, "null") | {index: "write"}
        subject.expect_same(
            "with req='null' for the others", subject.train(requests), result, cause
        )


def _check_out(subject: Subject, result: Result) -> None:
    """`out=` gives the same, into arrays of its own and in place of each input that fits."""
    first, count = result.outputs[0], subject.plan.arguments
    same = [(x.shape, x.dtype) == (first.shape, first.dtype) for x in subject.inputs[:count]]
    for index in (None, *np.flatnonzero(same)[:8]):
        arrays, out = upload(subject.inputs), upload([np.ones_like(y) for y in result.outputs])
        how, cause = "with out=", "forward reads its output buffer before writing it"
        if index is not None:
            out[0], how = arrays[index], f"in place of {subject.names.arguments[index]}"
            cause = "`inplace` is declared, but forward reads the input after writing the output"
        with autograd.pause(train_mode=True):
            subject.call(arrays, out)
        subject.expect_same(how, Result([y.asnumpy() for y in out], [], []), result, cause)


def _check_strided(subject: Subject, result: Result) -> None:
    count = subject.plan.arguments
    if not subject.inputs:
        return
    strided = [np.repeat(x, 2, axis=-1)[..., ::2] for x in subject.inputs[:count]]
    with autograd.pause(train_mode=True):
        outputs = subject.call([*strided, *(state.copy() for state in subject.inputs[count:])])
    cause = "forward takes the memory of its inputs to be contiguous"
    subject.expect_same("on strided NumPy arrays", Result(outputs, [], []), result, cause)


def _check_empty(subject: Subject) -> None:
    """With no rows in an input, and in those that are as long, a call works or is refused."""
    arguments = subject.inputs[: subject.plan.arguments]
    for length in {len(x) for x in arguments}:
        emptied = [x[:0] if len(x) == length else x for x in arguments]
        try:
            empty = subject.on([*emptied, *subject.inputs[len(arguments) :]])
        except ContractError:
            raise
        except (OphostError, ValueError, AssertionError):
            continue
        try:
            empty.train()
        except Exception as error:
            if isinstance(error, ContractError | CheckError) or not isinstance(error, OphostError):
                shapes = ", ".join(str(x.shape) for x in emptied)
                raise subject.failure(
                    f"empty inputs {shapes} raise {type(error).__name__}: {error}",
                    "something needs an element. Handle the case, or refuse it in infer_shape",
                ) from error


def _check_dtypes(subject: Subject) -> None:
    """Each float dtype that inference accepts runs, and gives the same to within its rounding."""
    for dtype in (np.float32, np.float16) if subject.varied else ():
        with np.errstate(over="ignore"):
            narrow = subject.cast(dtype)
        wide = narrow and narrow.cast(np.float64)
        if narrow and wide:
            how = f"in {np.dtype(dtype)}, against float64"
            cause = "it overflows or cancels in this dtype. Widen it, or leave it out of `dtypes`"
            narrow.expect_same(how, narrow.train(), wide.train(), cause)


def _check_kernels(subject: Subject) -> None:
    """Each instruction set and each other kernel agrees with the operator's own code."""
    operator = subject.operator
    for dtyped in filter(None, (subject, subject.cast(np.float32))):
        own = dtyped.with_kernels([])
        expected = own.train()
        for variant in instruction_sets():
            with instruction_set(variant):
                cause = "the C code assumes a vector width, or mishandles the last elements"
                dtyped.expect_same(f"with {variant} instructions", own.train(), expected, cause)
        for kernel, provider in operator.fitting_kernels(own.plan.prop, own.plan.in_specs, CPU):
            other = dtyped.with_kernels([(dataclasses.replace(kernel, priority=0), provider)])
            cause = "the kernel computes something else, or its conditions admit too many calls"
            dtyped.expect_same(f"with the kernel {kernel.label!r}", other.train(), expected, cause)
            check_writes(other)
