import logging

import numpy as np
import pytest

import ophost as mx
from ophost import nd, sym


def _network():
    return sym.relu(sym.FullyConnected(sym.var("data"), num_hidden=1, name="fc"), name="act")


def _batches(monitor, count):
    arrays = {"data": nd.array([[3, 4]]), "fc_weight": -nd.ones((1, 2)), "fc_bias": nd.ones(1)}
    executor = _network().bind(mx.cpu(), arrays)
    monitor.install(executor)
    for _ in range(count):
        monitor.tic()
        executor.forward()
        yield monitor.toc()


def test_every_second_batch_gives_the_root_mean_squares():
    first, second, third = _batches(mx.monitor.Monitor(2, pattern="fc|act"), 3)
    values = {"fc_output": "6.0\t", "act_output": "0.0\t", "fc_weight": "1.0\t", "fc_bias": "1.0\t"}
    assert first == [(1, *pair) for pair in values.items()]
    assert second == []
    assert third == [(3, *pair) for pair in values.items()]


def test_own_statistics_of_inputs_too_sorted_by_name():
    monitor = mx.mon.Monitor(1, lambda x: [x.min(), x.max()], ".*data", sort=True, monitor_all=True)
    (rows,) = _batches(monitor, 1)
    assert [row[1:] for row in rows] == [
        ("act_data", "-6.0\t-6.0\t"),
        ("data", "3.0\t4.0\t"),
        ("fc_data", "3.0\t4.0\t"),
    ]


def test_fit_logs_it(caplog):
    module = mx.mod.Module(sym.LinearRegressionOutput(_network(), name="softmax"))
    batches = mx.io.NDArrayIter(np.ones((6, 2)), np.ones(6), 2)
    with caplog.at_level(logging.INFO):
        module.fit(batches, num_epoch=1, monitor=mx.mon.Monitor(2, pattern="data"))
    lines = [line.split() for line in caplog.messages if line.startswith("Batch:")]
    assert lines == [["Batch:", "1", "data", "1.0"], ["Batch:", "3", "data", "1.0"]]


def test_the_interval_is_positive():
    with pytest.raises(mx.ParameterError, match="interval"):
        mx.mon.Monitor(0)
