"""For a plugin's tests. Turn it on with `-p ophost.testing.pytest_plugin` or `pytest_plugins`.

It has no entry point, so pytest imports nothing of ophost in a project that does not ask for it.
"""

from collections.abc import Callable, Iterator

import pytest

from ophost.registry.host import Host
from ophost.testing.check import check_op
from ophost.testing.selection import operators_of


@pytest.fixture
def host() -> Iterator[Host]:
    """A current host of the test's own, so that what it registers reaches no other test."""
    with Host() as fresh:
        yield fresh


def contract_test(distribution: str) -> Callable[[str], None]:
    """`test_contract = contract_test("acme-ops")` runs `check_op` on each of its operators."""
    with Host():
        names = operators_of(distribution)

    @pytest.mark.parametrize("op", names)
    def test(op: str) -> None:
        with Host():
            check_op(op)

    return test
