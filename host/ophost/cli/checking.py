"""`ophost check`."""

import textwrap
from typing import Annotated

import typer

from ophost.cli.calls import CallOptions, DTypes, Params, Shapes, operator_errors
from ophost.cli.output import say
from ophost.cli.targets import all_operators, operators_in
from ophost.errors import InputError, OphostError
from ophost.registry.host import Host
from ophost.testing.check import check_samples, samples_of


def check(
    targets: Annotated[
        list[str] | None, typer.Argument(help="Operators, distributions or .py files.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every installed operator.")] = False,
    shape: Shapes = None,
    param: Params = None,
    dtype: DTypes = None,
) -> None:
    """Check operators' gradients and the rest of their contract."""
    if not targets and not everything:
        raise InputError("name an operator, a distribution or a .py file to check, or give --all")
    options, verdicts = CallOptions(shape, param, dtype), []
    for target in [*([None] if everything else []), *(targets or [])]:
        with Host() as host:  # a new one, so that one file's operators do not meet another's
            names = all_operators() if target is None else operators_in(target)
            for failure in host.failures if target is None else ():
                say(f"FAILED  {failure}")
                verdicts.append(False)
            verdicts += [_check_one(name, options, len(names) == 1) for name in names]
    say(f"{sum(verdicts)} passed, {verdicts.count(False)} failed")
    if not verdicts or not all(verdicts):
        raise typer.Exit(1)


def _check_one(name: str, options: CallOptions, is_alone: bool) -> bool:
    try:
        with operator_errors(name):
            samples = samples_of(name)
        if options and (is_alone or not samples):
            samples.append(options.sample(name))
        if not samples:
            raise InputError("it has no samples, so nothing was checked. Give --shape and --param.")
        check_samples(name, samples)
    except OphostError as error:
        say(f"FAILED  {name}\n{textwrap.indent(str(error), '  ')}")
        return False
    skipped = sum(bool(sample.skip_gradient) for sample in samples)
    note = f", gradient not checked in {skipped}" if skipped else ""
    say(f"ok      {name} ({len(samples)} sample{'s' * (len(samples) > 1)}{note})")
    return True
