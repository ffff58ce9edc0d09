import pytest

import ophost


@pytest.fixture(autouse=True)
def _fresh_names():
    with ophost.name.NameManager():
        yield
