"""Typed parameters: their declaration, and their parsing from Python values or MXNet's text."""

import copy
import operator
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from ophost.errors import ContractError, ParameterError, suggest
from ophost.runtime.dtypes import as_dtype

Parser = Callable[[Any], Any]
REQUIRED: Any = object()


@dataclass(frozen=True)
class Param:
    """Describes a field: `size: Annotated[int, Param("Length of a row.", min=1)]`.

    `min` and `max` are inclusive, and apply to each member of a tuple. A `runtime` field may
    differ from call to call at no cost, so shapes, dtypes and `prepare` must not depend on it.
    """

    doc: str = ""
    _: KW_ONLY
    min: float | None = None
    max: float | None = None
    runtime: bool = False


def as_text(value: Any) -> str:
    """`str(value)`, as MXNet passes it, except that an array keeps every element and digit."""
    if type(value) is tuple and set(map(type, value)) <= {int}:
        return str(value)  # a shape, for which setting NumPy's options would take far longer
    if isinstance(value, (np.ndarray, list, tuple, dict)):
        with np.printoptions(threshold=sys.maxsize, floatmode="unique", legacy="1.25"):
            return str(value)
    return str(value)


def _parse_int(value: Any) -> int:
    if isinstance(value, str):
        text = value.strip().removesuffix("L")  # Python 2 wrote `8L`
        value = int(text) if text.lstrip("+-").isdecimal() else float(text)
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or not -(2**63) <= operator.index(value) < 2**63:
        raise ValueError(value)
    return operator.index(value)


def _parse_float(value: Any) -> float:
    if not isinstance(value, float | int | str | np.integer | np.floating | np.bool_):
        raise TypeError(value)
    return float(value)


def _parse_bool(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]


def _parse_str(value: Any) -> str:
    if not isinstance(value, str | int):
        raise TypeError(value)
    return str(value)


def _parse_none(value: Any) -> None:
    if not _is_none(value):
        raise ValueError(value)


def _parse_any(value: Any) -> Any:
    # The operator is cached under the value's contents, which the caller may go on to change.
    if type(value) in (list, tuple):
        return type(value)(map(_parse_any, value))
    if type(value) is dict:
        return {key: _parse_any(member) for key, member in value.items()}
    return copy.copy(value) if isinstance(value, set | bytearray | np.ndarray) else value


def _is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip() == "None")


def _members(value: Any) -> list[Any]:
    if isinstance(value, str):
        bracketed = re.fullmatch(r"\((.*)\)|\[(.*)\]", value.strip(), re.DOTALL)
        inner = value if bracketed is None else bracketed[1] or bracketed[2] or ""
        return inner.strip().removesuffix(",").split(",") if inner.strip() else []
    return list(value) if isinstance(value, tuple | list | range) else [value]


def _tuple_parser(kinds: tuple[Any, ...]) -> Parser:
    parsers = [_parser(kind) for kind in kinds if kind is not ...]

    def parse(value: Any) -> tuple[Any, ...]:
        members = _members(value)
        wanted = parsers * len(members) if kinds[-1] is ... else parsers
        return tuple(each(member) for each, member in zip(wanted, members, strict=True))

    return parse


def _union_parser(kinds: tuple[Any, ...]) -> Parser:
    # None goes first, or a `str` would take "None" for a word.
    parsers = [_parser(kind) for kind in sorted(kinds, key=lambda kind: kind is not type(None))]
    exact = {kind for kind in kinds if kind in (float, bool)}

    def parse(value: Any) -> Any:
        if type(value) in exact:
            return value
        for each in parsers[:-1]:
            try:
                return each(value)
            except _REFUSALS:
                continue
        return parsers[-1](value)

    return parse


_REFUSALS = (TypeError, ValueError, KeyError, OverflowError)
_SIMPLE: dict[Any, Parser] = {
    int: _parse_int,
    float: _parse_float,
    bool: _parse_bool,
    str: _parse_str,
    type(None): _parse_none,
    np.dtype: as_dtype,
    Any: _parse_any,
}


def _parser(kind: Any) -> Parser:
    origin, members = get_origin(kind) or kind, get_args(kind)
    if origin is Literal:
        choices = {str(choice): choice for choice in members}
        return lambda value: choices[str(value)]
    if origin in (Union, types.UnionType):
        return _union_parser(members)
    if origin is tuple and members:
        return _tuple_parser(members)
    if origin not in _SIMPLE:
        raise ContractError(
            f"a parameter cannot have the type {kind}. Use int, float, bool, str, np.dtype, "
            "Literal, tuple[...], or a union of these and None."
        )
    return _SIMPLE[origin]


def type_text(kind: Any) -> str:
    origin, members = get_origin(kind) or kind, get_args(kind)
    if origin is Literal:
        return " | ".join(map(repr, members))
    if origin in (Union, types.UnionType):
        return " | ".join(map(type_text, members))
    if origin is tuple:
        return f"tuple[{', '.join('...' if m is ... else type_text(m) for m in members)}]"
    return "None" if origin is type(None) else str(origin.__name__)


class Field:
    """One declared parameter."""

    def __init__(self, name: str, annotation: Any, default: Any) -> None:
        annotated = get_origin(annotation) is Annotated
        self.kind, *notes = get_args(annotation) if annotated else (annotation,)
        self.param = next((note for note in notes if isinstance(note, Param)), Param())
        self.name, self.default = name, default
        self._parse = _parser(self.kind)
        self._bounded = self.param.min is not None or self.param.max is not None
        #: The type, if there is one, of which `parse` returns every value as it is.
        self.free_type = float if self.kind is float and not self._bounded else None

    def parse(self, value: Any) -> Any:
        try:
            parsed = self._parse(value)
        except _REFUSALS:
            if _is_none(value) and self.default is not REQUIRED:
                return self.default
            raise ParameterError(
                f"{self.name} should be {type_text(self.kind)}, but is {value!r:.200}"
            ) from None
        if self._bounded:
            self._check_bounds(parsed)
        return parsed

    def _check_bounds(self, parsed: Any) -> None:
        low, high = self.param.min, self.param.max
        for number in parsed if isinstance(parsed, tuple) else (parsed,):
            # Written so that NaN is out of bounds.
            if number is not None and low is not None and not number >= low:
                raise ParameterError(f"{self.name} should be at least {low}, but is {parsed}")
            if number is not None and high is not None and not number <= high:
                raise ParameterError(f"{self.name} should be at most {high}, but is {parsed}")


def fields_of(cls: type, base: type) -> dict[str, Field]:
    """The public annotated attributes of a class, but for those that `base` has too."""
    annotations = typing.get_type_hints(cls, include_extras=True)
    reserved = {*dir(base), *typing.get_type_hints(base)}
    return {
        name: Field(name, annotation, getattr(cls, name, REQUIRED))
        for name, annotation in annotations.items()
        if name not in reserved
        and not name.startswith("_")
        and typing.ClassVar not in (annotation, get_origin(annotation))
    }


def parse_fields(fields: Mapping[str, Field], given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in fields:
            raise unknown_parameter(name, fields)
    for name, field in fields.items():
        if field.default is REQUIRED and name not in given:
            raise ParameterError(f"the parameter {name} ({type_text(field.kind)}) is required")
    return {name: fields[name].parse(value) for name, value in given.items()}


def unknown_parameter(name: str, known: typing.Collection[str]) -> ParameterError:
    hint = suggest(name, known) or f" It takes {', '.join(known) or 'none'}."
    return ParameterError(f"there is no parameter {name!r}.{hint}")
