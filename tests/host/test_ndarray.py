"""NDArray's semantics, which are MXNet's."""

import copy
import pickle

import numpy as np
import pytest

import ophost
from ophost import nd
from support import listed


@pytest.fixture
def x():
    return nd.arange(6).reshape(2, 3)


def test_creation():
    assert nd.array(np.ones(2)).dtype is nd.array([1], ophost.cpu()).dtype is np.float32
    assert nd.array(nd.ones(1, dtype="int8")).dtype is np.int8
    assert nd.array(3).shape == nd.zeros(1).shape == (1,)
    assert listed(nd.full((1, 2), 7, dtype="uint8")) == [[7, 7]]
    assert listed(nd.arange(1, 3, repeat=2)) == [1, 1, 2, 2]
    assert listed(nd.eye(2, 3, 1)) == [[0, 1, 0], [0, 0, 1]]
    assert listed(nd.linspace(0, 1, 3)) == [0, 0.5, 1]
    assert nd.array([2**24, -(2**40)]).asnumpy().tolist() == [2**24, -(2**40)]
    with ophost.cpu(1):
        assert nd.ones(1).context == ophost.cpu(1)


@pytest.mark.parametrize(
    "make, error",
    [
        (lambda: nd.array([2**24 + 1]), ophost.DataError),
        (lambda: nd.array(np.array([2**63 - 1])), ophost.DataError),
        (lambda: nd.array([300], dtype="uint8"), ophost.DataError),
        (lambda: nd.array([[1], [1, 2]]), ophost.ShapeError),
        (lambda: nd.array([1j]), ophost.DTypeError),
        (lambda: nd.array(["1"]), ophost.DTypeError),
        (lambda: nd.array(np.ma.masked_equal([1], 1)), ophost.DTypeError),
        (lambda: nd.zeros((2, -1)), ophost.ShapeError),
        (lambda: nd.zeros((10**6, 10**9)), ophost.AllocationError),
        (lambda: nd.zeros(1, ophost.gpu()), ophost.DeviceError),
        (lambda: nd.zeros(1, stype="dense"), ophost.ParameterError),
        (lambda: nd.ones(2, out=nd.ones(3)), ophost.ShapeError),
        (lambda: nd.full(1, None), ophost.DTypeError),
        (lambda: nd.full(1, "one"), ophost.DataError),
        (lambda: nd.full(1, 300, dtype="int8"), ophost.DataError),
        (lambda: nd.arange(1e30), ophost.AllocationError),
        (lambda: nd.linspace(0, 1, -1), ophost.ShapeError),
        (lambda: nd.moveaxis(nd.ones(1), 0, 1), ophost.ParameterError),
        (lambda: nd.ones(2).reshape(2.0), ophost.ShapeError),
        (lambda: ophost.random.seed(0.5), ophost.ParameterError),
        (lambda: ophost.gluon, ophost.UnsupportedError),
    ],
)
def test_refusals(make, error):
    with pytest.raises(error):
        make()


def test_creation_into_out(x):
    assert nd.full((2, 3), 7, out=x) is x and nd.zeros(3, out=x[0]).shape == (3,)
    nd.ones(1, out=x[1, 2])
    assert listed(x) == [[0, 0, 0], [7, 7, 1]]


def test_an_alias_of_a_dtype_does_not_spread():
    assert nd.from_numpy(np.zeros(1237, np.longlong)).dtype is np.int64
    assert nd.zeros(1237, dtype="int64").dtype is np.int64


def test_a_numpy_integer_is_a_seed():
    def draw(seed):
        ophost.random.seed(seed)
        return listed(nd.Dropout(nd.ones(64), mode="always"))

    assert draw(np.int64(5)) == draw(5) != draw(6)


def test_arithmetic(x):
    values = x.asnumpy()
    for formula in ("1 - x / 2 + x * x", "2 ** x % 3", "-abs(x - 3) ** 2", "6 / (x + x[0] + 1)"):
        np.testing.assert_allclose(eval(formula, {"x": x}).asnumpy(), eval(formula, {"x": values}))
    for mixed in (np.float64(2) * x, x * np.full(3, 2.0), np.full(3, 2) * x):
        assert mixed.dtype is np.float32 and listed(mixed) == (values * 2).tolist()
    assert listed(x[0] > 1) == listed(1 < x[0]) == [0, 0, 1]  # noqa: SIM300
    assert listed(nd.maximum(1, x[0])) == [1, 1, 2] and nd.maximum(1, 2) == 2
    assert x.sum().shape == (1,) and x.T.shape == nd.moveaxis(x, 0, 1).shape == (3, 2)
    assert x not in (None, "text") and x in {x}
    with pytest.raises(ophost.DTypeError):
        x.astype("int32") * np.full(3, 0.5)


def test_views_write_through_and_copies_do_not(x):
    for duplicate in (x[:, 1], x[[0]], x.asnumpy(), x.copy(), x.astype("float32")):
        duplicate[:] = -1
    assert listed(x) == [[0, 1, 2], [3, 4, 5]]
    x[0][1:] += 10
    x.reshape(-1)[5][:] = 7
    x[1, 0] = nd.array([8])
    x.detach()[:, 0] *= 2
    assert listed(x) == [[0, 11, 12], [16, 4, 7]]


def test_indexing(x):
    assert listed(x[1, 2]) == listed(x[-1][-1]) == [5]
    assert listed(x[nd.array([1, 0]), np.array([0.0, 2.0])]) == [3, 2]
    assert listed(x[x.asnumpy() > 3]) == [4, 5]
    assert x[None, ..., ::-1].shape == (1, 2, 3) and x[5:].shape == (0, 3)
    assert [listed(row) for row in x] == listed(x)
    slices = np.s_[::0, :0.5]
    for key in (2, (0, 0, 0), nd.array([7]), nd.array([np.nan]), np.array([True]), "a", *slices):
        with pytest.raises(ophost.BoundsError):
            x[key]
        with pytest.raises(ophost.BoundsError):
            x[key] = 0


@pytest.mark.parametrize(
    "target, reverse, shape",
    [
        ((4, 0, 2), False, (4, 3, 2)),
        ((-1, 0), True, (6, 4)),
        ((2, -2, 1), False, (2, 3, 4, 1)),
        ((-3, -2), False, (6, 4)),
        ((0, -4, -1, 3, 4), False, (2, 1, 3, 4)),
    ],
)
def test_reshape_codes(target, reverse, shape):
    assert nd.zeros((2, 3, 4)).reshape(target, reverse=reverse).shape == shape


@pytest.mark.parametrize("target", [(5,), (-1, -1), (0, 0, 0), (-5, 6), (4, -1), (-4, 3, 1, 3)])
def test_bad_reshapes(x, target):
    with pytest.raises(ophost.ShapeError, match="cannot reshape"):
        x.reshape(target)


def test_conversions(x):
    assert float(x[0, 1]) == int(x[0, 1]) == x[0, 1].asscalar() == 1 and x[0, 1]
    assert np.mean(x) == 2.5 and np.exp(x).shape == (2, 3)
    assert not np.asarray(x).flags.writeable and np.array(x).flags.writeable
    assert listed(x.copyto(nd.zeros((2, 3), dtype="int32"))) == listed(x)
    assert x.as_in_context(ophost.cpu()) is x
    assert x.as_in_context(ophost.cpu(1)).context == ophost.cpu(1)
    assert repr(x[0]) == "\n[0. 1. 2.]\n<NDArray 3 @cpu(0)>"
    for fails in (bool, nd.NDArray.asscalar, lambda x: x.copyto(nd.zeros(6))):
        with pytest.raises(ophost.ShapeError):
            fails(x)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int64", "uint8"])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x, 5))]
)
def test_pickling_gives_an_independent_array(x, dtype, duplicate):
    original = x.astype(dtype)
    other = duplicate(original)
    other[0] = 9
    assert other.dtype is original.dtype and listed(other)[1] == [3, 4, 5]
    assert listed(original) == listed(x)


def test_dlpack_shares_memory_both_ways(x):
    np.from_dlpack(x)[0, 0] = 9
    nd.from_dlpack(x.to_dlpack_for_write())
    mine = np.zeros(2)
    nd.from_dlpack(mine)[1] = 4
    assert x[0, 0].asscalar() == 9 and mine.tolist() == [0, 4]
    assert listed(nd.from_dlpack(x.to_dlpack_for_read())) == listed(x)


def test_mxnets_other_spellings(x):
    assert isinstance(x, ophost.ndarray.ndarray.NDArray)
    assert isinstance(ophost.sym.var("x"), ophost.symbol.symbol.Symbol)
    assert x.as_in_context(ophost.cpu_pinned()) is x
