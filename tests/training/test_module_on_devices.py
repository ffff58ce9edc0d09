"""Module on devices whose memory the host cannot touch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ophost as mx
from ophost.testing import SealedDevice

X = np.random.default_rng(0).normal(size=(10, 3))


def trained_and_resumed(contexts, prefix):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
    data = mx.io.NDArrayIter(X, X[:, 0] > 0, 4)
    settings = {"optimizer_params": {"learning_rate": 0.5, "momentum": 0.9}}
    mx.random.seed(0)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"), context=contexts)
    module.fit(data, data, num_epoch=1, **settings)
    module.save_checkpoint(prefix, 1, save_optimizer_states=True)
    module = mx.mod.Module.load(prefix, 1, load_optimizer_states=True, context=contexts)
    module.fit(data, begin_epoch=1, num_epoch=2, **settings)
    module.save_checkpoint(prefix, 2)
    return module.predict(data).asnumpy(), mx.model.FeedForward.load(prefix, 2, contexts).predict(X)


@pytest.mark.filterwarnings("ignore::ophost.DeviceFallbackWarning")
@pytest.mark.parametrize("count", [1, 2])
def test_devices_reach_the_predictions_of_the_cpu(count, tmp_path):
    with mx.Host() as host:
        host.register(mx.Device("sealed", SealedDevice))
        found = trained_and_resumed([mx.Context("sealed", i) for i in range(count)], tmp_path / "a")
    assert_allclose(found, trained_and_resumed(mx.cpu(), tmp_path / "b"), atol=1e-6)
