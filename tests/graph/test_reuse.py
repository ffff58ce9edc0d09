"""What graphs remember between calls, and the memory that they reuse, must not change results."""

import copy
import pickle

import numpy as np
import pytest

import ophost as mx
from ophost import ArrayOp, CustomOp, CustomOpProp, cpu, nd, register, sym


def test_equal_nodes_are_asked_once_for_each_shape(host):
    asked = []

    @register("grown")
    class Grown(ArrayOp):
        def infer_shape(self, in_shape):
            asked.append(in_shape[0])
            return in_shape, [(min(in_shape[0][0] + 1, 4),)], []

    net = sym.Variable("data")
    for _ in range(6):
        net = sym.grown(net)
    net.infer_shape(data=(2,))[1].clear()
    assert net.infer_shape(data=(2,)) == ([(2,)], [(4,)], [])
    assert asked == [(2,), (3,), (4,)]


def test_inference_sees_an_attribute_set_through_another_symbol():
    data = sym.Variable("data", shape=(2, 3))
    net = sym.Flatten(data)
    assert net.infer_shape()[1] == [(2, 3)]
    data._set_attr(__shape__="(4, 5)")
    assert net.infer_shape()[1] == [(4, 5)]


def test_has_operator():
    net = sym.relu(sym.Variable("data"))
    assert net.has_operator(int, type(net.node.prop))
    assert not net.has_operator(type(sym.Flatten(net).node.prop))


def test_an_operator_in_use_keeps_its_state_through_many_other_shapes(host):
    class Count(CustomOp):
        calls = 0

        def forward(self, is_train, req, in_data, out_data, aux):
            self.calls += 1
            self.assign(out_data[0], req[0], self.calls)

    @register("count")
    class CountProp(CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Count()

    executor = sym.Custom(sym.Variable("data"), op_type="count").simple_bind(cpu(), data=(1,))
    for calls in range(1, 200):
        assert executor.forward(data=nd.ones(1))[0].asscalar() == calls
        executor.forward(data=nd.ones(calls + 1))


def test_a_reshape_takes_over_only_memory_that_nothing_else_reads(host):
    seen = []

    @register("located")
    class Located(ArrayOp):
        def forward(self, data):
            result = -data
            seen.extend((data.ctypes.data, result.ctypes.data))
            return result

    values, data = np.arange(6, dtype=np.float32).reshape(1, 2, 3), sym.Variable("data")
    (output,) = sym.located(sym.Flatten(sym.located(data))).eval(data=nd.array(values))
    assert seen[1] == seen[2]
    assert output.asnumpy().tolist() == [[0, 1, 2, 3, 4, 5]]

    array, negated = nd.array(values), sym.located(data)
    heads = [sym.relu(sym.Flatten(negated)), negated, sym.Flatten(data)]
    outputs = sym.Group(heads).eval(data=array)
    outputs[2][:] = 9
    np.testing.assert_array_equal(outputs[1].asnumpy(), -values)
    np.testing.assert_array_equal(array.asnumpy(), values)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_module_predicts_with_weights_of_its_own(clone):
    dense = sym.FullyConnected(sym.Variable("data"), num_hidden=2, no_bias=True, name="fc")
    module = clone(mx.mod.Module(dense, label_names=None))
    module.bind([("data", (1, 3))])
    module.init_params(mx.init.One())
    module.init_optimizer()
    other = clone(module)
    module.set_params({"fc_weight": nd.zeros((2, 3))}, {})
    other.forward(mx.io.DataBatch([nd.array([[1, 2, 3]])]))
    assert other.get_outputs()[0].asnumpy().tolist() == [[6, 6]]
    assert other.for_training and not other.optimizer_initialized
