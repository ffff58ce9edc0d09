"""Gradients that meet are added in place only where nothing else can see it."""

import numpy as np

from ophost import autograd, nd, sym
from ophost.dispatch.gradient_arrays import add_into, added

SIZE = 1 << 15  # large enough to be pooled, and so to be spare


def spare(value):
    return added(nd.full(SIZE, value), nd.zeros(SIZE))


def test_a_spare_gradient_keeps_its_memory():
    grads = [spare(1)]
    address = grads[0]._data.ctypes.data
    add_into(grads, 0, spare(2))
    assert grads[0]._data.ctypes.data == address
    assert (grads[0].asnumpy() == 3).all()


def test_a_gradient_that_is_seen_elsewhere_is_left_alone():
    for see in (lambda g: g, lambda g: g._rewrapped(), lambda g: g._data, lambda g: g._data[1:]):
        grads = [spare(1)]
        seen = see(grads[0])
        add_into(grads, 0, spare(2))
        assert (grads[0].asnumpy() == 3).all()
        assert (np.asarray(seen) == 1).all()


def branches(x, y):
    return (x * 2 + y * 3 + (x + y) + x * x) * 5


def test_branches_on_the_tape_and_in_a_graph():
    x, y = nd.ones(SIZE), nd.ones(SIZE)
    x.attach_grad()
    y.attach_grad()
    with autograd.record():
        out = branches(x, y)
    out.backward()
    grads = {"x": nd.zeros(SIZE), "y": nd.zeros(SIZE)}
    executor = branches(sym.var("x"), sym.var("y")).bind(x.context, {"x": x, "y": y}, grads)
    executor.forward(is_train=True)
    executor.backward()
    for d_x, d_y in ((x.grad, y.grad), grads.values()):
        assert (d_x.asnumpy() == 25).all()
        assert (d_y.asnumpy() == 20).all()
