"""Peak memory as tracemalloc sees it, which counts the pool's idle blocks and kernels' scratch."""

import gc
import math
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ophost
from ophost import cpu, nd, sym
from ophost.runtime.memory import MemoryPool
from support import classic

resnet18 = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "networks.py")["resnet18"]


def peak_bytes(bind, run):
    """The most that three runs of a new executor hold, beside the arrays that it is bound to."""
    run(bind())  # compiles the kernels
    gc.collect()
    cpu().device.pool.release()
    executor = bind()
    tracemalloc.start()
    try:
        for _ in range(3):
            run(executor)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def two_threads():
    """Each thread has about a megabyte of scratch space of its own."""
    before = ophost.get_num_threads()
    ophost.set_num_threads(2)
    yield
    ophost.set_num_threads(before)


def test_resnet18_inference_holds_at_most_twice_its_largest_layer(record_property, two_threads):
    net, data = resnet18(ophost), nd.ones((1, 3, 224, 224))
    internals = net.get_internals()
    shapes = zip(internals.list_outputs(), internals.infer_shape(data=data.shape)[1], strict=True)
    sizes = {name: 4 * math.prod(shape) for name, shape in shapes}
    largest = max(
        sizes[layer.get_children().list_outputs()[0]] + sizes[layer.list_outputs()[0]]
        for layer in internals
        if layer.get_children() is not None
    )
    peak = data.size * 4 + peak_bytes(
        lambda: net.simple_bind(cpu(), "null", data=data.shape), lambda e: e.forward(data=data)
    )
    # The filters are kept a second time, packed.
    peak -= sum(
        size for name, size in sizes.items() if name.endswith("weight") and "fc" not in name
    )
    record_property("bytes", (peak, largest))
    assert peak <= 2 * largest


class Doubled(ophost.ArrayOp):
    def forward(self, data):
        return 2 * data

    def backward(self, grad):
        return 2 * grad


@pytest.mark.parametrize("op_type", ["classic", "array"])
def test_a_long_chain_trains_in_the_memory_of_a_short_one(host, op_type, record_property):
    host.register("array", Doubled)
    classic(
        "classic",
        lambda self, is_train, req, x, y, aux: self.assign(y[0], req[0], 2 * x[0]),
        lambda self, req, dy, x, y, dx, aux: self.assign(dx[0], req[0], 2 * dy[0]),
        declare_backward_dependency=lambda self, out_grad, in_data, out_data: out_grad,
    )

    def peak(length):
        net = sym.var("x")
        for _ in range(length):
            net = sym.Custom(net, op_type=op_type)
        return peak_bytes(
            lambda: net.simple_bind(cpu(), x=(2**20,)), lambda e: (e.forward(True), e.backward())
        )

    short, long = peak(5), peak(50)
    record_property("bytes", (short, long))
    assert long <= 1.01 * short


def test_results_that_are_kept_pin_a_bounded_amount_of_larger_blocks():
    pool, kept = MemoryPool(limit=2**30), []
    tracemalloc.start()
    try:
        for _ in range(50):
            pool.empty((4, 2**20), np.dtype("uint8"))
            kept.append(pool.empty((2**20,), np.dtype("uint8")))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held <= (50 + 4 + 32) * 2**20
