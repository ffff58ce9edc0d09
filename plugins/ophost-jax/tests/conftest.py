import jax
import numpy as np
import pytest

import ophost


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Wraps a function as it is, or compiled."""
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture
def raises(run):
    """Like `pytest.raises`, for an error in an operator's own code, which XLA passes on as text."""

    def expect(kind, match):
        if run is jax.jit:
            return pytest.raises(jax.errors.JaxRuntimeError, match=f"{kind.__name__}: .*{match}")
        return pytest.raises(kind, match=match)

    return expect


@pytest.fixture(autouse=True)
def host():
    """A current host of the test's own, with the operators below."""
    with ophost.Host() as fresh:
        for prop in (SquareProp, NoisyProp, CountingProp, Positives, Ranked):
            ophost.register(prop.__name__.removesuffix("Prop").lower())(prop)
        yield fresh


class Square(ophost.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.twice = 2 * in_data[0]
        self.assign(out_data[0], req[0], in_data[0] * in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * self.twice)


class SquareProp(ophost.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Square()


class Noisy(ophost.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.factor = np.random.uniform(1, 2, in_data[0].shape)
        self.assign(out_data[0], req[0], in_data[0].asnumpy() * self.factor)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0].asnumpy() * self.factor)


class NoisyProp(ophost.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Noisy()


class Counting(ophost.CustomOp):
    """Multiplies by the number of training calls so far."""

    def forward(self, is_train, req, in_data, out_data, aux):
        aux[0][:] += int(is_train)
        self.assign(out_data[0], req[0], in_data[0] * aux[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * aux[0])


class CountingProp(ophost.CustomOpProp):
    def list_auxiliary_states(self):
        return ["count"]

    def infer_shape(self, in_shape):
        return in_shape, in_shape, [(1,)]

    def create_operator(self, ctx, shapes, dtypes):
        return Counting()


class Positives(ophost.ArrayOp):
    """The positive elements of a vector, and their positions."""

    outputs = ("values", "indices")

    def infer_shape(self, in_shape):
        return in_shape, [(None,), (None,)], []

    def infer_type(self, in_type):
        return in_type, [in_type[0], np.int64], []

    def forward(self, data):
        return data[data > 0], np.flatnonzero(data > 0)

    def backward(self, grad, unused, indices, *, call):
        d_data = call.gradient()
        d_data[indices] = grad
        return d_data


class Ranked(ophost.ArrayOp):
    """A sorted vector. Its hidden output does not fit in 32 bits."""

    hidden_outputs = ("order",)

    def infer_shape(self, in_shape):
        return in_shape, in_shape * 2, []

    def infer_type(self, in_type):
        return in_type, [in_type[0], np.int64], []

    def forward(self, data):
        return np.sort(data), np.argsort(data) + 2**40

    def backward(self, grad, order):
        return grad[np.argsort(order)]
