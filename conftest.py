import numpy as np
import pytest
from hypothesis import settings

import ophost

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(np=np, ophost=ophost, nd=ophost.nd, autograd=ophost.autograd)


@pytest.fixture
def host():
    """A current host of the test's own, so that what it registers reaches no other test."""
    with ophost.Host() as fresh:
        yield fresh
