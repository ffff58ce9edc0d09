"""Ask a prop in which storage types it takes and gives its arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ophost.array.spec import STORAGE_TYPES
from ophost.contract.inference import Names
from ophost.errors import ContractError

if TYPE_CHECKING:
    from ophost.contract.prop import CustomOpProp

Stypes = list[str]


class ForwardTypes(NamedTuple):
    inputs: Stypes  # the arguments, then the auxiliary states
    outputs: Stypes


class BackwardTypes(NamedTuple):
    out_grads: Stypes
    inputs: Stypes
    outputs: Stypes
    in_grads: Stypes


def is_dense(*groups: Sequence[str]) -> bool:
    return all(stype == "default" for group in groups for stype in group)


def _groups(answer: Any, method: str, counts: Sequence[int]) -> list[Stypes]:
    """The last group, for the auxiliary states, is optional. What a group leaves out is dense."""
    is_list = isinstance(answer, list | tuple) and all(isinstance(g, list | tuple) for g in answer)
    if not is_list or len(counts) - len(answer) not in (0, 1):
        raise ContractError(f"{method} should return {len(counts)} lists, but gave {answer!r}")
    for stype in (stype for group in answer for stype in group):
        if stype not in STORAGE_TYPES:
            raise ContractError(f"{method} gave {stype!r}, not default, row_sparse or csr")
    pairs = zip([*answer, ()], counts, strict=False)
    return [[*group, *["default"] * count][:count] for group, count in pairs]


def ask_forward(prop: "CustomOpProp", names: Names, given: Stypes) -> ForwardTypes:
    answer = prop.infer_storage_type(given[: len(names.arguments)])
    arguments, outputs, states = _groups(answer, "infer_storage_type", [*map(len, names)])
    return ForwardTypes(arguments + states, outputs)


def ask_backward(
    prop: "CustomOpProp", names: Names, out_grads: Stypes, inputs: Stypes, outputs: Stypes
) -> BackwardTypes:
    count = len(names.arguments)
    given = [out_grads, inputs[:count], outputs, ["default"] * count, inputs[count:]]
    answer = prop.infer_storage_type_backward(*map(list, given))
    found = _groups(answer, "infer_storage_type_backward", [*map(len, given)])
    return BackwardTypes(found[0], found[1] + found[4], found[2], found[3])
