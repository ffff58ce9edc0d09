"""Arrays of more than 2**31 elements. `make test-huge` runs these, one at a time, in 10 GB.

An input is zeros but for its last row, which lies past element 2**31. Such zeros take no memory.
"""

import gc

import numpy as np
import pytest

import ophost
from ophost import nd

WIDTH = 2**15
ROWS = 2**16 + 2
LAST = np.arange(WIDTH) % 100 + 1


@pytest.fixture(autouse=True)
def _one_at_a_time(host):
    gc.collect()


def huge(dtype="float32"):
    data = np.zeros((ROWS, WIDTH), dtype)
    data[-1] = LAST
    return data


def assert_rows(found, zero_row, last_row):
    for row in (0, ROWS // 2, -2):
        np.testing.assert_allclose(found[row], zero_row, rtol=1e-5)
    np.testing.assert_allclose(found[-1], last_row, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    "call, dtype, expected",
    [
        pytest.param(nd.relu, "float32", lambda x: x, id="relu"),
        pytest.param(nd.sigmoid, "float32", lambda x: 1 / (1 + np.exp(-x)), id="sigmoid"),
        pytest.param(lambda x: nd.elemwise_add(x, x), "float32", lambda x: 2 * x, id="add"),
        pytest.param(lambda x: nd.elemwise_add(x, x), "uint8", lambda x: 2 * x, id="add uint8"),
        pytest.param(
            lambda x: nd.broadcast_add(x, x[-1:]), "float32", lambda x: x + LAST, id="broadcast"
        ),
        pytest.param(lambda x: nd.cast(x, "float16"), "float32", lambda x: x, id="narrowing"),
        pytest.param(lambda x: nd.cast(x, "float32"), "uint8", lambda x: x, id="widening"),
    ],
)
def test_elementwise(call, dtype, expected):
    assert_rows(call(huge(dtype)), expected(0 * LAST), expected(LAST))


def test_a_users_elementwise_operator():
    @ophost.elementwise("triple_and_one")
    def triple_and_one(x):
        return 3 * x + 1

    assert_rows(nd.triple_and_one(huge()), 1, 3 * LAST + 1)


@pytest.mark.parametrize("name", ["sum", "max", "mean", "norm"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_reductions(name, axis):
    last = LAST[None].astype(float)
    reference = {"sum": np.sum, "max": np.max, "mean": np.sum, "norm": np.linalg.norm}[name]
    count = {None: ROWS * WIDTH, 0: ROWS, 1: WIDTH}[axis] if name == "mean" else 1
    found = getattr(nd, name)(huge(), axis=axis)
    if axis == 1:
        assert not found[:-1].any()
        found = found[-1:]
    np.testing.assert_allclose(found, reference(last, axis=axis) / count, rtol=1e-5)


@pytest.mark.parametrize("pool_type, reduce", [("max", np.max), ("avg", np.mean)])
@pytest.mark.parametrize("planes", [1, ROWS // 2], ids=["one plane", "many planes"])
def test_pooling(pool_type, reduce, planes):
    data = huge().reshape(1, planes, -1, WIDTH)
    found = nd.Pooling(data, kernel=(2, 2), stride=(2, 2), pool_type=pool_type)
    found = found.reshape(-1, WIDTH // 2)
    assert not found[0].any() and not found[-2].any()
    np.testing.assert_allclose(found[-1], reduce(data[0, -1, -2:].reshape(2, -1, 2), (0, 2)))


@pytest.mark.parametrize("pool_type, expected", [("max", 100), ("sum", LAST.sum())])
def test_global_pooling(pool_type, expected):
    found = nd.Pooling(huge()[None, None], global_pool=True, pool_type=pool_type)
    assert found.item() == pytest.approx(expected)


def test_softmax_of_rows():
    powers = np.exp(LAST - 100.0)
    assert_rows(nd.softmax(huge()), 1 / WIDTH, powers / powers.sum())


def test_softmax_of_columns():
    sums = ROWS - 1 + np.exp(LAST * 1.0)
    found = nd.softmax(huge(), axis=0)
    np.testing.assert_allclose(found[-1], np.exp(LAST * 1.0) / sums, rtol=1e-3)
    np.testing.assert_allclose(found[-2], 1 / sums, rtol=1e-3, atol=1e-30)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_transpose(dtype):
    found = nd.transpose(huge(dtype))
    np.testing.assert_array_equal(found[:, -1], LAST)
    assert not found[-1, :-1].any()


@pytest.mark.parametrize("dim", [0, 1])
def test_concat(dim):
    data = huge("uint8")
    found = nd.Concat(data, data[-1:] + 1 if dim == 0 else data[:, :1] + 1, dim=dim)
    np.testing.assert_array_equal(found[ROWS - 1, :WIDTH], LAST)
    assert found[-1, -1] == (LAST[-1] if dim == 0 else LAST[0]) + 1
