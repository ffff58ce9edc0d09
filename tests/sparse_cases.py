"""Sparse calls that run under both libraries.

Under MXNet 1.9.1, `python tests/sparse_cases.py` records their results for tests/sparse.
"""

from pathlib import Path

import numpy as np

RECORD = Path(__file__).parent / "sparse" / "written_by_mxnet.params"
A = np.array([[0, 0.5, 0, -0.25], [0, 0, 0, 0], [0.75, 0, 0, 0.125], [0, 0, 0, 0]], np.float32)
B = np.array([[0, 0, 0, 0], [2, 0, 0, 0], [3, -1, 0, 4], [0, 0, 0, 0]], np.float32)
FULL = np.arange(1, 17, dtype=np.float32).reshape(4, 4) / 8
STYPES = ("default", "csr", "row_sparse")


def of_one(nd, x):
    names = "abs arcsin ceil expm1 log1p negative relu sign square tanh exp cos zeros_like"
    for name in [*names.split(), "BlockGrad", "identity", "make_loss", "sum", "norm"]:
        yield name, getattr(nd, name)(x)
    yield from {"x * 2": x * 2, "x / 4": x / 4, "x + 1": x + 1, "x + 0": x + 0}.items()
    yield from {"x > 0": x > 0, "x > -1": x > -1, "x != 0": x != 0, "x ** 2": x**2}.items()
    yield "clip", nd.clip(x, -0.1, 0.6)
    yield "sum 0", nd.sum(x, axis=0)
    yield "mean 1", nd.mean(x, axis=1, keepdims=True)
    yield "astype", x.astype("float64")
    yield "cast", nd.cast_storage(nd.cast_storage(x, "default"), x.stype)
    yield "slice", nd.slice(x, begin=(1, 1), end=(3, 4))
    yield "take", nd.take(x, nd.array([2, 0, 7]))
    yield "quadratic", nd.contrib.quadratic(x, a=2, b=1)
    if x.stype == "csr":
        yield "rows", x[1:3]
        yield "row", x[2]
        yield "nnz", nd.contrib.getnnz(x, axis=1)
        yield "scaled", nd.broadcast_div(x, nd.array(FULL[0]))
    else:
        yield "retain", nd.sparse.retain(x, nd.array([1, 2]))


def of_two(nd, x, y):
    for name in ("elemwise_add", "elemwise_sub", "elemwise_mul", "add_n", "dot"):
        yield name, getattr(nd, name)(x, y)
    yield from {"x + y": x + y, "x - y": x - y, "x * y": x * y}.items()
    yield "dot a", nd.dot(x, y, transpose_a=True)
    yield "dot b", nd.dot(x, y, transpose_b=True)
    yield "concat", nd.concat(x, y, dim=0)


def updates(nd, stype, lazy):
    numbers = {"lr": 0.1, "wd": 0.2, "rescale_grad": 1.5, "clip_gradient": 0.7, "lazy_update": lazy}
    for name, count in (("sgd_update", 0), ("sgd_mom_update", 1), ("adam_update", 2)):
        weight = nd.array(FULL).tostype(stype)
        states = [nd.zeros((4, 4), stype=stype if lazy else "default") for _ in range(count)]
        own = [{}, {"momentum": 0.9}, {"beta1": 0.5, "beta2": 0.75}][count]
        for grad in (A, B):
            grad = nd.array(grad).tostype("row_sparse")
            getattr(nd, name)(weight, grad, *states, out=weight, **numbers, **own)
        for index, array in enumerate([weight, *states]):
            yield f"{name} {index}", array


def gradients(mx, stype):
    nd, sym = mx.nd, mx.sym
    ids, matrix = nd.array([[2, 0], [2, 3]]), nd.array(A).tostype("csr")
    sizes = {"input_dim": 4, "output_dim": 4}
    layers = {
        "Embedding": (ids, lambda f, x, w: f.Embedding(x, w, sparse_grad=True, **sizes)),
        "SparseEmbedding": (ids, lambda f, x, w: f.contrib.SparseEmbedding(x, w, **sizes)),
        "dot": (matrix, lambda f, x, w: f.dot(x, w)),
    }
    for name, (data, layer) in layers.items():
        weight = nd.array(FULL).tostype(stype)
        weight.attach_grad(stype="row_sparse")
        with mx.autograd.record():
            loss = nd.square(layer(nd, data, weight))
        loss.backward()
        yield f"{name} on the tape", weight.grad
        net = sym.square(layer(sym, sym.var("x", stype=data.stype), sym.var("w", stype=stype)))
        bound = net.simple_bind(mx.cpu(), grad_req={"w": "write"}, x=data.shape, w=(4, 4))
        (output,) = bound.forward(is_train=True, x=data, w=weight)
        bound.backward(nd.ones(output.shape))
        yield f"{name} bound", output
        yield f"{name} bound gradient", bound.grad_dict["w"]


def results(mx):
    nd, groups = mx.nd, {}
    for first in STYPES:
        x = nd.array(A).tostype(first)
        if first != "default":
            groups[first] = of_one(nd, x)
        for second in STYPES[first == "default" :]:
            groups[f"{first}, {second}"] = of_two(nd, x, nd.array(B).tostype(second))
        if first != "csr":
            groups[f"{first}, lazy"] = updates(nd, first, True)
            groups[f"{first}, not lazy"] = updates(nd, first, False)
            groups[f"{first} weight"] = gradients(mx, first)
    return {f"{name} of {group}": x for group, found in groups.items() for name, x in found}


if __name__ == "__main__":
    import mxnet

    found = results(mxnet)
    mxnet.nd.waitall()
    mxnet.nd.save(str(RECORD), found)
