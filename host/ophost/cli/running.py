"""`ophost bench` and `ophost warm`."""

import dataclasses
import functools
import timeit
from collections.abc import Callable
from typing import Annotated

import numpy as np
import typer

from ophost import autograd
from ophost.cli.calls import CallOptions, DTypes, Params, Shapes, operator_errors
from ophost.cli.catalogue import OWN_CODE
from ophost.cli.health import NO_CACHE, cache_location
from ophost.cli.output import say
from ophost.cli.targets import all_operators, operators_in
from ophost.dispatch.invoke import invoke
from ophost.errors import GradientError, InputError, OphostError
from ophost.registry.host import Host
from ophost.runtime.clibrary import current_instruction_set
from ophost.runtime.context import CPU
from ophost.runtime.threads import get_num_threads
from ophost.testing.subject import Subject, upload
from ophost.viz import print_table

_ROUNDS = 7


def bench(
    op: Annotated[str, typer.Argument(help="An operator, a distribution or a .py file.")],
    shape: Shapes = None,
    param: Params = None,
    dtype: DTypes = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to spend on each figure.")
    ] = 0.5,
) -> None:
    """Time an operator with each kernel that fits."""
    rows = [["Operator", "Inputs", "Kernel", "Forward", "With backward"]]
    with Host():
        for name in operators_in(op):
            subjects = CallOptions(shape, param, dtype).subjects(name)
            if not subjects:
                raise InputError(f"{name} has no samples. Give --shape and --param.")
            largest = max(subjects, key=lambda subject: sum(x.size for x in subject.inputs))
            inputs = " ".join(f"{x.dtype}{x.shape}" for x in largest.inputs)
            with operator_errors(name):
                for label, subject in _with_each_kernel(largest):
                    times = [_median(run, seconds) if run else "-" for run in _runs(subject)]
                    rows.append([name, inputs, label, *times])
    print_table(rows)
    say(f"Medians of {_ROUNDS} rounds, {get_num_threads()} threads, {current_instruction_set()}.")


def warm(
    targets: Annotated[
        list[str] | None,
        typer.Argument(help="Operators, distributions or .py files. By default, all."),
    ] = None,
    shape: Shapes = None,
    param: Params = None,
    dtype: DTypes = None,
) -> None:
    """Compile kernels ahead of their first use."""
    cache, options, failed = cache_location(), CallOptions(shape, param, dtype), False
    if cache is None:
        raise OphostError(NO_CACHE)
    for target in targets or [""]:
        with Host():
            for name in operators_in(target) if targets else all_operators():
                try:
                    say(
                        f"ready   {name}"
                        if _warm_one(name, options)
                        else f"skipped {name}: no samples"
                    )
                except OphostError as error:
                    say(f"FAILED  {name}: {error}")
                    failed = True
    say(f"Kernel cache: {cache}")
    if failed:
        raise typer.Exit(1)


def _warm_one(name: str, options: CallOptions) -> bool:
    subjects = options.subjects(name)
    with operator_errors(name), np.errstate(all="ignore"):
        for subject in subjects:
            for dtyped in filter(None, (subject, subject.cast(np.float64))):
                _runs(dtyped)
    return bool(subjects)


def _with_each_kernel(subject: Subject) -> list[tuple[str, Subject]]:
    fitting = subject.operator.fitting_kernels(subject.plan.prop, subject.plan.in_specs, CPU)
    others = [(k.label, [(dataclasses.replace(k, priority=0), by)]) for k, by in fitting]
    return [(label, subject.with_kernels(only)) for label, only in [*others, (OWN_CODE, [])]]


def _runs(subject: Subject) -> tuple[Callable[[], object], Callable[[], object] | None]:
    """Inference, and training if there is a gradient. Each has run once, and so is compiled."""
    params, arrays = dict(subject.sample.params), upload(subject.inputs)
    forward = functools.partial(invoke, subject.operator, arrays, params)
    heads = upload(subject.heads(subject.forward()))
    forward()
    for index in subject.varied:
        arrays[index].attach_grad()

    def train() -> None:
        with autograd.record():
            outputs = forward()
        autograd.backward(outputs, heads)

    if not subject.varied:
        return forward, None
    try:
        train()
    except GradientError:  # it has no backward
        return forward, None
    return forward, train


def _median(run: Callable[[], object], seconds: float) -> str:
    once = min(timeit.repeat(run, number=1, repeat=3))
    number = max(1, int(seconds / _ROUNDS / once))
    each = float(np.median(timeit.repeat(run, number=number, repeat=_ROUNDS))) / number
    return f"{each * 1e6:.1f} us" if each < 1e-3 else f"{each * 1e3:.2f} ms"
