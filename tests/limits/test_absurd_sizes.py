"""An absurd size is refused by an OphostError, before much memory is touched."""

import sys
from pathlib import Path

import pytest

import ophost
from ophost import nd, sym
from support import run_python

TESTS = Path(__file__).parent.parent


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_each_whole_number_of_each_operator():
    assert run_python("from limits.absurd_sizes import main; main()", cwd=TESTS) == ""


@pytest.mark.parametrize("size", [2**46, 2**63 - 1, 10**400], ids=["2**46", "2**63", "10**400"])
@pytest.mark.parametrize(
    "call",
    [
        nd.zeros,
        nd.eye,
        nd.arange,
        lambda n: nd.arange(3, repeat=n),
        lambda n: nd.linspace(0, 1, n),
        lambda n: nd.random.uniform(shape=n),
        lambda n: nd.sparse.zeros("csr", (n, 2)),
        lambda n: nd.sparse.csr_matrix(([1.0], ([0], [0])), shape=(n, 2)),
        lambda n: nd.sparse.zeros("row_sparse", (n, 2)).asnumpy(),
        lambda n: sym.split(sym.var("x"), num_outputs=n),
        lambda n: sym.relu(sym.var("x")).simple_bind(ophost.cpu(), x=(n,)),
        lambda n: (sym.zeros((n,)) + 1).eval(),
    ],
)
def test_the_functions_that_make_arrays(call, size):
    with pytest.raises(ophost.OphostError):
        call(size)


def test_a_type_code_of_more_digits_than_python_converts():
    text = sym.var("x", dtype="int64").tojson().replace('"6"', f'"{"9" * 5000}"')
    with pytest.raises(ophost.DTypeError):
        sym.load_json(text)
