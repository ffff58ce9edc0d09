"""Metrics and initializers, against answers worked by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ophost as mx
from ophost import init, metric, nd

CHANCES = nd.array([[0.5, 0.25, 0.25], [0.125, 0.25, 0.625], [0.125, 0.75, 0.125]])
CLASSES = nd.array([0, 1, 1])
LOSS = -math.log(0.5 * 0.25 * 0.75) / 3


@pytest.mark.parametrize(
    "given, preds, name, value",
    [
        ("acc", CHANCES, "accuracy", 2 / 3),
        ("accuracy", nd.array([0, 2, 2]), "accuracy", 1 / 3),
        (metric.TopKAccuracy(2), CHANCES, "top_k_accuracy_2", 1),
        ("ce", CHANCES, "cross-entropy", LOSS),
        ("nll_loss", CHANCES, "nll-loss", LOSS),
        (metric.Perplexity(ignore_label=1), CHANCES, "perplexity", 2),
        ("mae", nd.array([[1], [1], [4]]), "mae", 4 / 3),
        ("mse", nd.array([[1], [1], [4]]), "mse", 10 / 3),
        ("rmse", nd.array([1, 1, 4]), "rmse", math.sqrt(10 / 3)),
        ("loss", CHANCES, "loss", 1 / 3),
        (lambda y, p: (y.sum(), len(y)), CHANCES, "custom(<lambda>)", 2 / 3),
    ],
)
def test_a_metric_does_not_depend_on_the_batches(given, preds, name, value):
    measure = metric.create(given)
    assert math.isnan(measure.get()[1])
    measure.update([CLASSES[:2]], [preds[:2]])
    measure.update(CLASSES[2:], preds[2:])
    assert measure.get() == (name, pytest.approx(value))


def test_members_choose_their_arrays_and_keep_global_sums():
    @metric.register
    class Batches(metric.EvalMetric):
        def __init__(self, name="batches", **options):
            super().__init__(name, **options)

        def update(self, labels, preds):
            self.sum_metric += len(preds)
            self.num_inst += 1

    config = metric.create([metric.Accuracy(output_names=["p"]), "batches"]).get_config()
    both = metric.create(config)
    both.update_dict({"y": CLASSES}, {"other": CLASSES, "p": CHANCES})
    both.reset_local()
    both.update_dict({"y": CLASSES[:1]}, {"p": CHANCES[:1]})
    assert both.get() == (["accuracy", "batches"], [1, 1])
    assert both.get_global_name_value() == [("accuracy", 0.75), ("batches", 1)]


@pytest.mark.parametrize(
    "name, labels, error",
    [
        ("acc", [CLASSES[:2]], mx.ShapeError),
        ("acc", [CLASSES, CLASSES], mx.ShapeError),
        ("mse", [CLASSES], mx.ShapeError),
        ("ce", [CLASSES - 1], mx.BoundsError),
        ("ce", [CLASSES * math.nan], mx.BoundsError),
    ],
)
def test_labels_that_do_not_fit_are_refused(name, labels, error):
    with pytest.raises(error):
        metric.create(name).update(labels, [CHANCES])


def filled(initializer, shape, name="w_weight"):
    array = nd.full(shape, 9)
    initializer(init.InitDesc(name), array)
    return array.asnumpy()


@pytest.mark.parametrize(
    "initializer, spread",
    [
        (init.Uniform(3), math.sqrt(3)),
        (init.Normal(2), 2),
        (init.Xavier(), math.sqrt(1 / 270)),
        (init.Xavier("gaussian", "in", 2), math.sqrt(2 / 180)),
        (init.MSRAPrelu("out", 1), math.sqrt(1 / 360)),
    ],
)
def test_random_weights_have_their_spread_and_follow_the_seed(initializer, spread):
    mx.random.seed(1)
    first = filled(initializer, (40, 20, 3, 3))
    mx.random.seed(1)
    assert (filled(init.create(initializer.dumps()), first.shape) == first).all()
    assert first.std() == pytest.approx(spread, rel=0.03) and abs(first.mean()) < spread / 20


def test_structured_weights():
    rows = filled(init.Orthogonal(2), (3, 5))
    assert_allclose(rows @ rows.T, 4 * np.eye(3), atol=1e-5)
    assert_allclose(filled(init.Bilinear(), (1, 1, 4, 4))[0, 0, 1], np.array([3, 9, 9, 3]) / 16)
    assert filled(init.LSTMBias(2), 4).tolist() == [0, 2, 0, 0]
    assert filled(init.create(init.Constant(np.arange(2)).dumps()), 2).tolist() == [0, 1]


def test_the_name_chooses():
    loading = init.Load({"arg:a_bias": nd.array([4])}, init.Constant(5))
    mixed = init.Mixed(["first", ".*"], [init.One(), loading])
    names = ["first_weight", "a_weight", "a_bias", "b_bias", "b_gamma", "b_moving_var"]
    assert [filled(mixed, 1, name)[0] for name in names] == [1, 5, 4, 0, 1, 1]
    with pytest.raises(mx.ParameterError, match="how to initialize 'mask'"):
        filled(mixed, 1, "mask")
    with pytest.raises(mx.ShapeError, match="w_weight"):
        filled(init.Xavier(), 3)
    with pytest.raises(mx.ParameterError, match="JSON"):
        init.create('["zero"')
