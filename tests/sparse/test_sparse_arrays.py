import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import ophost
from ophost import SparseFormatError, autograd, nd

MATRIX = np.array([[0, 1, 0], [0, 0, 0], [2, 0, 3], [0, 0, 4]], np.float32)
both_kinds = pytest.mark.parametrize("stype", ["csr", "row_sparse"])


def listed(*arrays):
    return [array.asnumpy().tolist() for array in arrays]


@pytest.mark.parametrize(
    "source",
    [
        ([1, 2, 3, 4], [1, 0, 2, 2], [0, 1, 1, 3, 4]),
        ([4, 1, 2, 1, 2], ([3, 0, 2, 2, 2], [2, 1, 0, 2, 2])),
        MATRIX.tolist(),
        nd.array(MATRIX).tostype("row_sparse"),
        scipy.sparse.coo_array(MATRIX),
        scipy.sparse.csr_matrix((np.float32([1, 1, 2, 2, 4]), [1, 2, 0, 2, 2], [0, 1, 1, 4, 5])),
    ],
    ids=["parts", "coordinates", "lists", "row_sparse", "SciPy", "SciPy, unsorted and repeated"],
)
def test_each_way_to_make_a_matrix(source):
    x = nd.sparse.csr_matrix(source)
    assert (type(x), x.shape, x.dtype) == (nd.sparse.CSRNDArray, (4, 3), np.float32)
    assert listed(x.data, x.indices, x.indptr) == [[1, 2, 3, 4], [1, 0, 2, 2], [0, 1, 1, 3, 4]]
    assert x.indices.dtype == x.indptr.dtype == np.int64


def test_each_way_to_make_rows():
    for source in (MATRIX, (MATRIX[[0, 2, 3]], nd.array([0, 2, 3]))):
        x = nd.sparse.row_sparse_array(source)
        assert listed(x, x.indices) == [MATRIX.tolist(), [0, 2, 3]]
    assert nd.sparse.row_sparse_array(([], []), shape=(5, 2)).data.shape == (0, 2)
    assert nd.sparse.row_sparse_array((2**40, 2, 3), dtype="int8").data.shape == (0, 2, 3)


@both_kinds
def test_copies_keep_the_storage_type_and_share_nothing(stype):
    x = nd.array(MATRIX).tostype(stype)
    copies = [x.copy(), nd.array(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    copies += [x.astype("float16"), x.copyto(nd.zeros(x.shape, stype=stype)), x.tostype(stype)]
    view = x.detach()
    x.data[:] = 7
    x *= 2
    assert_array_equal(view.asnumpy(), 2 * MATRIX)
    for each in copies:
        assert (each.stype, each.asnumpy().tolist()) == (stype, MATRIX.tolist())


@both_kinds
@pytest.mark.parametrize(
    "key", [slice(1, 3), slice(3, 1), slice(9, None), slice(None, None, -2), -2, [3, 1, 3], []]
)
def test_rows_are_selected_as_in_numpy(stype, key):
    rows = nd.array(MATRIX).tostype(stype)[key]
    assert rows.stype == stype
    assert_array_equal(rows.asnumpy(), MATRIX[key].reshape(-1, 3), strict=True)


@both_kinds
def test_what_needs_dense_memory_is_refused(stype):
    x = nd.array(MATRIX).tostype(stype)
    for attempt in (lambda: x.reshape(12), lambda: x.__setitem__(0, 1), lambda: np.from_dlpack(x)):
        with pytest.raises(ophost.UnsupportedError, match="tostype"):
            attempt()
    for key in (4, (0, 1), None):
        with pytest.raises(ophost.BoundsError):
            x[key]


MALFORMED = [
    ("csr shape", ([1, 2], [0, 1], [0, 2])),
    ("csr shape", ([1], [0, 1], [0, 2, 2])),
    ("csr pointer", ([1, 2], [0, 1], [1, 2, 2])),
    ("csr pointer", ([1, 2], [0, 1], [0, 9, 2])),
    ("csr pointer", ([1, 2], [0, 1], [0, 1, 1])),
    ("csr index", ([1, 2], [1, 0], [0, 2, 2])),
    ("csr index", ([1, 2], [1, 1], [0, 0, 2])),
    ("csr index", ([1, 2], [0, 2**40], [0, 1, 2])),
    ("csr index", ([1, 2], [0, -1], [0, 1, 2])),
    ("row_sparse shape", ([[1, 2]], [0, 1])),
    ("row_sparse shape", ([[1, 2, 3]], [0])),
    ("row_sparse index", ([[1, 2]], [2])),
    ("row_sparse index", ([[1, 2]], [-1])),
    ("row_sparse index", ([[1, 2], [3, 4]], [1, 1])),
]


@pytest.mark.parametrize("fault, parts", MALFORMED)
def test_a_malformed_array_is_named_and_reaches_no_kernel(fault, parts, tmp_path):
    make = nd.sparse.csr_matrix if len(parts) == 3 else nd.sparse.row_sparse_array
    x, dense = make(parts, shape=(2, 2)), nd.ones((2, 2))
    uses = [x.check_format, x.asnumpy, x.copy, lambda: x[0:1], lambda: nd.exp(x)]
    uses += [lambda: nd.dot(x, dense), lambda: nd.sgd_update(dense, x, lr=1, out=dense)]
    for use in [*uses, lambda: nd.save(tmp_path / "x.params", x)]:
        with pytest.raises(SparseFormatError, match=f"{fault} error"):
            use()
    if "shape" not in fault:
        x.check_format(full_check=False)


@pytest.mark.parametrize("make", [scipy.sparse.csr_matrix, scipy.sparse.csc_array])
def test_a_malformed_scipy_matrix_is_refused(make):
    with pytest.raises(SparseFormatError, match="index error"):
        nd.array(make(([1.0], [10**9], [0, 1, 1]), shape=(2, 2)))


def test_values_are_shared_with_scipy_both_ways():
    matrix = scipy.sparse.csr_matrix(MATRIX)
    shared, copied = nd.sparse.csr_matrix(matrix), nd.array(matrix)
    matrix.data *= 2
    assert listed(shared, copied) == [(2 * MATRIX).tolist(), MATRIX.tolist()]
    exported = copied.asscipy()
    exported.data[0] = 0
    exported.eliminate_zeros()  # which moves the values
    assert listed(copied.data, copied.indices) == [[2, 3, 4], [0, 2, 2]]


def test_indices_that_scipy_spoils_are_never_followed():
    matrix = scipy.sparse.csr_matrix(MATRIX)
    x, ones = nd.sparse.csr_matrix(matrix), nd.ones((3, 1))
    matrix.indices[:], matrix.indptr[1] = 10**9, -5
    assert listed(nd.dot(x, ones)) == [[[1], [0], [5], [4]]]
    matrix.data = matrix.data[:2]
    with pytest.raises(SparseFormatError):
        nd.dot(x, ones)


def test_a_change_through_scipy_cannot_spoil_a_gradient():
    matrix, weight = scipy.sparse.csr_matrix(MATRIX), nd.ones((3, 1))
    own = nd.array(matrix)
    weight.attach_grad()
    with autograd.record():
        early, late = nd.dot(nd.sparse.csr_matrix(matrix), weight), nd.dot(own, weight)
    matrix.data[:] = own.asscipy().data[:] = 0
    early.backward()
    assert listed(weight.grad) == [[[2], [1], [7]]]
    with pytest.raises(ophost.GradientError, match="overwritten"):
        late.backward()
