"""Module, against gradient descent written out in NumPy."""

import logging
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ophost as mx
from support import run_python

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(10, 3)).astype("f"), RNG.normal(size=(10, 1)).astype("f")
START = {"fc_weight": mx.nd.array([[0.5, -1, 2]]), "fc_bias": mx.nd.array([0.25])}
TWO = [mx.cpu(0), mx.cpu(1)]


def linear(**options):
    return mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="fc", **options)


def regression(**options):
    return mx.sym.LinearRegressionOutput(linear(**options), name="softmax")


def line(x=X):
    return x @ START["fc_weight"].asnumpy().T + 0.25


def batches(size=5, **options):
    return mx.io.NDArrayIter(X, Y, size, **options)


def fitted(data=None, symbol=None, fit=(), **options):
    module = mx.mod.Module(regression() if symbol is None else symbol, **options)
    settings = {"num_epoch": 2, "optimizer_params": {"learning_rate": 0.1, "wd": 0.5}, **dict(fit)}
    module.fit(batches() if data is None else data, eval_metric="mse", arg_params=START, **settings)
    return module


def bound(symbol, size=4, labels=True, **options):
    module = mx.mod.Module(symbol, **options)
    module.bind([("data", (size, 3))], [("softmax_label", (size, 1))] if labels else None)
    module.set_params(START, {})
    return module


def weights(module):
    return np.concatenate([x.asnumpy().ravel() for x in module.get_params()[0].values()])


def descended(weight_rate=0.1, bias_rate=0.1, decay=0.5):
    weight, bias = START["fc_weight"].asnumpy()[0], 0.25
    for rows in [slice(0, 5), slice(5, 10)] * 2:
        error = X[rows] @ weight + bias - Y[rows, 0]
        weight = weight - weight_rate * (error @ X[rows] / 5 + decay * weight)
        bias -= bias_rate * error.mean()
    return [*weight, bias]


@pytest.mark.parametrize(
    "options",
    [{}, {"context": TWO}, {"context": TWO, "work_load_list": [1, 4]}],
    ids=["one", "two", "uneven"],
)
def test_fit_averages_over_the_batch_and_decays_no_bias(options):
    assert_allclose(weights(fitted(**options)), descended(), atol=1e-6)


def test_any_iterable_of_batches_serves():
    pairs = [(X[:5], Y[:5]), (X[5:].astype(float), mx.nd.array(Y[5:]))]
    for data in (
        pairs,
        [mx.io.DataBatch([x], [y]) for x, y in pairs],
        mx.io.PrefetchingIter(batches()),
    ):
        assert_allclose(weights(fitted(data)), descended(), atol=1e-6)
    once = fitted(iter(pairs * 2), fit={"num_epoch": 1})
    assert_allclose(weights(once), descended(), atol=1e-6)
    with pytest.raises(mx.DataError, match="epoch 1 has no batches"):
        fitted(iter(pairs))


def test_fixed_weights_and_multipliers():
    assert_allclose(weights(fitted(fixed_param_names=["fc_weight"])), descended(0), atol=1e-6)
    symbol = regression(weight=mx.sym.var("fc_weight", lr_mult=0.5, wd_mult=2))
    assert_allclose(weights(fitted(symbol=symbol)), descended(0.05, decay=1), atol=1e-6)


@pytest.mark.parametrize("optimizer, settings", [("sgd", {"momentum": 0.9}), ("adam", {})])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, optimizer, settings):
    schedule = mx.lr_scheduler.FactorScheduler(3, 0.5)
    fit = {"optimizer": optimizer, "eval_metric": "mse", "num_epoch": 4}
    fit["optimizer_params"] = {"learning_rate": 0.1, "lr_scheduler": schedule, **settings}
    whole = mx.mod.Module(regression())
    save = mx.callback.module_checkpoint(whole, tmp_path / "net", 2, save_optimizer_states=True)
    whole.fit(batches(), epoch_end_callback=save, **fit)
    resumed = mx.mod.Module.load(tmp_path / "net", 2, load_optimizer_states=True)
    resumed.fit(batches(), begin_epoch=2, **fit)
    assert_array_equal(weights(resumed), weights(whole))
    assert not (tmp_path / "net-0001.params").exists()


def test_a_failed_checkpoint_replaces_no_file(tmp_path):
    module = fitted()
    module.save_checkpoint(tmp_path / "net", 1, save_optimizer_states=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    module.set_params(START, {})
    module._updater.states[0] = object()
    with pytest.raises(mx.ContractError, match="has a object"):
        module.save_checkpoint(tmp_path / "net", 1, save_optimizer_states=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("context", [mx.cpu(), TWO], ids=["one", "two"])
def test_padding_counts_in_neither_score_nor_predict(context):
    module = bound(regression(), context=context)
    assert_allclose(module.predict(batches(4)).asnumpy(), line(), atol=1e-6)
    (_, mse), (_, mae) = module.score(batches(4), ["mse", "mae"])
    assert_allclose([mse, mae], [np.mean((line() - Y) ** 2), abs(line() - Y).mean()], rtol=1e-6)
    assert [len(y) for (y,) in module.predict(batches(4), merge_batches=False)] == [4, 4, 2]
    assert_allclose(module.predict(X[:1]).asnumpy(), line(X[:1]), atol=1e-6)


def test_nor_in_an_output_that_is_not_a_row_for_each_example():
    total = bound(mx.sym.sum(linear()), labels=False).predict(batches(4))
    assert_allclose(total.asnumpy().sum(), line().sum(), atol=1e-5)
    flat_for_four = mx.sym.Reshape(mx.sym.concat(*[linear()] * 2), shape=(8, 1))
    doubled = bound(flat_for_four, labels=False).predict(batches(4))
    assert_allclose(doubled.asnumpy(), line().repeat(2, axis=0), atol=1e-6)


def test_new_shapes_leave_the_weights_untouched():
    module = bound(regression())
    weight = module._exec_group.execs[0].arg_dict["fc_weight"]
    version = weight._storage.version
    for size in (7, 2, 10):
        module.forward(mx.io.DataBatch([mx.nd.array(X[:size])]), is_train=False)
        assert_allclose(module.get_outputs()[0].asnumpy(), line(X[:size]), atol=1e-6)
        assert module.data_shapes == [("data", (size, 3))]
        assert module.output_shapes == [("softmax_output", (size, 1))]
    module.reshape([("data", (6, 3))])
    assert module._exec_group.execs[0].arg_dict["fc_weight"] is weight
    assert weight._storage.version == version and not weight._storage.exposed


@pytest.mark.parametrize("context", [mx.cpu(), TWO], ids=["one", "two"])
def test_head_gradients_input_gradients_and_states(context):
    symbol = linear() + mx.sym.var("memory")
    module = mx.mod.Module(symbol, label_names=None, state_names=["memory"], context=context)
    module.bind([("data", (10, 3))], inputs_need_grad=True)
    module.set_params(START, {})
    module.set_states([mx.nd.array(Y)])
    module.forward(mx.io.DataBatch([X]))
    module.backward([mx.nd.array(Y)])
    assert_allclose(module.get_outputs()[0].asnumpy(), line() + Y, atol=1e-6)
    assert_allclose(module.get_input_grads()[0].asnumpy(), Y * [0.5, -1, 2])
    module.set_states(value=3)
    assert (module.get_states()[0].asnumpy() == 3).all()


def test_a_shared_module_trains_the_same_weights():
    first = bound(regression(), size=5)
    first.init_optimizer(optimizer_params={"learning_rate": 0.1, "wd": 0.5})
    second = mx.mod.Module(regression())
    second.bind([("data", (2, 3))], [("softmax_label", (2, 1))], shared_module=first)
    for module in (first, second):
        for batch in batches():
            module.forward_backward(batch)
            module.update()
    assert_allclose(weights(first), descended(), atol=1e-6)


def test_first_weights_follow_names_roles_and_attributes():
    net = linear(bias=mx.sym.var("offset", init=mx.init.Constant(7)))
    net = mx.sym.BatchNorm(net, moving_var=mx.sym.var("spread"), name="bn")
    module = mx.mod.Module(mx.sym.LeakyReLU(net, act_type="prelu", name="act"), label_names=None)
    module.bind([("data", (4, 3))])
    module.init_params(mx.init.Constant(2))
    found = {n: x.asnumpy().flat[0] for group in module.get_params() for n, x in group.items()}
    assert found == {
        **{"fc_weight": 2, "offset": 7, "bn_gamma": 1, "bn_beta": 0, "act_gamma": 0.25},
        **{"bn_moving_mean": 0, "spread": 1},
    }


def test_contexts_average_their_moving_statistics():
    module = mx.mod.Module(mx.sym.BatchNorm(mx.sym.var("data"), momentum=0, name="bn"), context=TWO)
    module.bind([("data", X.shape)])
    module.init_params()
    module.forward(mx.io.DataBatch([X]))
    assert_allclose(module.get_params()[1]["bn_moving_mean"].asnumpy(), X.mean(0), atol=1e-6)


def test_weights_that_do_not_fit_change_nothing():
    module = bound(regression())
    zero = {"fc_weight": mx.nd.zeros((1, 3))}
    with pytest.raises(RuntimeError, match="no value is given for fc_bias"):
        module.set_params(zero, {})
    with pytest.raises(mx.ShapeError, match="fc_bias"):
        module.set_params(zero | {"fc_bias": mx.nd.zeros(2)}, {})
    with pytest.raises(ValueError, match="no fc_bais"):
        module.set_params(zero | {"fc_bais": mx.nd.zeros(1)}, {}, allow_missing=True)
    module.set_params(START | {"dropped_layer_weight": mx.nd.zeros(1)}, {})
    module.get_params()[0]["fc_bias"][:] = 9
    assert weights(module).tolist() == [0.5, -1, 2, 0.25]


def test_misuse_is_named():
    module = mx.mod.Module(regression())
    with pytest.raises(mx.OphostError, match="Call bind"):
        module.predict(X)
    with pytest.raises(mx.ParameterError, match="data_names"):
        module.bind([("image", (4, 3))])
    with pytest.raises(mx.OphostError, match="Call init_optimizer"):
        bound(regression()).update()
    with pytest.raises(mx.InputError, match="gave no line_label"):
        fitted(symbol=mx.sym.LinearRegressionOutput(linear(), name="line"))


def test_callbacks_and_logs(tmp_path, caplog, capsys):
    seen = []
    callbacks = {
        "batch_end_callback": [mx.callback.Speedometer(2, 2), lambda p: seen.append(p.nbatch)],
        "epoch_end_callback": mx.callback.do_checkpoint(tmp_path / "net"),
    }
    still = {"optimizer_params": {"learning_rate": 0}, "num_epoch": 1, "eval_data": batches(4)}
    with caplog.at_level(logging.INFO):
        fitted(batches(2), fit=callbacks | still | {"progress": True})
    squares = (line() - Y) ** 2
    assert seen == [0, 1, 2, 3, 4] and "100%" in capsys.readouterr().err
    assert (
        "Batch [2-4]" in caplog.messages[1] and f"mse={squares[6:].mean():.4f}"[:-1] in caplog.text
    )
    for stage in ("Train", "Validation"):
        (value,) = [m.partition("=")[2] for m in caplog.messages if f"Epoch[0] {stage}-mse" in m]
        assert float(value) == pytest.approx(squares.mean(), abs=1e-5)
    assert mx.model.load_checkpoint(tmp_path / "net", 1)[1].keys() == START.keys()


def test_feedforward_takes_any_size_and_can_be_pickled(tmp_path):
    pooled = mx.sym.mean(mx.sym.var("data"), axis=(2, 3))
    symbol = mx.sym.LinearRegressionOutput(linear()(data=pooled), name="prob")
    mx.model.save_checkpoint(tmp_path / "net", 1, mx.sym.Group([symbol, pooled]), START, {})
    model = mx.model.FeedForward.load(tmp_path / "net", 1, ctx=mx.cpu(), numpy_batch_size=4)
    for shape in [(1, 3, 5, 7), (3, 3, 9, 2), (10, 3, 2, 2), (0, 3, 2, 2)]:
        images = RNG.normal(size=shape)
        for each in (model, pickle.loads(pickle.dumps(model))):
            found, means = each.predict(images)
            assert_allclose(means, images.mean(axis=(2, 3)), atol=1e-6)
            assert_allclose(found, line(means), atol=1e-6)
    model.arg_params["fc_bias"] = mx.nd.array([5])
    assert model.predict(np.zeros((1, 3, 2, 2)))[0] == 5


def test_feedforward_fits_and_scores():
    model = mx.model.FeedForward.create(
        regression(), batches(), eval_metric="mse", arg_params=START, num_epoch=2, learning_rate=0.1
    )
    *weight, bias = descended(decay=0)
    found, data, labels = model.predict(batches(4), return_data=True)
    assert_allclose(found[:, 0], X @ weight + bias, atol=1e-5)
    assert_array_equal(np.hstack([data, labels]), np.hstack([X, Y]))
    assert model.score(batches(4), "mae") == pytest.approx(abs(found - Y).mean())


def test_mxnets_import_paths_load_on_demand():
    code = """
        import sys, ophost
        assert not any(name.startswith("ophost.training") for name in sys.modules)
        ophost.alias_mxnet()
        from mxnet import callback, init, io, lr_scheduler, metric, mod, optimizer
        from mxnet.initializer import Uniform
        from mxnet.io import DataBatch
        from mxnet.io.io import DataIter
        from mxnet.model import BatchEndParam, FeedForward
        from mxnet.module.base_module import BaseModule
        from mxnet.module.module import Module
        print(Module is mod.Module is ophost.module.Module and Uniform is init.Uniform)
    """
    assert run_python(code) == "True"


def test_a_data_dependent_output_as_long_as_the_batch_is_not_cut_by_rows(host):
    @mx.register("positives")
    class Positives(mx.ArrayOp):
        def infer_shape(self, in_shape):
            return in_shape, [(-1,)], []

        def forward(self, data):
            return data[data > 0]

    # The last batch is the third row and the first: two positives, both in the real row.
    rows = np.float32([[-1, -2], [3, -4], [5, 6]])
    net = mx.sym.positives(mx.sym.var("data"))
    module = mx.mod.Module(net, label_names=None)
    module.bind([("data", (2, 2))], for_training=False)
    module.init_params()
    assert module.predict(mx.io.NDArrayIter(rows, batch_size=2)).asnumpy().tolist() == [3, 5, 6]
    model = mx.model.FeedForward(net, arg_params={}, aux_params={}, numpy_batch_size=2)
    assert model.predict(rows).tolist() == [3, 5, 6]
