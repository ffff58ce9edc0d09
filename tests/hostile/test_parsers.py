"""Seeded mutants of sound inputs give each parser a result or an OphostError."""

import random

import pytest

from parsers import PARSERS


@pytest.mark.parametrize("name, count", [("params", 2000), ("symbol", 600), ("parameter", 1000)])
def test_mutants(name, count):
    read, seeds, mutate = PARSERS[name]
    rng, sound = random.Random(0), seeds()
    for data in [*sound, *(mutate(rng.choice(sound), rng) for _ in range(count))]:
        read(data)
