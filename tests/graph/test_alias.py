"""`alias_mxnet`, each case in a process of its own, and the parts of MXNet that are lacking."""

import sys

import pytest

import ophost
from support import run_python


def test_other_peoples_imports_give_this_package():
    code = """
        import ophost
        ophost.alias_mxnet()
        import mxnet as mx
        import mxnet.contrib.symbol, mxnet.ndarray.contrib, mxnet.operator
        import mxnet.ndarray as F
        from mxnet import autograd, symbol
        from mxnet.base import MXNetError
        from mxnet.contrib import autograd as old
        from mxnet.context import cpu
        from mxnet.executor import Executor
        from mxnet.metric import EvalMetric
        from mxnet.symbol import FullyConnected, Symbol

        assert mx is ophost and F is ophost.nd and symbol is ophost.sym and cpu is ophost.cpu
        assert mxnet.contrib.symbol is ophost.sym.contrib and old is ophost.contrib.autograd
        assert ophost.nd.__name__ == "ophost.nd" and Executor is ophost.Executor
        try:
            F.ones(1, mx.gpu(1))
        except MXNetError as error:
            print(error)
        for name in ("mxnet.gluon.nn", "mxnet.nothing"):
            try:
                __import__(name)
            except ImportError as error:
                print(error)
    """
    device, gluon, nothing = run_python(code).splitlines()
    assert "gpu(1)" in device and "sym.load" in gluon and "mxnet.nothing" in nothing


def test_a_gpu_script_runs_on_the_cpu():
    code = """
        import ophost
        ophost.alias_mxnet(gpu="cpu")
        import mxnet as mx
        x = mx.nd.ones(1, mx.gpu(3)) + mx.nd.ones(1).as_in_context(mx.gpu(0))
        print((mx.sym.var("x") * 2).bind(mx.gpu(1), [x]).forward()[0].asscalar())
    """
    assert run_python(code) == "4.0"


def test_the_real_mxnet_is_not_displaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "mxnet", pytest)
    with pytest.raises(ophost.OphostError, match="imported already"):
        ophost.alias_mxnet()


@pytest.mark.parametrize(
    "name, remedy",
    [("gluon", "sym.load"), ("np", "NumPy"), ("rnn", "sym.RNN"), ("image", "Pillow")],
)
def test_a_lacking_part_is_named_with_a_remedy(name, remedy):
    assert not hasattr(ophost, name)
    with pytest.raises(ophost.UnsupportedError, match=remedy):
        getattr(ophost, name)


def test_so_is_a_lacking_member():
    for owner, name in ((ophost.nd, "image"), (ophost.metric, "MCC")):
        with pytest.raises(ophost.UnsupportedError, match=name):
            getattr(owner, name)


def test_a_metric_can_be_defined_beside_an_operator():
    class Mean(ophost.metric.EvalMetric):
        def update(self, labels, preds):
            self.sum_metric += sum(preds)
            self.num_inst += len(preds)

    metric = Mean("mean")
    metric.update(None, [1, 2])
    assert metric.get_name_value() == [("mean", 1.5)]
