"""A host's iterators, KVStores and devices: things that plugins provide under a name."""

from collections.abc import Sequence

from ophost.errors import PluginError, suggest
from ophost.registry.declarations import SCRIPT, Extension, Provider
from ophost.registry.discovery import Failure, is_named

_Claim = tuple[Extension, Provider]


class Extensions:
    def __init__(self) -> None:
        self._claims: list[_Claim] = []  # replaced, never changed, so readers need no lock

    def add(self, declaration: Extension, provider: Provider) -> None:
        """Replaces what the same provider declared under that kind and name."""
        key = type(declaration), declaration.name, provider
        others = [(e, p) for e, p in self._claims if (type(e), e.name, p) != key]
        self._claims = [*others, (declaration, provider)]

    def names(self, kind: type[Extension]) -> list[str]:
        return sorted({each.name for each, _ in self._claims if isinstance(each, kind)})

    def choose(
        self, kind: type[Extension], qualified: str, failures: Sequence[Failure], advice: str
    ) -> _Claim:
        source, _, name = qualified.rpartition(":")
        claims = [
            (each, provider)
            for each, provider in self._claims
            if isinstance(each, kind) and each.name == name
            if not source or is_named(provider, [source])
        ]
        if not claims:
            notes = "".join(f" {note}" for note in (advice, *failures) if note)
            raise PluginError(
                f"there is no {kind.noun} {qualified!r}.{suggest(name, self.names(kind))}{notes}"
            ) from (failures[0].error if failures else None)

        best = max(claims, key=_rank)
        for other in claims:
            if _rank(other) == _rank(best) and other[0].target != best[0].target:
                raise PluginError(
                    f"'{best[1]}' and '{other[1]}' both provide the {kind.noun} {name!r}. Rename "
                    f"one or give it a priority, or choose with '{other[1]}:{name}'."
                )
        return best


def _rank(claim: _Claim) -> tuple[int, bool]:
    return claim[0].priority, claim[1] is SCRIPT
