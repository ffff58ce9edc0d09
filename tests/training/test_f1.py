import math

import pytest

import ophost as mx
from ophost import nd

# Labels and predicted classes. The batches' own scores are 4/5, 1/2 and 0.
BATCHES = [([0, 1, 1], [1, 1, 1]), ([1, 1, 1, 0], [1, 0, 0, 0]), ([0], [0])]


@pytest.mark.parametrize("average, score", [("macro", 1.3 / 3), ("micro", 6 / 9)])
def test_averages(average, score):
    metric = mx.metric.create("f1", average=average)
    assert math.isnan(metric.get()[1])
    for labels, classes in BATCHES:
        metric.reset_local()
        metric.update([nd.array(labels)], [nd.one_hot(nd.array(classes), 2)])
    assert metric.get() == ("f1", 0)
    assert metric.get_global() == ("f1", pytest.approx(score))


def test_bad_input():
    with pytest.raises(mx.ParameterError, match="average"):
        mx.metric.F1(average="weighted")
    with pytest.raises(mx.OphostError, match="0 or 1"):
        mx.metric.F1().update([nd.array([2])], [nd.array([[0, 0, 1]])])
