"""The scopes that give new nodes their names and attributes."""

from collections import Counter
from contextvars import ContextVar
from typing import Any, Self

from ophost.errors import ParameterError


class NameManager:
    """Names a node after its operator and a count: `convolution0`. `with` starts a new count."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def get(self, name: str | None, hint: str) -> str:
        if name:
            return name
        self._counts[hint] += 1
        return f"{hint}{self._counts[hint] - 1}"

    def __enter__(self) -> Self:
        _managers.set((*_managers.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _managers.set(_managers.get()[:-1])


class Prefix(NameManager):
    """Puts a prefix before the name of each operator node made inside the `with` block."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def get(self, name: str | None, hint: str) -> str:
        return self._prefix + super().get(name, hint)


class AttrScope:
    """Gives these attributes, which are text, to each node made inside the `with` block."""

    def __init__(self, **attributes: str) -> None:
        self._attributes = checked_attributes(attributes)

    def __enter__(self) -> Self:
        _scopes.set((*_scopes.get(), _scopes.get()[-1] | self._attributes))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])


_managers: ContextVar[tuple[NameManager, ...]] = ContextVar("names", default=(NameManager(),))
_scopes: ContextVar[tuple[dict[str, str], ...]] = ContextVar("attributes", default=({},))


def checked_attributes(attributes: dict[str, Any]) -> dict[str, str]:
    if not isinstance(attributes, dict):
        raise ParameterError(f"attr should be a dict, but is {attributes!r}")
    for key, value in attributes.items():
        if not isinstance(value, str):
            raise ParameterError(f"the attribute {key} should be text, but is {value!r}")
    return attributes


def new_name(name: str | None, hint: str) -> str:
    if name is not None and not isinstance(name, str):
        raise ParameterError(f"name should be text, but is {name!r}")
    return _managers.get()[-1].get(name, hint)


def scoped_attributes(own: dict[str, Any] | None) -> dict[str, str]:
    return _scopes.get()[-1] | checked_attributes(own or {})
