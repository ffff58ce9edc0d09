"""Shapes, indexing, sorting and products, against hand-worked answers and plain NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ophost
from ophost import autograd, nd
from support import gradient_of, listed, variable

NAN, INF = np.nan, np.inf
DTYPES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64"]


def numbered(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 17, 1, 131), (1, 1, 1, 1), (2, 0, 3, 4)])
def test_every_order_of_four_axes(shape, dtype):
    x = numbered(*shape, dtype=dtype)
    for order in itertools.permutations(range(4)):
        assert_array_equal(nd.transpose(x, order), x.transpose(order), strict=True)


@pytest.mark.parametrize("side, height", [(1, 2), (2, 3), (3, 41)])
def test_depth_to_space_and_back(side, height):
    x = numbered(2, 2 * side * side, height, 5)
    spread = nd.depth_to_space(x, side)
    for row, column in np.ndindex(side, side):
        first = 2 * (row * side + column)
        assert_array_equal(spread[:, :, row::side, column::side], x[:, first : first + 2])
    assert_array_equal(nd.space_to_depth(spread, side), x)


@pytest.mark.parametrize(
    "params, shape",
    [
        ({"target_shape": (0, 4)}, (6, 4)),
        ({"target_shape": (9, 12), "keep_highest": True}, (2, 12)),
        ({"shape": "(0, -1, 2)", "target_shape": "(0,0)"}, (2, 6, 2)),
    ],
)
def test_the_old_parameters_of_reshape(params, shape):
    assert nd.Reshape(nd.zeros((2, 3, 4)), **params).shape == shape


def test_results_do_not_share_memory_with_inputs():
    x = nd.ones((2, 3))
    for y in (nd.reshape(x, 6), x.flatten(), x.expand_dims(0), x.slice(0, 1), *x.split(2, 0)):
        y[:] = 0
    assert listed(x.min()) == [1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [5, 1500])
def test_repetition_and_joining_match_numpy(dtype, length):
    x = numbered(2, length, 1, dtype=dtype)
    for found, expected in [
        (nd.tile(x, (2, 1, 2, 3)), np.tile(x, (2, 1, 2, 3))),
        (nd.repeat(x, 2), x.repeat(2)),
        (nd.repeat(x, 3, 0), x.repeat(3, 0)),
        (nd.broadcast_axes(x, 2, 3), x.repeat(3, 2)),
        (nd.stack(x, x[::-1], axis=-1), np.stack([x, x[::-1]], -1)),
        (nd.concat(x, x[:, :2]), np.concatenate([x, x[:, :2]], 1)),
        (nd.split(x, 2, 0, True)[1], x[1]),
        (nd.where(np.array([0, 2]), x, x[::-1]), x[[1, 1]]),
    ]:
        assert_array_equal(found, expected, strict=True)


def test_slice_follows_python():
    x, bounds = numbered(4), (None, -9, -2, 0, 3, 9)
    for begin, end, step in itertools.product(bounds, bounds, (None, 2, -1, -3)):
        assert_array_equal(nd.slice(x, (begin,), (end,), (step,)), x[begin:end:step])


def test_an_unused_part_of_a_split_gets_no_gradient():
    assert gradient_of(lambda x: x.split(2, 0)[1] * 3, [1, 1, 1, 1]) == [0, 0, 3, 3]


def test_indices_out_of_range():
    x, indices = nd.array([10, 20, 30]), nd.array([-1, -0.5, 1.7, 4])
    assert listed(x.take(indices)) == [10, 10, 20, 30]
    assert listed(x.take(indices, mode="wrap")) == [30, 10, 20, 20]
    assert listed(x.take(nd.array([NAN, -INF, INF, 1e30]))) == [10, 10, 30, 30]
    assert listed(x.take(np.array([2**64 - 1], np.uint64))) == [30]
    assert listed(nd.one_hot(indices, 2)) == [[0, 0], [1, 0], [0, 1], [0, 0]]
    for bad in (-1, 3, NAN):
        with pytest.raises(ophost.BoundsError, match="out of range for an axis of length 3"):
            x.take(nd.array([0, bad]), mode="raise")
    with pytest.raises(ophost.BoundsError):
        nd.zeros((0, 2)).take(indices)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_gradients_of_a_repeated_index_add_up(dtype):
    x = variable([[1], [2], [3]], dtype=dtype)
    with autograd.record():
        y = x.take(nd.array([2] * 3000 + [0], dtype="int32"))
    y.backward()
    assert listed(x.grad) == [[1], [0], [3000]]


@pytest.mark.parametrize("axis", range(3))
def test_pick_matches_numpy(axis):
    x = numbered(2, 3, 4)
    index = np.random.default_rng(0).random(x.shape).argmax(axis, keepdims=True)
    expected = np.take_along_axis(x, index, axis)
    assert_array_equal(nd.pick(x, index.squeeze(axis), axis, keepdims=True), expected)
    assert_array_equal(nd.pick(x, index, axis), expected.squeeze(axis))


def test_scatter_nd_keeps_the_last_value_for_a_position():
    indices = nd.array([[0, 1, 0], [1, -2, 1]])
    assert listed(nd.scatter_nd(nd.array([1, 2, 3]), indices, (2, 2))) == [[0, 3], [2, 0]]


def test_diagonals_match_numpy():
    for x, k in itertools.product((numbered(3), numbered(3, 5), numbered(5, 3)), range(-6, 7)):
        assert_array_equal(nd.diag(x, k), np.diag(x, k))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [9, 700])
@pytest.mark.parametrize("ascending", [True, False])
def test_sorting_is_stable_with_nan_last(dtype, length, ascending):
    if dtype.startswith("float"):
        values = [-INF, -2, -1e-3, -0.0, 0.0, 1e-3, 3, INF, NAN, -NAN]
    else:
        values = [np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max]
    x = np.random.default_rng(0).choice(np.array(values, dtype), (length, 3))

    def key(value):
        return (1, 0) if value != value else (0, value if ascending else -value)

    keys = [list(map(key, column)) for column in x.T.tolist()]
    order = np.array([sorted(range(length), key=line.__getitem__) for line in keys]).T
    in_order = np.take_along_axis(x, order, 0)
    assert_array_equal(nd.argsort(x, 0, ascending), order)
    assert_array_equal(nd.sort(x, 0, ascending), in_order)
    for k in (1, 5, length - 1):
        best, places = nd.topk(x, 0, k, "both", ascending)
        assert_array_equal(best, in_order[:k])
        assert_array_equal(places, order[:k])


def test_topk_mask_and_gradient():
    rows = [[1, 5, 3], [4, 4, 0]]
    assert listed(nd.topk(nd.array(rows), None, 2, "mask")) == [[0, 1, 0], [1, 0, 0]]
    assert gradient_of(lambda x: x.topk(ret_typ="value"), rows) == [[0, 1, 0], [1, 0, 0]]
    assert gradient_of(lambda x: x.topk(), rows) == [[0, 0, 0], [0, 0, 0]]


def test_a_position_that_the_dtype_cannot_hold_is_refused():
    x = np.zeros(400, np.uint8)
    x[200] = 1
    assert nd.argmax(x).tolist() == [200]
    x[300] = 2
    with pytest.raises(ophost.DataError, match="uint8 cannot hold the position 300"):
        nd.argmax(x)
    with pytest.raises(ophost.DataError, match="float16 cannot hold the position 2049"):
        nd.argsort(nd.zeros(3000), dtype="float16")


@pytest.mark.parametrize("flip_a, flip_b", list(itertools.product([False, True], repeat=2)))
def test_products_match_einsum(flip_a, flip_b):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 3, 7, 4)), rng.normal(size=(2, 3, 4, 5))
    expected = np.einsum("pqik,pqkj->pqij", a, b)
    lhs, rhs = a.mT if flip_a else a, b.mT if flip_b else b
    assert_allclose(nd.batch_dot(lhs, rhs, flip_a, flip_b), expected)
    rows_first = [np.moveaxis(each, 2, 0) for each in (lhs, rhs, expected)]
    assert_allclose(nd.linalg_gemm2(*rows_first[:2], flip_a, flip_b, 3, 0), 3 * rows_first[2])
    lhs, rhs = np.moveaxis(a, 3, 0) if flip_a else a, np.moveaxis(b, 2, 3 if flip_b else 0)
    assert_allclose(nd.dot(lhs, rhs, flip_a, flip_b), np.einsum("pqik,rskj->pqirsj", a, b))


def test_a_product_over_an_empty_axis_is_zero():
    assert listed(nd.dot(nd.ones((2, 0)), nd.ones((0, 1)), out=nd.ones((2, 1)))) == [[0], [0]]


def test_constants_from_the_text_of_a_saved_graph():
    steps = nd._arange(start="0", stop="None", step="1.0", ctx="gpu(0)", infer_range="False")
    assert steps.shape == (0,)
    assert listed(nd._arange(start="2", stop="0", step="-0.75")) == [2, 1.25, 0.5]
    assert listed(nd._full(shape="(1L, 2L)", ctx="", dtype="float64", value="-inf")) == [[-INF] * 2]


@pytest.mark.parametrize(
    "name, params, given, deduced",
    [
        ("elemwise_mul", {}, [None, (2, 3)], [(2, 3), (2, 3)]),
        ("add_n", {}, [(2, 3), None], [(2, 3), (2, 3)]),
        ("where", {}, [None, (2, 3), None], [(2, 3)] * 3),
        ("pick", {"axis": 1}, [(2, 3, 4), None], [(2, 3, 4), (2, 4)]),
    ],
)
def test_shapes_of_inputs_are_deduced(name, params, given, deduced):
    assert getattr(nd, name).prop(**params).infer_shape(given)[0] == deduced
