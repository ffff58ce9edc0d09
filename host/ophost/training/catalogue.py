"""The classes of one kind (optimizers, initializers or metrics) that can be made by name."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from ophost.errors import ContractError, InputError, ParameterError, suggest

_Class = TypeVar("_Class", bound=type)


class Catalogue:
    def __init__(self, base: type, noun: str) -> None:
        self.base, self.noun = base, noun
        self.classes: dict[str, type] = {}

    def register(self, klass: _Class, name: str | None = None) -> _Class:
        """A class decorator: `create` then knows the class by its name, in any case."""
        if not (isinstance(klass, type) and issubclass(klass, self.base)):
            raise ContractError(f"{klass!r} should be a subclass of {self.base.__name__}")
        self.classes[(name or klass.__name__).lower()] = klass
        return klass

    def alias(self, *aliases: str) -> Callable[[_Class], _Class]:
        """A class decorator that gives further names."""

        def decorate(klass: _Class) -> _Class:
            for name in aliases:
                self.register(klass, name)
            return klass

        return decorate

    def create(self, given: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        """An instance from a name, a dict of settings, or JSON. An instance is given back."""
        if given is None:
            given = kwargs.pop(self.noun, None)
        if isinstance(given, self.base):
            return given
        if isinstance(given, dict):
            return self.create(**given)
        if not isinstance(given, str):
            raise InputError(f"the {self.noun} should be a name or an instance, not {given!r}")
        if given.startswith(("[", "{")):
            return self._from_json(given)
        if given.lower() not in self.classes:
            hint = suggest(given, self.classes) or f" There are {', '.join(self.classes)}."
            raise ParameterError(f"there is no {self.noun} {given!r}.{hint}")
        return self.classes[given.lower()](*args, **kwargs)

    def _from_json(self, text: str) -> Any:
        try:
            parsed = json.loads(text)
            name, settings = (None, parsed) if isinstance(parsed, dict) else parsed
            settings = {**settings}
        except (ValueError, TypeError, RecursionError):
            raise ParameterError(
                f"the {self.noun} should be JSON like [name, {{settings}}], not {text!r:.200}"
            ) from None
        return self.create(name, **settings)
