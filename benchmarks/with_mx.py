"""The rows for ophost and for MXNet, which take the same code."""

import functools
import importlib

import numpy as np

import described
import networks
from rows import CHAIN, head_gradient
from with_numpy import gelu

_NO_CPU_KERNEL_IN_MXNET = ("fft", "count_sketch", "gelu")


@functools.cache
def load_library(library):
    mx = importlib.import_module(library.lower())

    class Double(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0].asnumpy() * 2)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_grad[0].asnumpy() * 2)

    @mx.operator.register("double")
    class DoubleProp(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Double()

    if library == "ophost":
        mx.elementwise(gelu)
    return mx


def _chain(namespace, x):
    for _ in range(CHAIN):
        x = namespace.Custom(x, op_type="double")
    return x


def comparable(row, arrays):
    """Leave out what is unspecified, or what MXNet is known to get wrong."""
    if row.op == "box_nms":
        return [arrays[0][:, 1][arrays[0][:, 1] > 0]]
    if row.op == "MultiBoxDetection":
        return [arrays[0][arrays[0][..., 0] >= 0]]
    return arrays[:1] if row.op.startswith("quantize") else arrays


def bound_network(mx, row, folder):
    symbol = getattr(networks, row.params["name"])(mx, classes=None)
    described.write(folder, row, symbol)
    arrays = {name: mx.nd.array(x) for name, x in described.read(folder, row)[1].items()}
    arguments = {name: arrays.pop(name) for name in symbol.list_arguments()}
    grads = {n: mx.nd.zeros(x.shape) for n, x in arguments.items() if row.wrt and n != "data"}
    request = {name: "write" if name in grads else "null" for name in arguments}
    return symbol.bind(mx.cpu(), arguments, grads or None, request, arrays)


def _network(mx, row, folder):
    executor = bound_network(mx, row, folder)
    head = mx.nd.array(head_gradient(executor.outputs[0].shape))

    def run():
        outputs = executor.forward(is_train=bool(row.wrt))
        if row.wrt:
            executor.backward([head])
            outputs = [*outputs, executor.grad_dict[described.COMPARED]]
        mx.nd.waitall()
        return outputs

    return run, lambda outputs: [x.asnumpy() for x in outputs]


def forms(row, library, folder):
    if library == "MXNet" and row.op in _NO_CPU_KERNEL_IN_MXNET:
        return
    mx = load_library(library)
    if row.op == "network":
        yield library, *_network(mx, row, folder)
        return
    inputs = [mx.nd.array(x, dtype=x.dtype) for x in row.inputs()]
    params, wrt = row.params, [inputs[index] for index in row.wrt]
    if row.group == "calls":
        op = functools.partial(_chain, mx.nd)
    else:
        op = getattr(mx.nd.contrib, row.op, None) or getattr(mx.nd, row.op)

    def forward():
        return op(*inputs, **params)

    def train():
        with mx.autograd.record():
            output = op(*inputs, **params)
        output.backward(head)
        return output

    def train_bound():
        outputs = executor.forward(is_train=True)
        executor.backward([head])
        return outputs

    for array in wrt:
        array.attach_grad()
    head = mx.nd.array(head_gradient(forward().shape)) if wrt else None
    run = train if wrt else forward
    if row.op == "bound graph":
        executor = _chain(mx.sym, mx.sym.Variable("x")).bind(mx.cpu(), inputs, [wrt[0].grad])
        run = train_bound

    def run_and_wait():
        result = run()
        mx.nd.waitall()
        return result

    def to_arrays(result):
        outputs = result if isinstance(result, list) else [result]
        arrays = [np.array(x.asnumpy()) for x in (*outputs, *(array.grad for array in wrt))]
        return comparable(row, arrays)

    yield library, run_and_wait if library == "MXNet" else run, to_arrays
