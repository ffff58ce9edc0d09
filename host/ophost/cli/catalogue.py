"""`ophost list` and `ophost show`."""

import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

from ophost.cli.calls import CallOptions, DTypes, Params, Shapes, operator_errors
from ophost.cli.output import say
from ophost.contract.array_op import ArrayOp
from ophost.errors import InputError
from ophost.registry.declarations import Kernel
from ophost.registry.discovery import is_named
from ophost.registry.host import current_host
from ophost.registry.resolved import Description, ResolvedOperator, kernel_fits
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import as_dtype
from ophost.testing.subject import Subject
from ophost.viz import print_table

OWN_CODE = "(the operator's own)"


def list_operators(
    provider: Annotated[
        str | None, typer.Argument(help="Only this distribution's or plugin's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the operators, with their providers and kernels."""
    host = current_host()
    entries: list[dict[str, Any]] = []
    for name in host.operators():  # from the declarations, so that no deferred one is imported
        for operator, source in host._distinct_claims(name):
            if operator.name != name or (provider and not is_named(source, [provider])):
                continue
            kernels = [
                {"name": k.label, "provider": str(by), "device": k.device, "priority": k.priority}
                for k, by in host._kernels
                if k.operator in (name, *operator.aliases)
            ]
            aliases = list(operator.aliases)
            entries.append(
                {"name": name, "provider": str(source), "aliases": aliases, "kernels": kernels}
            )
    for failure in host.failures:
        say(failure, sys.stderr)
    if provider and not entries:
        raise InputError(f"{provider!r} provides no operator. `ophost doctor` lists the plugins.")
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    rows = [["Operator", "Provider", "Kernels", "Aliases"]]
    for entry in entries:
        others = [f"{kernel['name']} ({kernel['provider']})" for kernel in entry["kernels"]]
        cells = [", ".join(["own", *others]), ", ".join(entry["aliases"])]
        rows.append([entry["name"], entry["provider"], *cells])
    print_table(rows)


def show(
    op: Annotated[str, typer.Argument(help="The operator's name.")],
    shape: Shapes = None,
    param: Params = None,
    dtype: DTypes = None,
) -> None:
    """Describe an operator, and say which kernel serves a call and why."""
    operator = current_host()._resolve_op_type(op)
    with operator_errors(op):
        about = operator.describe()
    say(_signature(about))
    say(f"Provider: {about.provider} ({about.cls.__module__}.{about.cls.__qualname__})")
    if about.aliases:
        say(f"Aliases: {', '.join(about.aliases)}")
    if about.doc:
        say(f"\n{about.doc}")
    if about.parameters:
        say()
        print_table([["Parameter", "Type", "Default", ""], *_parameter_rows(about)])
    options = CallOptions(shape, param, dtype)
    subjects = options.subjects(op) if options or operator.kernels else []
    say()
    with operator_errors(op):
        _show_kernels(operator, subjects[0] if subjects else None)


def _signature(about: Description) -> str:
    parameters = [
        name if each.default is each.empty else f"{name}={each.default!r}"
        for name, each in about.parameters.items()
    ]
    no_inputs = issubclass(about.cls, ArrayOp) and not about.cls.arguments
    inputs = about.arguments or (() if no_inputs else ("...",))
    outputs = f" -> {', '.join(about.outputs)}" if about.outputs else ""
    return f"{about.name}({', '.join([*inputs, *parameters])}){outputs}"


def _parameter_rows(about: Description) -> list[list[str]]:
    fields = about.cls.fields() if issubclass(about.cls, ArrayOp) else {}
    return [
        [
            name,
            each.annotation if name in fields else "text",
            "required" if each.default is each.empty else repr(each.default),
            fields[name].param.doc if name in fields else "",
        ]
        for name, each in about.parameters.items()
    ]


def _show_kernels(operator: ResolvedOperator, subject: Subject | None) -> None:
    winner = None
    if subject:
        inputs = ", ".join(f"{x.dtype}{x.shape}" for x in subject.inputs)
        say(f"For a call on {inputs or 'no inputs'}:")
        chosen = operator._choose(subject.plan.prop, subject.plan.in_specs, CPU)
        winner = chosen[0] if chosen else None
    rows = [["Kernel", "Provider", "Priority", ""]]
    for kernel, provider in operator.kernels:
        verdict = _verdict(kernel, winner, subject) if subject else "give --shape to see if it wins"
        rows.append([kernel.label, str(provider), str(kernel.priority), verdict])
    own = "outranked" if winner else "wins: no other kernel fits with a priority of 0 or more"
    own = own if subject or not operator.kernels else "serves the calls that no other kernel takes"
    print_table([*rows, [OWN_CODE, str(operator.provider), "", own]])


def _verdict(kernel: Kernel, winner: Kernel | None, subject: Subject) -> str:
    if kernel is winner:
        return "wins: the highest priority of those that fit"
    dtypes = " or ".join(as_dtype(each).name for each in kernel.dtypes or ())
    needs = {
        "device": f"the device {kernel.device}",
        "dtypes": dtypes,
        "layout": f"the layout {kernel.layout}",
        "when": "its `when` to be true",
    }
    for condition, need in needs.items():
        alone = dataclasses.replace(Kernel("", ""), **{condition: getattr(kernel, condition)})
        if not kernel_fits(alone, subject.plan.prop, subject.plan.in_specs, CPU):
            return f"does not fit: needs {need}"
    return "fits, but is outranked"
