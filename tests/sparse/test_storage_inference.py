import json
import warnings

import numpy as np
import pytest

import ophost
from ophost import StorageFallbackWarning, autograd, nd, sym

MATRIX = [[0, 2, 0], [0, 0, 0], [3, 0, 0]]


@pytest.fixture(autouse=True)
def host():
    with ophost.Host() as host:
        yield host


def csr():
    return nd.sparse.csr_matrix(MATRIX)


def register_square(name, seen, **methods):
    class Square(ophost.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            seen.append([in_data[0].stype, out_data[0].stype])
            self.assign(out_data[0], req[0], in_data[0] * in_data[0])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            seen.append([out_grad[0].stype, in_data[0].stype, in_grad[0].stype])
            self.assign(in_grad[0], req[0], 2 * in_data[0] * out_grad[0])

    methods["create_operator"] = lambda self, *given: Square()
    ophost.register(name)(type("Prop", (ophost.CustomOpProp,), methods))


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_classic_operator_gets_the_types_that_it_infers(is_bound):
    register_square(
        "square_csr",
        seen := [],
        inferStorageType=lambda self, given: (given, given, []),
        inferStorageTypeBackward=lambda self, g, x, y, *_: (["default"], x, y, x, []),
    )
    x = csr()
    if is_bound:
        net = sym.Custom(sym.var("x", stype="csr"), op_type="square_csr")
        bound = net.simple_bind(None, x=(3, 3))
        (y,), grad = bound.forward(True, x=x), bound.grad_dict["x"]
        bound.backward()
    else:
        x.attach_grad()
        with autograd.record():
            y, grad = nd.Custom(x, op_type="square_csr"), x.grad
        y.backward()
    assert seen == [["csr", "csr"], ["default", "csr", "csr"]]
    assert (y.data.asnumpy().tolist(), grad.data.asnumpy().tolist()) == ([4, 9], [4, 6])


def test_an_operator_without_inference_sees_only_dense_arrays_and_warns_once():
    register_square("square_dense", seen := [])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [nd.Custom(x, op_type="square_dense") for x in (csr(), csr(), csr()[:1])]
    assert [each.category for each in caught] == [StorageFallbackWarning]
    assert "square_dense" in str(caught[0].message) and caught[0].filename == __file__
    assert results[2].asnumpy().tolist() == [[0, 4, 0]]
    weight = nd.ones((3, 1))
    weight.attach_grad()
    with autograd.record():
        y = nd.dot(csr(), nd.Custom(weight, op_type="square_dense"))
    y.backward()  # whose row-sparse gradient goes to the classic operator
    assert {stype for stypes in seen for stype in stypes} == {"default"}
    assert weight.grad.asnumpy().tolist() == [[6], [4], [0]]


def test_a_fallback_that_cannot_fit_in_memory_is_refused():
    vast = nd.sparse.zeros("row_sparse", (2**40, 8))
    for attempt in (vast.exp, vast.asnumpy, lambda: vast + 1, lambda: vast.tostype("default")):
        with pytest.raises(ophost.AllocationError, match="GiB"):
            attempt()
    assert (nd.tanh(vast * 2) + vast).stype == "row_sparse"


def test_a_plugin_gives_a_sparse_kernel_to_anothers_operator(host):
    class SparseErf:
        def infer_storage_type(self, in_stype):
            return in_stype, in_stype, []

        def forward_sparse(self, data, *, call):
            assert not (data.data.flags.writeable or data.indices.flags.writeable)
            return data.with_data(call.dense(data.data))

    host.register(ophost.Kernel("erf", SparseErf, stypes=["csr"]))
    found, dense = nd.erf(csr()), nd.erf(nd.array(MATRIX))
    assert (found.stype, dense.stype) == ("csr", "default")
    assert found.asnumpy().tolist() == dense.asnumpy().tolist()


@pytest.mark.parametrize(
    "result, error",
    [
        (ophost.RowSparse(np.ones((1, 3), "f"), np.array([3]), (3, 3)), "row_sparse index error"),
        (ophost.RowSparse(np.ones((1, 3), "d"), np.array([0]), (3, 3)), "float32"),
        (ophost.RowSparse(np.ones((1, 3), "f"), np.array([0]), (4, 3)), r"\(3, 3\)"),
    ],
)
def test_a_kernels_result_is_checked(result, error):
    @ophost.register("faulty")
    class Faulty(ophost.ArrayOp):
        def infer_storage_type(self, in_stype):
            return in_stype, ["row_sparse"], []

        def forward(self, data):
            return data

        def forward_sparse(self, data):
            return result

    with pytest.raises(ophost.OphostError, match=f"faulty: .*{error}"):
        nd.faulty(csr())


@pytest.mark.filterwarnings("ignore::ophost.StorageFallbackWarning")
def test_an_executor_tells_each_nodes_types_and_choice():
    data = sym.var("data", stype="csr")
    product = sym.sparse.dot(sym.abs(data, name="abs"), sym.var("w"), name="dot")
    net = sym.Group([sym.tanh(product, name="tanh"), sym.exp(data, name="exp")])
    assert json.loads(net.tojson())["nodes"][0]["attrs"] == {"__storage_type__": "2"}
    bound = sym.load_json(net.tojson()).simple_bind(None, {"w": "write"}, data=(3, 3), w=(3, 2))
    assert bound.storage_types() == {
        "abs": ("abs", ("csr",), ("csr",), "sparse", (), None),
        "dot": (
            "dot",
            ("csr", "default"),
            ("default",),
            "sparse",
            ("default", "row_sparse"),
            "sparse",
        ),
        "tanh": ("tanh", ("default",), ("default",), "dense", ("default",), "dense"),
        "exp": ("exp", ("csr",), ("default",), "fallback", (), None),
    }
    assert bound.forward(data=csr()[:2])[0].shape == (2, 2)
    other = bound.reshape(data=(5, 3))
    assert bound.arg_dict["data"].stype == other.arg_dict["data"].stype == "csr"
    dense = net.simple_bind(None, stype_dict={"data": "default"}, data=(3, 3), w=(3, 2))
    assert {node.choice for node in dense.storage_types().values()} == {"dense"}


def test_a_composite_passes_sparse_arrays_to_the_operators_inside():
    ophost.composite("twice_squared")(lambda data: nd.square(data) * 2)
    bound = sym.abs(sym.twice_squared(sym.var("x"))).bind(None, {"x": csr()})
    for result in (nd.twice_squared(csr()), bound.forward()[0], bound.outputs[0]):
        assert result.data.asnumpy().tolist() == [8, 18]


def test_check_op_finds_a_sparse_kernel_that_disagrees(host):
    class StaysSparse:
        def infer_storage_type(self, in_stype):
            return in_stype, in_stype, []

        def forward_sparse(self, data, *, call):
            return data.with_data(call.dense(data.data))

    host.register(ophost.Kernel("cos", StaysSparse, stypes=["csr"]))
    with pytest.raises(ophost.testing.CheckError, match="stored as csr"):
        ophost.testing.check_op("cos")
