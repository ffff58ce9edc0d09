"""The options that describe a call of an operator, and the samples that they stand for."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import typer

from ophost import testing
from ophost.cli.checkpoints import named_options
from ophost.contract.sample import Sample
from ophost.errors import InputError, OphostError
from ophost.registry.host import current_host
from ophost.runtime.dtypes import Shape
from ophost.testing.check import samples_of
from ophost.testing.subject import Subject

Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="An input's shape, in order (4,5) or by name (data=4,5)."),
]
Params = Annotated[list[str] | None, typer.Option("--param", help="A parameter: alpha=0.5.")]
DTypes = Annotated[list[str] | None, typer.Option("--dtype", help="An input's dtype: label=int32.")]


@dataclasses.dataclass
class CallOptions:
    shapes: list[str] | None
    params: list[str] | None
    dtypes: list[str] | None

    def __bool__(self) -> bool:
        return bool(self.shapes or self.params or self.dtypes)

    def sample(self, op: str) -> Sample:
        shapes = self.shapes or []
        named = named_options([text for text in shapes if "=" in text], "--shape NAME=4,5")
        with operator_errors(op):
            return testing.make_sample(
                op,
                *(_shape(text) for text in shapes if "=" not in text),
                named={name: _shape(text) for name, text in named.items()},
                params=named_options(self.params, "--param NAME=VALUE"),
                dtypes=named_options(self.dtypes, "--dtype NAME=DTYPE"),
            )

    def subjects(self, op: str) -> list[Subject]:
        """The call described, or else the operator's samples; in float32 where that is allowed."""
        operator = current_host()._resolve_op_type(op)
        with operator_errors(op):
            samples = [self.sample(op)] if self else samples_of(op)
            subjects = [Subject(operator, sample) for sample in samples if not sample.raises]
            return subjects if self.dtypes else [s.cast(np.float32) or s for s in subjects]


@contextlib.contextmanager
def operator_errors(op: str) -> Iterator[None]:
    """An operator may raise anything at a call that it cannot take. Make that a message."""
    try:
        yield
    except OphostError as error:
        error.args = (str(error).partition("\n  node created at")[0],)  # which is in this command
        raise
    except Exception as error:
        raise InputError(f"{op} cannot take this call: {type(error).__name__}: {error}") from error


def _shape(text: str) -> Shape:
    extents = re.split(r"[,x]", text.strip("()[], "))
    if not all(re.fullmatch(r" *[0-9]{1,12} *", extent) and int(extent) for extent in extents):
        raise InputError(f"a shape should be positive whole numbers, like 4,5, but is {text!r}")
    return tuple(map(int, extents))
