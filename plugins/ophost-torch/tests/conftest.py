"""A host for each test, with the operators that the built-ins have no example of."""

import numpy as np
import pytest
import torch

import ophost


class Square(ophost.ArrayOp):
    def forward(self, data):
        return data * data

    def backward(self, grad, data):
        return 2 * data * grad


class Cube(ophost.ArrayOp):
    """Its backward reads neither its input nor its output."""

    hidden_outputs = ("slope",)

    def forward(self, data):
        return data**3, 3 * data**2

    def backward(self, grad, slope):
        return grad * slope


class Positives(ophost.ArrayOp):
    """The positive values, and their indices."""

    outputs = ("values", "indices")
    hidden_outputs = ("places",)

    def infer_shape(self, in_shape):
        return in_shape, [(None,)] * 3, []

    def infer_type(self, in_type):
        return in_type, [in_type[0], "int64", "int64"], []

    def forward(self, data):
        places = np.flatnonzero(data > 0)
        return data[places], places, places

    def backward(self, grad, _, places, *, call):
        result = call.gradient()
        result[places] = grad
        return result


class _Noisy(ophost.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        aux[0][:] = aux[0].asnumpy() + is_train
        self.factor = (1 + np.random.rand(*in_data[0].shape)) * aux[0].asnumpy()
        self.assign(out_data[0], req[0], in_data[0].asnumpy() * self.factor)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0].asnumpy() * self.factor)


class Noisy(ophost.CustomOpProp):
    """Scales by noise and by a count of its calls, and keeps the factor on `self`."""

    def list_auxiliary_states(self):
        return ["count"]

    def infer_shape(self, in_shape):
        return in_shape, in_shape, [(1,)]

    def create_operator(self, ctx, shapes, dtypes):
        return _Noisy()


@pytest.fixture(autouse=True)
def host():
    torch.manual_seed(0)
    torch.compiler.reset()
    with ophost.Host() as fresh:
        for name, cls in {"sq": Square, "cube": Cube, "positives": Positives}.items():
            fresh.register(name, cls)
        fresh.register("noisy", Noisy)

        @ophost.composite
        def exp_of_double(data):
            return ophost.nd.exp(data * 2)

        yield fresh
