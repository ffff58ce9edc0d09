"""What the soak does. Each workload checks its answers, and returns the calls that it made."""

import contextlib

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ophost
from ophost import autograd, engine, nd, sym


class Scale(ophost.ArrayOp):
    factor: float

    def prepare(self, in_shapes, in_dtypes):
        return np.full(in_shapes[0], self.factor, in_dtypes[0])

    def forward(self, data, *, call):
        return data * call.prepared

    def backward(self, grad):
        return grad * self.factor


class Later(ophost.ArrayOp):
    def forward(self, data, *, on_complete):
        on_complete(data + 1)


class Refuse(ophost.ArrayOp):
    def forward(self, data):
        raise LookupError("refused")


class Square(ophost.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0].asnumpy() ** 2)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], 2 * in_data[0] * out_grad[0])


class SquareProp(ophost.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Square()


def check(found, expected):
    found = found if isinstance(found, np.ndarray) else found.asnumpy()
    assert found.shape == expected.shape, (found.shape, expected.shape)
    assert np.abs(found - expected).max() <= 1e-4 * (1 + np.abs(expected).max())


def values(rng, *shape):
    return rng.standard_normal(shape or tuple(rng.integers(1, 40, 2)), np.float32)


def image(rng):
    return values(rng, 1, 4, *rng.integers(3, 24, 2))


def convolved(data, weight):
    windows = sliding_window_view(data, (3, 3), (2, 3))
    return np.tensordot(windows, weight, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2)


def network(factor):
    layer = sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=8, no_bias=True, name="c")
    return sym.Custom(sym.relu(layer) * factor + 1, op_type="soak_square")


def network_result(data, weight, factor):
    return (np.maximum(convolved(data, weight), 0) * factor + 1) ** 2


@contextlib.contextmanager
def raising(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__} was raised")


class Workloads:
    """Holds what all threads share. Make it, and call it, with `host` current."""

    def __init__(self, host, rng):
        self.host = host
        named = {"scale": Scale, "later": Later, "refuse": Refuse, "square": SquareProp}
        for name, operator in named.items():
            ophost.register(f"soak_{name}")(operator)
        self.weight = values(rng, 8, 4, 3, 3)
        self.kept_weight = nd.array(self.weight)
        arrays = {"data": nd.array(image(rng)), "c_weight": self.kept_weight}
        self.executor = network(2).bind(ophost.cpu(), arrays)
        #: Each workload, as many times as it should be drawn.
        self.mix = [
            *[self.eager] * 24,
            *[self.numpy_inputs, self.classic, self.recorded] * 8,
            *[self.kept_convolution, self.changing_convolution, self.shared_executor] * 2,
            *[self.sparse, self.samplers, self.pushes, self.queued, self.failing] * 2,
            self.short_lived_graph,
            self.observed,
        ]

    def eager(self, rng):
        data, factor = values(rng), rng.uniform(-1, 1)
        x = y = nd.array(data)
        expected = data
        for _ in range(4):
            y = nd.relu(nd.soak_scale(y, factor=factor) + x) - x * factor
            expected = np.maximum(expected * factor + data, 0) - data * factor
        check(y.T, expected.T)
        return 21

    def numpy_inputs(self, rng):
        data, low = values(rng), -rng.uniform()
        check(nd.clip(data, a_min=low, a_max=1), data.clip(low, 1))
        check(nd.broadcast_add(data[:, ::2], data[:, :1]), data[:, ::2] + data[:, :1])
        return 2

    def classic(self, rng):
        data = values(rng)
        once = nd.Custom(nd.array(data), op_type="soak_square")
        check(nd.Custom(once, op_type="soak_square"), data**4)
        return 2

    def recorded(self, rng):
        data, factor = values(rng), rng.uniform(1, 2)
        x = nd.array(data)
        x.attach_grad()
        with autograd.record():
            y = nd.Custom(nd.soak_scale(x, factor=factor), op_type="soak_square") + x
            nd.relu(y)  # a branch that backward never releases
        y.backward()
        check(x.grad, 2 * factor**2 * data + 1)
        return 5

    def kept_convolution(self, rng):
        self._convolve(image(rng), self.kept_weight, self.weight)
        return 1

    def changing_convolution(self, rng):
        data, expected = image(rng), self.weight.copy()
        weight = nd.array(expected)
        for row in rng.integers(8, size=3):
            self._convolve(data, weight, expected)
            weight[int(row)] = expected[row] = values(rng, 4, 3, 3)
        return 3

    def _convolve(self, data, weight, expected_weight):
        found = nd.Convolution(nd.array(data), weight, kernel=(3, 3), num_filter=8, no_bias=True)
        check(found, convolved(data, expected_weight))

    def shared_executor(self, rng):
        data = image(rng)
        check(self.executor.forward(data=data)[0], network_result(data, self.weight, 2))
        return 1

    def short_lived_graph(self, rng):
        data, factor, weight = image(rng), rng.uniform(), nd.array(self.weight)
        executor = network(factor).bind(ophost.cpu(), {"data": nd.array(data), "c_weight": weight})
        check(executor.forward()[0], network_result(data, self.weight, factor))
        weight *= -1
        check(executor.forward()[0], network_result(data, -self.weight, factor))
        return 3

    def sparse(self, rng):
        data = np.maximum(values(rng), 0)
        other = values(rng, data.shape[1], 3)
        check(nd.dot(nd.array(data).tostype("csr"), nd.array(other)), data @ other)
        check(nd.array(data).tostype("row_sparse") * 2, data * 2)
        return 4

    def samplers(self, rng):
        low, shape = float(rng.integers(1000)), (int(rng.integers(50, 500)),)
        drawn = nd.random.uniform(low, low + 1, shape).asnumpy()
        assert drawn.shape == shape and low <= drawn.min() < drawn.max() <= low + 1
        return 1

    def pushes(self, rng):
        data = values(rng)
        x = nd.array(data)
        for _ in range(3):
            engine.push(lambda: x.__imul__(2), write=[x])
        check(x + 1, data * 8 + 1)
        return 4

    def queued(self, rng):
        data = values(rng)
        check(nd.soak_later(nd.soak_later(nd.array(data))) * 2, (data + 2) * 2)
        return 3

    def failing(self, rng):
        data = values(rng)
        x, seen, unseen = nd.array(data), nd.array(data), nd.array(data)
        with raising(LookupError):
            nd.soak_refuse(x)
        with raising(ophost.ShapeError):
            nd.elemwise_add(x, nd.zeros((41, 41)))
        with raising(ophost.UnknownOperatorError):
            nd.Custom(x, op_type=f"absent{rng.integers(1 << 60)}")
        engine.push(lambda: nd.soak_refuse(x), write=[unseen])
        engine.push(lambda: nd.soak_refuse(x), write=[seen])
        with raising(LookupError):
            seen.asnumpy()
        return 5

    def observed(self, rng):
        if rng.integers(self.observe_one_in):
            return 0
        observer = ophost.Observer()
        self.host.add_observer(observer)
        try:
            return self.eager(rng) + self.shared_executor(rng) + self.queued(rng)
        finally:
            self.host.remove_observer(observer)

    # Each switch empties the caches of plans, which the soak must also see full.
    observe_one_in = 100
