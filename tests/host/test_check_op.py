"""check_op passes right operators, and catches each kind of wrong one."""

import itertools

import numpy as np
import pytest

import ophost
from ophost import ArrayOp, Kernel
from ophost.testing import BroadcastWarning, CheckError, Sample, check_op
from support import classic, square_backward, square_forward

pytestmark = pytest.mark.usefixtures("host")
MATRIX = Sample("matrix", [np.random.default_rng(0).uniform(1, 2, (3, 5))])


class Square(ArrayOp):
    def forward(self, data):
        return data * data

    def backward(self, grad, data):
        return 2 * grad * data


def test_right_operators_pass():
    def in_float32(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], ophost.nd.array(in_data[0].asnumpy()) ** 2)

    check_op(Square, MATRIX)
    check_op(classic("sq", square_forward, square_backward), MATRIX)
    check_op(classic("narrow", in_float32, square_backward), MATRIX)
    check_op(ophost.composite("cube")(lambda data: data * data * data), MATRIX)


def test_nothing_to_check_is_no_pass():
    with pytest.raises(CheckError, match="nothing was checked"):
        check_op(Square)


def half_written(self, data, *, call):
    out = call.output()
    out[:2] = data[:2] ** 2
    return out


def half_written_gradient(self, grad, data, *, call):
    out = call.gradient()
    out += 2 * grad * data
    return out


def not_safe_in_place(self, data, *, call):
    out = call.output()
    out[:] = 1
    out *= data * data
    return out


CALLS = itertools.count()
WRONG = {
    "finite differences give": {"backward": lambda self, grad, data: 2.02 * grad * data},
    "gradient of data is .* but finite": {"backward": lambda self, grad, data: 2 * data},
    "defines no backward": {"backward": ArrayOp.backward},
    "inferred dtype": {"infer_type": lambda self, types: (types, [np.int32], [])},
    "inferred shape": {"infer_shape": lambda self, shapes: (shapes, [shapes[0][::-1]], [])},
    "inferred dtype float32": {"forward": lambda self, data: data * data * np.float64(1)},
    r"output is not written at \(2, 0\)": {"forward": half_written, "writes_everything": True},
    "gradient of data is not written": {
        "backward": half_written_gradient,
        "writes_everything": True,
    },
    "in place of data": {
        "forward": not_safe_in_place,
        "writes_everything": True,
        "inplace": (("data", "output"),),
    },
    "on a second call": {"forward": lambda self, data: data * data + next(CALLS)},
    "read-only": {"forward": lambda self, data: np.square(data, out=data)},
    "empty inputs": {"forward": lambda self, data: data * data + 0 * data.max()},
    "when not recorded": {"forward": lambda self, x, *, call: x * x * call.will_backward},
    "in float32": {"forward": lambda self, data: data * data + (data.dtype == "float32")},
}


@pytest.mark.parametrize("complaint", WRONG)
def test_wrong_array_ops_are_caught(complaint):
    with pytest.raises(CheckError, match=f"Wrong, sample 'matrix': .*{complaint}"):
        check_op(type("Wrong", (Square,), WRONG[complaint]), MATRIX)


def test_wrong_classic_operators_are_caught():
    undeclared = {"declare_backward_dependency": lambda self, grads, inputs, outputs: grads}
    for prop, complaint in (
        (classic("a", lambda *args: None, square_backward), "output is not written"),
        (classic("b", square_forward, lambda *args: None), "backward does not write it"),
        (classic("c", square_forward, square_backward, **undeclared), "did not declare"),
    ):
        with pytest.raises(CheckError, match=complaint):
            check_op(prop, MATRIX)


def test_a_broadcast_into_an_output_is_warned_of():
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], np.arange(5))

    with pytest.warns(BroadcastWarning, match=r"\(5,\)"):
        check_op(classic("rows", forward, non_differentiable=("data",)), MATRIX)


def test_a_kernel_that_disagrees_is_caught_even_if_it_would_not_be_chosen(host):
    host.register("square", Square)
    host.register(Kernel("square", lambda op, data: data * data * 1.01, priority=-1))
    with pytest.raises(CheckError, match="with the kernel"):
        check_op("square", MATRIX)


def test_a_refusal_must_happen():
    with pytest.raises(CheckError, match="should be refused with ShapeError"):
        check_op(Square, Sample("fine", [np.ones(2)], raises=ophost.ShapeError))


def test_only_refusals_is_no_pass():
    refused = Sample("bad", [np.ones(2)], {"nothing": 1}, raises=ophost.ParameterError)
    with pytest.raises(CheckError, match="nothing was checked"):
        check_op(type("Picky", (Square,), {"samples": staticmethod(lambda rng: [refused])}))


def test_an_operator_that_needs_a_square_passes():
    class Inverse(ArrayOp):
        def forward(self, data):
            if len(set(data.shape)) > 1:
                raise ophost.ShapeError("data should be square")
            return np.linalg.inv(data.astype(np.float64)).astype(data.dtype)

        def backward(self, grad, output):
            return -output.T @ grad @ output.T

    check_op(Inverse, Sample("square", [MATRIX.inputs[0][:, :3] + 4 * np.eye(3)]))


def test_axes_that_must_match_grow_together():
    class Product(ArrayOp):
        arguments = ("lhs", "rhs")

        def infer_shape(self, shapes):
            return shapes, [(shapes[0][0], shapes[1][1])], []

        def forward(self, lhs, rhs):
            return lhs @ rhs / len(rhs)

        def backward(self, grad, lhs, rhs):
            return grad @ rhs.T / len(rhs), lhs.T @ grad / len(lhs)

    with pytest.raises(CheckError, match=r"not square.*the gradient of rhs"):
        check_op(Product, Sample("square", np.random.default_rng(0).normal(size=(2, 3, 3))))


def test_a_kink_is_named_as_the_cause():
    members = {"forward": lambda s, x: np.abs(x), "backward": lambda s, grad, data: grad}
    with pytest.raises(CheckError, match="a kink"):
        check_op(type("Abs", (ArrayOp,), members), Sample("zero", [np.zeros(2)]))


def test_a_parameter_kept_on_the_class_is_caught():
    def remember(self, power):
        type(self).power = float(power)

    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0].asnumpy() ** prop.power)

    def samples(rng):
        return [Sample(str(power), MATRIX.inputs, {"power": power}) for power in (2, 3)]

    members = {"__init__": remember, "samples": samples, "non_differentiable": ("data",)}
    prop = classic("power", forward, **members)
    with pytest.raises(CheckError, match="after the other samples"):
        check_op("power")


def test_a_graph_pass_that_changes_the_result_is_caught(host):
    host.register("square", Square)
    host.register(ophost.Pass("wrong", lambda symbol, is_train: symbol * 2))
    with pytest.raises(CheckError, match=r"(?s)in a graph, output.*graph pass"):
        check_op("square", MATRIX)
