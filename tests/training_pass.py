"""One forward and backward pass of an operator, on NumPy arrays."""

import numpy as np

import ophost
from ophost import autograd, nd


def train(op, inputs, head=None, states=(), train_mode=True, **params):
    """The output, each input's gradient, and the final states. `head` is seeded noise if None."""
    arrays = [nd.array(each, dtype=each.dtype) for each in (*inputs, *states)]
    for array in arrays[: len(inputs)]:
        array.attach_grad()
    with autograd.record(train_mode=train_mode):
        out = op(*arrays, **params)
    head = noise(out.shape, seed=99) if head is None else head
    out.backward(nd.array(head.astype(out.dtype), dtype=out.dtype))
    grads = [array.grad for array in arrays[: len(inputs)]]
    return [array.asnumpy() for array in (out, *grads, *arrays[len(inputs) :])]


def noise(shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def assert_all_close(found, expected, tolerance):
    """Each array is right to within this share of its largest value."""
    for actual, desired in zip(found, expected, strict=True):
        assert actual.shape == desired.shape
        bound = tolerance * max(np.abs(desired).max(initial=0), 1)
        np.testing.assert_allclose(actual, desired, rtol=0, atol=bound)


def assert_same_bits_on_any_threads(run):
    before, results = ophost.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.append([array.tobytes() for array in run()])
    finally:
        ophost.set_num_threads(before)
    assert results[0] == results[1] == results[2]
