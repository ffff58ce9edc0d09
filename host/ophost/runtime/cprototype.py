"""Read from a C prototype what cffi drops or cannot parse: names, `restrict` and array bounds."""

import re
from typing import NamedTuple

from ophost.errors import ContractError

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_RESTRICT = re.compile(r"\b(?:restrict|__restrict(?:__)?)\b")
_FUNCTION = re.compile(r"([^()]*?)\b(\w+)\s*\(([^()]*)\)")
_TYPE_WORDS = {"char", "short", "int", "long", "double", "const", "*"}


class CParameter(NamedTuple):
    text: str  # as cffi takes it: an array is a pointer, and nothing is `restrict`
    name: str
    is_restrict: bool
    bounds: tuple[str, ...]  # the text between each pair of brackets


def parse_parameters(listed: str) -> list[CParameter]:
    listed = _COMMENT.sub(" ", listed).strip()
    return [] if listed in ("", "void") else [_parameter(text) for text in listed.split(",")]


def _parameter(declared: str) -> CParameter:
    head, _, brackets = _RESTRICT.sub(" ", declared).partition("[")
    brackets = re.sub(r"\b(?:static|const)\b", "", brackets)
    bounds = tuple(bound.strip() for bound in re.findall(r"([^\[\]]*)\]", brackets))
    *kind, name = re.findall(r"\w+|\S", head) or [""]
    if bounds:
        is_named = set(kind) - {"const"} and name not in _TYPE_WORDS
        head = f"{' '.join(kind)} *{name}" if is_named else f"{head} *"
    return CParameter(" ".join(head.split()), name, bool(_RESTRICT.search(declared)), bounds)


class Prototype(NamedTuple):
    name: str
    parameters: list[CParameter]
    declarations: str  # for `ffi.cdef`


def parse_prototype(text: str) -> Prototype:
    """The last declaration is the function's. Typedefs and enums may come before it."""
    before, end, last = _COMMENT.sub(" ", text).strip().removesuffix(";").rpartition(";")
    found = _FUNCTION.fullmatch(last.strip())
    if found is None or not found[1].strip() or "..." in found[3]:
        raise ContractError(
            "expected the prototype of one C function with fixed parameters, as in "
            f"'int scale(float *x, size_t n)', but got {text!r}. Declare a callback as `uintptr_t`."
        )
    parameters = parse_parameters(found[3])
    listed = ", ".join(parameter.text for parameter in parameters) or "void"
    return Prototype(found[2], parameters, f"{before}{end}{found[1]}{found[2]}({listed});")
