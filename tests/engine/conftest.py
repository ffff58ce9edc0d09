import contextlib

import pytest

import ophost


@pytest.fixture(autouse=True)
def host():
    with ophost.Host() as host:
        yield host
    with contextlib.suppress(Exception):  # so that one test's failure is not the next one's too
        ophost.engine.wait_for_all()
