"""What a classic operator gets through `call`, and what the pool reports."""

import gc

import numpy as np
import pytest

import ophost
from ophost import autograd, cpu, nd, sym
from support import classic, listed, variable


@pytest.fixture(autouse=True)
def host():
    with ophost.Host() as host:
        yield host


def test_a_custom_op_gets_space_a_stream_and_the_training_flag():
    def forward(self, is_train, req, in_data, out_data, aux, *, call):
        self.noise = call.rng.random(dtype=np.float32, out=call.scratch(2, "float32"))
        seen.append((call.is_train, call.context))
        self.assign(out_data[0], req[0], in_data[0].asnumpy() * self.noise)

    def backward(self, call, in_grad, req, out_grad, in_data, out_data, aux):
        seen.append((call.is_train, call.context))
        self.assign(in_grad[0], req[0], out_grad[0].asnumpy() * self.noise)

    classic("noisy", forward, backward)
    seen, x = [], variable([1, 1])
    ophost.random.seed(4)
    with autograd.record():
        y = nd.noisy(x)
    y.backward()
    assert listed(y) == listed(x.grad) == np.random.default_rng(4).random(2, np.float32).tolist()
    sym.noisy(sym.var("x")).simple_bind(cpu(1), x=(2,)).forward()
    assert seen == [(True, cpu()), (True, cpu()), (False, cpu(1))]


def test_an_asynchronous_custom_op_gets_them_too():
    def forward(self, is_train, req, in_data, out_data, aux, on_complete, call):
        self.assign(out_data[0], req[0], call.scratch((3, 2), "int8").size)
        on_complete()

    classic("later", forward, exec_type="async")
    assert listed(nd.later(nd.ones(1))) == [6]


@pytest.mark.parametrize(
    ("shape", "error"),
    [((2, -1), ophost.ShapeError), (1.5, ophost.ShapeError), (10**15, ophost.AllocationError)],
)
def test_impossible_scratch_space_is_refused(shape, error):
    classic("greedy", lambda self, *arrays, call: call.scratch(shape, "float32"))
    with pytest.raises(error, match="greedy"):
        nd.greedy(nd.ones(1))


def test_the_pool_reports_and_releases_what_it_holds():
    size = 1 << 20
    gc.collect()
    cpu().empty_cache()
    before = cpu().memory(reset_peak=True).in_use
    array = nd.zeros(size, dtype="uint8")
    assert cpu().memory() == (before + size, 0, before + size)
    del array
    assert cpu().memory(reset_peak=True) == (before, size, before + size)
    cpu().empty_cache()
    assert cpu().memory() == ophost.MemoryUse(in_use=before, idle=0, peak=before)
