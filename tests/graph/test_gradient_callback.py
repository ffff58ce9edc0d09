import numpy as np

import ophost
from ophost import nd, sym
from support import classic, listed, square_backward, square_forward


def test_a_gradient_is_announced_complete_before_earlier_layers_run():
    events = []

    def backward(self, *args, **keywords):
        events.append("first layer")
        square_backward(self, *args, **keywords)

    classic("noting_square", square_forward, backward)
    x, shared, last, unused = map(sym.Variable, ("x", "shared", "last", "unused"))
    hidden = sym.Custom(x * shared, op_type="noting_square") * shared
    net = hidden * last + sym.BlockGrad(unused)
    values = {"x": 2, "shared": 3, "last": 5, "unused": 7}
    arrays = {name: nd.array([value]) for name, value in values.items()}
    executor = net.bind(ophost.cpu(), arrays, {name: nd.ones(1) for name in values})
    executor.set_gradient_callback(lambda n: events.append((n, *listed(executor.grad_dict[n]))))
    executor.forward(is_train=True)
    executor.backward()
    assert events == [("unused", 0), ("last", 108), "first layer", ("x", 540), ("shared", 540)]


def test_a_head_gradient_may_be_an_array_that_is_written_early():
    a, b = sym.Variable("a"), sym.Variable("b")
    executor = sym.Group([a * 2, b * 3]).simple_bind(ophost.cpu(), a=(1,), b=(1,))
    executor.set_gradient_callback(lambda name: None)
    executor.grad_dict["a"][:], executor.grad_dict["b"][:] = 10, 1
    executor.forward(is_train=True)
    executor.backward(executor.grad_arrays[::-1])
    assert np.ravel([listed(grad) for grad in executor.grad_arrays]).tolist() == [2, 30]
