import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ophost
from ophost import autograd, nd, sym


def whole_numbers(rng, shape, density=1.0, dtype="float32"):
    """Their sums are exact in any order."""
    return (rng.integers(-3, 4, shape) * (rng.random(shape) < density)).astype(dtype)


def stored(values, stype):
    return nd.array(values, dtype=values.dtype).tostype(stype)


@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
def test_products_of_every_width(variant, dtype):
    rng = np.random.default_rng(0)
    matrix = whole_numbers(rng, (19, 23), 0.2, dtype)
    csr = stored(matrix, "csr")
    with ophost.instruction_set(variant):
        for width in (0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 32, 33, 64, 127, 255):
            for transposed, dense in ((False, matrix), (True, matrix.T)):
                table = whole_numbers(rng, (dense.shape[1], width), dtype=dtype)
                found = nd.dot(csr, table, transpose_a=transposed).asnumpy()
                assert_array_equal(found, dense @ table, strict=True)


@pytest.mark.parametrize("threads, width", [(1, 3), (2, 1), (5, 1), (5, 3)])
@pytest.mark.parametrize("columns", [1, 63, 64, 65, 200, 9000, 2**40])
def test_a_transposed_product_stores_the_columns_that_occur(columns, threads, width):
    rng = np.random.default_rng(4)
    occurring = np.unique([0, columns - 1, *rng.integers(0, columns, 150)])
    matrix, table = whole_numbers(rng, (7, len(occurring)), 0.6), whole_numbers(rng, (7, width))
    matrix[3], matrix[6] = 0, 1
    packed = stored(matrix, "csr")
    parts = packed.data, occurring[packed.indices.asnumpy()], packed.indptr
    csr, before = nd.sparse.csr_matrix(parts, (7, columns)), ophost.get_num_threads()
    try:
        for count in (threads, 3):  # the second call finds what the first one kept
            ophost.set_num_threads(count)
            found = nd.dot(csr, table, transpose_a=True)
            assert_array_equal(found.indices.asnumpy(), occurring)
            assert_array_equal(found.data.asnumpy(), matrix.T @ table)
    finally:
        ophost.set_num_threads(before)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
@pytest.mark.parametrize(
    "id_type, ids",
    [
        ("float32", [np.nan, 1e30, 2.9, -np.inf, 5]),
        ("float64", [-0.5, np.inf, 2, np.nan, 2.0**63]),
        ("float16", [-1, 9, 2.5, 0, np.inf]),
        ("int32", [-(2**31), 2**31 - 1, 2, 0, 4]),
        ("int64", [-(2**63), 2**63 - 1, 2, 0, 2**32]),
        ("uint8", [0, 255, 2, 0, 5]),
    ],
)
def test_ids_of_any_type_take_the_nearest_row(id_type, ids, dtype):
    ids = nd.array(np.array(ids, id_type), dtype=id_type)
    table = nd.array(np.arange(5)[:, None], dtype=dtype)
    table.attach_grad(stype="row_sparse")
    with autograd.record():
        found = nd.contrib.SparseEmbedding(ids, table, input_dim=5, output_dim=1)
    found.backward(nd.array([[1], [2], [4], [8], [16]], dtype=dtype))
    assert found.asnumpy().ravel().tolist() == [0, 4, 2, 0, 4]
    assert table.grad.indices.asnumpy().tolist() == [0, 2, 4]
    assert table.grad.data.asnumpy().ravel().tolist() == [9, 4, 18]


@pytest.mark.parametrize("id_type, width", [("int32", 1), ("float64", 16), ("int64", 40)])
def test_a_large_batch_of_ids(id_type, width):
    rng = np.random.default_rng(5)
    ids, values = rng.integers(0, 3000, (3, 1501)), whole_numbers(rng, (3000, width))
    table, head = nd.array(values), whole_numbers(rng, (*ids.shape, width))
    table.attach_grad(stype="row_sparse")
    with autograd.record():
        found = nd.contrib.SparseEmbedding(
            nd.array(ids, dtype=id_type), table, input_dim=3000, output_dim=width
        )
    found.backward(nd.array(head))
    expected = np.zeros_like(values)
    np.add.at(expected, ids, head)
    assert_array_equal(found.asnumpy(), values[ids])
    assert_array_equal(table.grad.indices.asnumpy(), np.unique(ids))
    assert_array_equal(table.grad.asnumpy(), expected)


@pytest.mark.parametrize("place, column", [(0, -1), (9, 50), (10, -1), (19, 50), (29, 50), (5, 4)])
def test_one_faulty_column_in_long_rows_is_refused(place, column):
    columns = np.tile(np.arange(10), 3)
    columns[place] = column
    csr = nd.sparse.csr_matrix((np.ones(30), columns, [0, 0, 10, 20, 20, 30, 30]), (6, 50))
    with pytest.raises(ophost.SparseFormatError, match="csr index error"):
        nd.dot(csr, np.ones((6, 1)), transpose_a=True)


def test_check_op_finds_a_malformed_result_that_was_trusted():
    class Reversed:
        def infer_storage_type(self, in_stype):
            return in_stype, in_stype, []

        def forward_sparse(self, data, *, call):
            values, rows = call.dense(data.data)[::-1].copy(), data.indices[::-1].copy()
            return ophost.RowSparse(values, rows, data.shape).trusted()

    with ophost.Host() as host:
        host.register(ophost.Kernel("erf", Reversed, stypes=["row_sparse"]))
        with pytest.raises(ophost.testing.CheckError, match="row_sparse index error"):
            ophost.testing.check_op("erf")


def test_large_products_do_not_depend_on_the_threads():
    rng, found = np.random.default_rng(1), []
    matrix = rng.normal(size=(300, 5000)) * (rng.random((300, 5000)) < 0.02)
    right, left = rng.normal(size=(5000, 40)), rng.normal(size=(300, 40))
    threads = ophost.get_num_threads()
    try:
        for count in (1, 3):
            ophost.set_num_threads(count)
            csr = stored(matrix, "csr")
            found.append([nd.dot(csr, right).asnumpy(), nd.dot(csr, left, True).asnumpy()])
    finally:
        ophost.set_num_threads(threads)
    for one, three, expected in zip(*found, (matrix @ right, matrix.T @ left), strict=True):
        assert_array_equal(one, three)
        assert_allclose(one, expected, atol=1e-12)


@pytest.mark.filterwarnings("ignore::ophost.StorageFallbackWarning")
@pytest.mark.parametrize("density", [0, 0.2, 1])
@pytest.mark.parametrize("first", ["default", "csr", "row_sparse"])
@pytest.mark.parametrize("second", ["default", "csr", "row_sparse"])
def test_values_and_gradients_are_those_of_dense_arrays(first, second, density):
    rng = np.random.default_rng(2)
    values, head = whole_numbers(rng, (2, 5, 5), density), whole_numbers(rng, (5, 5), 0.3)
    functions = [
        lambda f, x, y: f.elemwise_sub(x * 2, -y),
        lambda f, x, y: f.add_n(f.elemwise_mul(x, y), f.square(x), x),
        lambda f, x, y: f.retain(x, f.arange(1, 3)) + f.cast_storage(y, stype="csr"),
        lambda f, x, y: f.dot(x, y, forward_stype="row_sparse"),
        lambda f, x, y: f.dot(x, y, transpose_a=True),
        lambda f, x, y: f.dot(x, y, transpose_b=True),
        lambda f, x, y: f.dot(x, y, transpose_a=True, transpose_b=True),
    ]

    def on_tape(function, stypes, head_stype):
        x, y = map(stored, values, stypes)
        x.attach_grad()
        y.attach_grad("add")
        for _ in range(2):
            with autograd.record():
                result = function(nd, x, y)
            result.backward(stored(head, head_stype))
        return result, x.grad, y.grad

    def bound(function):
        net = function(sym, sym.var("x", stype=first), sym.var("y", stype=second))
        executor = net.simple_bind(None, {"x": "write", "y": "add"}, x=(5, 5), y=(5, 5))
        for _ in range(2):
            executor.forward(True, x=values[0], y=values[1])
            executor.backward(stored(head, executor.outputs[0].stype))
        return *executor.outputs, *executor.grad_arrays

    for function in functions:
        expected = [x.asnumpy() for x in on_tape(function, ["default"] * 2, "default")]
        for found in (on_tape(function, (first, second), second), bound(function)):
            assert_array_equal([x.asnumpy() for x in found], expected)


@pytest.mark.parametrize("stype, shape", [("csr", (4, 5)), ("row_sparse", (4, 2, 3))])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1)])
def test_reductions(stype, shape, axis):
    values = whole_numbers(np.random.default_rng(3), shape, 0.3)
    x, length = stored(values, stype), np.sqrt((values**2).sum(axis))
    for name, expected in {
        "sum": values.sum(axis),
        "mean": values.mean(axis),
        "norm": length,
    }.items():
        assert_allclose(getattr(nd, name)(x, axis=axis).asnumpy(), expected, 1e-6)


def test_a_table_far_larger_than_memory_is_read_and_differentiated():
    rows = 2**40
    sizes = {"input_dim": rows, "output_dim": 2}
    table = nd.sparse.row_sparse_array(([[1, 2], [3, 4]], [5, rows - 1]), (rows, 2))
    ids = nd.array([rows - 1, 5, 7, 5], dtype="int64")
    table.attach_grad()
    with autograd.record():
        result = nd.Embedding(ids, table, **sizes) + nd.Embedding(ids, table, **sizes)
    result.backward()
    net = sym.contrib.SparseEmbedding(sym.var("ids"), sym.var("w", stype="row_sparse"), **sizes)
    bound = (net * 2).simple_bind(None, {"w": "write"}, {"ids": "int64"}, ids=(4,))
    bound.forward(True, ids=ids, w=table)
    bound.backward()
    for output, grad in ((result, table.grad), (bound.outputs[0], bound.grad_dict["w"])):
        assert output.asnumpy().tolist() == [[6, 8], [2, 4], [0, 0], [2, 4]]
        assert grad.indices.asnumpy().tolist() == [5, 7, rows - 1]
        assert grad.data.asnumpy().tolist() == [[4, 4], [2, 2], [2, 2]]


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_training_step_leaves_the_rest_of_the_table_untouched(is_bound, tmp_path):
    shape, ids = (2**36, 2), nd.array([9, 2**35, 9], dtype="int64")
    sizes = {"input_dim": shape[0], "output_dim": 2}
    # Files with holes, whose dense copies or gradients could not be allocated.
    maps = [np.memmap(tmp_path / name, np.float32, "w+", shape=shape) for name in "wmv"]
    for name in "wmv":
        (tmp_path / name).unlink()
    weight, mean, var = map(nd.from_numpy, maps)
    weight.attach_grad(stype="row_sparse")
    if is_bound:
        net = sym.contrib.SparseEmbedding(sym.var("ids"), sym.var("w"), **sizes)
        bound = net.bind(None, {"ids": ids, "w": weight}, {"w": weight.grad})
        bound.forward(is_train=True)
        bound.backward()
    else:
        with autograd.record():
            result = nd.contrib.SparseEmbedding(ids, weight, **sizes)
        result.backward()
    nd.sgd_update(weight, weight.grad, lr=1, out=weight)
    nd.adam_update(weight, weight.grad, mean, var, lr=1, beta1=0.5, beta2=0.75, out=weight)
    assert [each[[8, 9, 2**35], 0].tolist() for each in maps] == [
        [0, -3, -2],
        [0, 1, 0.5],
        [0, 1, 0.25],
    ]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_lazy_update_without_out_leaves_the_weight(dtype):
    weight, mom = nd.ones((3, 1), dtype=dtype), nd.ones((3, 1), dtype=dtype)
    grad = nd.sparse.row_sparse_array(([[4]], [1]), (3, 1), dtype=dtype)
    new = nd.sgd_mom_update(weight, grad, mom, lr=1, momentum=0.5)
    assert new.dtype == weight.dtype
    assert [x.asnumpy().ravel().tolist() for x in (new, weight, mom)] == [
        [1, -2.5, 1],
        [1, 1, 1],
        [1, -3.5, 1],
    ]
