"""Module on CSR batches, and with row-sparse gradients."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import ophost as mx

RNG = np.random.default_rng(0)
X = scipy.sparse.random_array((10, 6), density=0.3, rng=RNG, dtype=np.float32)
Y, TABLE = RNG.normal(size=(10, 2)), RNG.normal(size=(6, 2)).astype(np.float32)
each_context = pytest.mark.parametrize(
    "context", [mx.cpu(), [mx.cpu(0), mx.cpu(1)]], ids=["1", "2"]
)


def fitted(symbol, data, context, **options):
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(symbol, name="softmax"), context=context)
    batches = mx.io.NDArrayIter(data, Y, 4)
    module.fit(batches, eval_metric="mse", arg_params={"w": TABLE}, num_epoch=2, **options)
    return module.get_params()[0]["w"].asnumpy(), module.predict(batches).asnumpy()


@each_context
@pytest.mark.parametrize("weight_stype", ["default", "row_sparse"])
def test_csr_batches_train_as_dense_ones_do(context, weight_stype):
    dense = mx.sym.dot(mx.sym.var("data"), mx.sym.var("w", shape=(6, 2)))
    weight = mx.sym.var("w", shape=(6, 2), stype=weight_stype)
    sparse = mx.sym.dot(mx.sym.var("data", stype="csr"), weight)
    pairs = zip(fitted(sparse, X, context), fitted(dense, X.toarray(), mx.cpu()), strict=True)
    for found, expected in pairs:
        assert_allclose(found, expected, atol=1e-6)


@each_context
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_rows_that_no_batch_uses_do_not_decay(context, optimizer):
    rows = mx.sym.Embedding(
        mx.sym.var("data"), mx.sym.var("w"), input_dim=6, output_dim=2, sparse_grad=True
    )
    decaying = mx.optimizer.create(optimizer, wd=1, rescale_grad=1 / 4)
    table, _ = fitted(rows, np.arange(10) % 3, context, optimizer=decaying)
    assert (table == TABLE).all(axis=1).tolist() == [False] * 3 + [True] * 3
