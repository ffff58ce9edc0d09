"""Turn an operator's row into a function to time, in each library. None if it lacks the row."""

import functools
import importlib

from wide import equivalents
from wide.cases import head_gradient

_numpy_functions = functools.cache(equivalents.of_numpy)
_torch_functions = functools.cache(equivalents.of_torch)


def listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def _with_mx(case, library):
    mx = importlib.import_module(library.lower())
    op = getattr(mx.nd._internal if case.op.startswith("_") else mx.nd.op, case.op, None)
    if op is None and case.op.startswith(("_contrib_", "_linalg_", "_random_")):
        _, namespace, name = case.op.split("_", 2)
        op = getattr(getattr(mx.nd, namespace), name, None)
    if op is None:
        return None
    inputs, params = [mx.nd.array(x, dtype=x.dtype) for x in case.arrays()], case.params
    wait = mx.nd.waitall

    def forward():
        result = op(*inputs, **params)
        wait()
        return result

    if not case.wrt:
        return forward
    wrt, heads = [inputs[index] for index in case.wrt], []
    for x in wrt:
        x.attach_grad()

    def train():
        with mx.autograd.record():
            outputs = listed(op(*inputs, **params))
        if not heads:
            heads.extend(
                mx.nd.array(head_gradient(y.shape, y.dtype), dtype=y.dtype) for y in outputs
            )
        mx.autograd.backward(outputs, heads)
        wait()
        return [*outputs, *(x.grad for x in wrt)]

    return train


def _with_numpy(case):
    op = _numpy_functions().get(case.op)
    return functools.partial(op, *case.arrays(), **case.params) if op and not case.wrt else None


def _with_torch(case):
    import torch

    if case.op not in _torch_functions():
        return None
    inputs = [torch.from_numpy(x) for x in case.arrays()]
    forward = functools.partial(_torch_functions()[case.op], *inputs, **case.params)
    if not case.wrt:
        return forward
    wrt = [inputs[index].requires_grad_() for index in case.wrt]
    first = forward()
    if not first.requires_grad:
        return None
    head = torch.from_numpy(head_gradient(tuple(first.shape), case.dtype)).to(first.dtype)

    def train():
        output = forward()
        return [output, *torch.autograd.grad(output, wrt, head)]

    return train


def prepare(case, library):
    if library == "NumPy":
        return _with_numpy(case)
    return _with_torch(case) if library == "PyTorch" else _with_mx(case, library)
