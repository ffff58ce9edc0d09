"""Module on outputs that do not have one row for each example."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ophost as mx

X = np.float32([[1, 2], [-3, 4], [5, 6], [7, 8]])


@pytest.fixture
def positive_rows(host):
    @mx.register("positive_rows")
    class PositiveRows(mx.ArrayOp):
        def infer_shape(self, in_shape):
            return in_shape, [(None, in_shape[0][1])], []

        def forward(self, data):
            return data[data[:, 0] > 0]

        def backward(self, grad, data):
            result = np.zeros_like(data)
            result[data[:, 0] > 0] = grad
            return result

    return mx.sym.positive_rows(mx.sym.var("data"), name="kept")


def on_two_contexts(symbol):
    module = mx.mod.Module(symbol, label_names=None, context=[mx.cpu(0), mx.cpu(1)])
    module.bind([("data", X.shape)], inputs_need_grad=True)
    module.init_params()
    return module


def input_gradient(symbol, head):
    module = on_two_contexts(symbol)
    module.forward(mx.io.DataBatch([mx.nd.array(X)]))
    module.backward([mx.nd.array(head)])
    return module.get_input_grads()[0].asnumpy()


def test_a_head_gradient_is_split_as_a_data_dependent_output_was(positive_rows):
    found = input_gradient(positive_rows, [[1, 2], [3, 4], [5, 6]])
    assert_array_equal(found, [[1, 2], [0, 0], [3, 4], [5, 6]])


def test_a_context_may_give_no_rows(positive_rows):
    shifted = positive_rows(data=mx.sym.var("data") - 2)
    assert_array_equal(input_gradient(shifted, X[:2]), [[0, 0], [0, 0], *X[:2]])


def test_a_head_gradient_is_split_as_several_rows_for_each_example_were():
    assert_array_equal(input_gradient(mx.sym.reshape(mx.sym.var("data"), (-1,)), X.ravel()), X)


def test_a_head_gradient_with_rows_to_spare_is_refused():
    with pytest.raises(mx.ShapeError, match="should have 4 along axis 0"):
        input_gradient(mx.sym.var("data") * 2, np.ones((5, 2)))


def test_output_shapes_before_the_first_batch(positive_rows):
    assert on_two_contexts(positive_rows).output_shapes == [("kept_output", (0, 2))]
