"""The nodes of a graph. A node never changes once it is made, but for its attributes."""

import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from ophost.array.spec import STORAGE_TYPES, as_stype
from ophost.contract.params import Field
from ophost.dispatch.arguments import prop_for
from ophost.errors import InputError, OphostError, blame
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.dtypes import DTYPES, DType, as_dtype

Edge = tuple["Variable | Operation", int]  # a node, and which of its outputs

_PACKAGE = str(Path(__file__).parent.parent) + "/"
_SHAPE = Field("__shape__", tuple[int, ...], None)
_DTYPES_BY_CODE = {str(code): dtype for code, dtype in enumerate(DTYPES)}
_STYPES_BY_CODE = {str(code): name for code, name in enumerate(("default", *STORAGE_TYPES), -1)}
# MXNet stores these with double underscores, and answers to either spelling.
HIDDEN_KEYS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage")


def calling_line() -> str:
    """The line of the user's program that led here."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def stored_key(key: str) -> str:
    return f"__{key}__" if key in HIDDEN_KEYS else key


def stored_attributes(attributes: dict[str, str]) -> dict[str, str]:
    return {stored_key(key): value for key, value in attributes.items()} if attributes else {}


class Variable:
    """An input of the graph. Variables of one name are one input."""

    __slots__ = ("attributes", "name", "origin")
    inputs: tuple[Edge, ...] = ()
    visible = 1

    def __init__(self, name: str, attributes: dict[str, str], origin: str) -> None:
        self.name, self.attributes, self.origin = name, stored_attributes(attributes), origin

    def with_inputs(self, inputs: Iterable[Edge]) -> "Variable":
        return Variable(self.name, self.attributes, self.origin)

    def output_name(self, index: int) -> str:
        return self.name

    def stored_shape(self) -> tuple[int | None, ...] | None:
        """The shape that the variable was declared with. MXNet writes 0 or -1 for unknown."""
        if "__shape__" not in self.attributes:
            return None
        extents = _SHAPE.parse(self.attributes["__shape__"]) or ()
        return tuple(extent if extent > 0 else None for extent in extents) or None

    def stored_stype(self) -> str:
        """The storage type that the variable was declared with. MXNet writes -1 for unknown."""
        text = self.attributes.get("__storage_type__", "-1")
        return as_stype(_STYPES_BY_CODE.get(text, text))

    def stored_dtype(self) -> DType | None:
        text = self.attributes.get("__dtype__", "-1")
        return None if text == "-1" else as_dtype(_DTYPES_BY_CODE.get(text, text))


class Operation:
    """A call of an operator. `inputs` has its arguments, then its auxiliary states."""

    __slots__ = (
        "absent",
        "attributes",
        "identity",
        "inputs",
        "name",
        "names",
        "operator",
        "origin",
        "params",
        "prop",
        "visible",
    )

    def __init__(
        self,
        operator: ResolvedOperator,
        name: str,
        inputs: Iterable[Edge],
        params: dict[str, Any],
        attributes: dict[str, str],
        origin: str,
        absent: tuple[str, ...] = (),
    ) -> None:
        self.operator, self.name, self.params, self.absent = operator, name, params, absent
        self.inputs, self.attributes = tuple(inputs), stored_attributes(attributes)
        self.origin = origin
        self.identity = object()  # shared with the copies that stand for it after passes
        self.prop, self.names = prop_for(operator, params, len(self.inputs), absent)
        self.visible = self.prop._visible_outputs()
        if self.names.states:
            for state, (source, _) in zip(self.names.states, self.states, strict=False):
                if not isinstance(source, Variable):
                    raise InputError(f"the auxiliary state {state} should be a variable")

    @property
    def states(self) -> tuple[Edge, ...]:
        return self.inputs[len(self.names.arguments) :]

    def with_inputs(self, inputs: Iterable[Edge]) -> "Operation":
        rest = self.params, self.attributes, self.origin, self.absent
        return Operation(self.operator, self.name, inputs, *rest)

    def rewired(self, inputs: Iterable[Edge]) -> "Operation":
        """The same node in another form of its graph, where equal values have other sources."""
        node = self.with_inputs(inputs)
        node.identity = self.identity
        return node

    def output_name(self, index: int) -> str:
        return f"{self.name}_{self.names.outputs[index]}"

    def explain(self, error: BaseException, step: str) -> None:
        explain(error, self.operator.name, self.name, self.origin, step)


def explain(error: BaseException, op_name: str, name: str, origin: str, step: str) -> None:
    """Name the node in an error on its way out, and the line that made it."""
    if isinstance(error, OphostError) and error.operator is None:
        error.operator = op_name
        error.args = (f"{op_name} {name!r}: {error}\n  node created at {origin}",)
    else:
        blame(error, op_name, step)
        error.add_note(f"in the node {name!r}, created at {origin}")


def in_order(heads: Iterable[Edge]) -> list[Variable | Operation]:
    """The nodes behind the heads, each after its inputs, depth first as in MXNet."""
    order: list[Variable | Operation] = []
    seen = set()
    stack: list[tuple[Any, Any]] = [(None, iter(heads))]
    while stack:
        node, edges = stack[-1]
        for source, _ in edges:
            if source not in seen:
                seen.add(source)
                stack.append((source, iter(source.inputs)))
                break
        else:
            stack.pop()
            order.append(node)
    return order[:-1]
