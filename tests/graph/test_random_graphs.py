"""Reusing buffers never changes an answer: random graphs against the eager tape."""

import numpy as np
import pytest

import ophost
from ophost import autograd, nd, sym
from support import classic, square_backward, square_forward, variable

STEPS = [
    lambda F, x, y: x + y,
    lambda F, x, y: x - y,
    lambda F, x, y: x * y,
    lambda F, x, y: x * x,
    lambda F, x, y: x * 0.5,
    lambda F, x, y: F.tanh(x),
    lambda F, x, y: F.sin(x),
    lambda F, x, y: F.negative(x),
    lambda F, x, y: F.clip(x, -0.5, 0.5),
    lambda F, x, y: F.add_n(x, y, x),
    lambda F, x, y: F.add_n(x, x, y),
    lambda F, x, y: F.identity(x),
    lambda F, x, y: F.Dropout(x, p=0),
    lambda F, x, y: F.BlockGrad(x) + y,
    lambda F, x, y: F.make_loss(x),
    lambda F, x, y: F.ones_like(x) * y,
    lambda F, x, y: F.broadcast_mul(x, F.mean(y, axis=0, keepdims=True)),
    lambda F, x, y: F.split(F.concat(x, y), 2)[1],
    lambda F, x, y: F.sq(x),
    lambda F, x, y: F.remembering(x),
    lambda F, x, y: F.viewed(x),
    lambda F, x, y: F.both(x, y)[0],
    lambda F, x, y: F.add_n(*F.both(x, y)),
    lambda F, x, y: F.unsized(x),
]


@pytest.fixture(scope="module")
def operators():
    def remember(self, is_train, req, in_data, out_data, aux):
        self.x, self.y = in_data[0], out_data[0]
        self.y[:] = nd.tanh(self.x)

    def recall(self, req, out_grad, in_data, out_data, in_grad, aux):
        in_grad[0][:] = out_grad[0] * (1 - self.y * nd.tanh(self.x))

    class Viewed(ophost.ArrayOp):
        returns_view = True

        def forward(self, data):
            return data

        def backward(self, grad):
            return grad

    with ophost.Host() as host:
        classic("sq", square_forward, square_backward)
        classic("remembering", remember, recall, declare_backward_dependency=lambda s, g, x, y: g)
        classic("unsized", square_forward, square_backward, infer_shape=lambda _, s: (s, [(2, -1)]))
        host.register("viewed", Viewed)
        ophost.composite("both", outputs=("first", "sum"))(lambda x, y: (x, x + y))
    return host


def build(F, inputs, seed):
    rng, values = np.random.default_rng(seed), list(inputs)
    for _ in range(rng.integers(1, 14)):
        x, y = (values[-min(rng.geometric(0.5), len(values))] for _ in range(2))
        values.append(STEPS[rng.integers(len(STEPS))](F, x, y))
    return [values[-1], *(values[i] for i in rng.integers(len(values), size=rng.integers(3)))]


@pytest.mark.parametrize("width", [3, 9000], ids=["small", "pooled"])
@pytest.mark.parametrize("passes", [False, True], ids=["as written", "fused"])
def test_the_executor_agrees_with_the_tape(operators, width, passes):
    operators.passes = passes
    with operators:
        for seed in range(300):
            # A fused chain takes its functions from the C library, not from NumPy.
            compare(seed + width, (2, width), rounding=1e-12 if passes else 0)


def compare(seed, shape, rounding):
    rng = np.random.default_rng(seed)
    net = sym.Group(build(sym, map(sym.var, "abc"), seed))
    data = dict(zip("abc", rng.uniform(-0.7, 0.7, (3, *shape)), strict=True))
    requests = dict(zip("abc", rng.choice(["write", "add", "null"], 3).tolist(), strict=True))
    arrays = {name: nd.array(x, dtype="float64") for name, x in data.items()}
    grads = {name: nd.zeros(shape, dtype="float64") for name in data}
    executor = net.bind(ophost.cpu(), arrays, grads, requests)

    leaves = {name: variable(x, dtype="float64") for name, x in data.items()}
    with autograd.record():
        expected = build(nd, leaves.values(), seed)
    heads = [nd.array(rng.normal(size=shape), dtype="float64") for _ in expected]
    autograd.backward(expected, heads)

    results = executor.forward()
    for _ in range(2):
        results += executor.forward(is_train=True)
        executor.backward(heads)
    for result, wanted in zip(results, expected * 3, strict=True):
        pair = result.asnumpy(), wanted.asnumpy()
        np.testing.assert_allclose(*pair, rounding, rounding, err_msg=f"seed {seed}")
    for name, request in requests.items():
        wanted = leaves[name].grad.asnumpy() * {"null": 0, "write": 1, "add": 2}[request]
        np.testing.assert_allclose(grads[name].asnumpy(), wanted, 1e-9, 1e-12, True, f"seed {seed}")
        np.testing.assert_array_equal(arrays[name].asnumpy(), data[name])
