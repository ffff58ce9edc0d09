import numpy as np
import pytest
from hypothesis import settings

import ophost

pytest_plugins = ["ophost.testing.pytest_plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(np=np, ophost=ophost, nd=ophost.nd, autograd=ophost.autograd)
