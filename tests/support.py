"""What several test modules share."""

import os
import subprocess
import sys
import textwrap

import ophost
from ophost import autograd, nd


def classic(name, forward, backward=None, **prop_members):
    """Register a CustomOpProp whose CustomOp has these methods."""
    methods = {"forward": forward} | ({"backward": backward} if backward else {})
    op = type("Op", (ophost.CustomOp,), methods)
    members = {"create_operator": lambda self, ctx, shapes, dtypes: op(), **prop_members}
    return ophost.register(name)(type("Prop", (ophost.CustomOpProp,), members))


def square_forward(self, is_train, req, in_data, out_data, aux):
    self.assign(out_data[0], req[0], in_data[0].asnumpy() ** 2)


def square_backward(self, req, out_grad, in_data, out_data, in_grad, aux):
    self.assign(in_grad[0], req[0], 2 * in_data[0].asnumpy() * out_grad[0].asnumpy())


def variable(values, grad_req="write", dtype=None):
    array = nd.array(values, dtype=dtype)
    array.attach_grad(grad_req)
    return array


def gradient_of(function, values):
    x = variable(values)
    with autograd.record():
        y = function(x)
    y.backward()
    return listed(x.grad)


def listed(array):
    return array.asnumpy().tolist()


def run_python(code, cwd=None, **environment):
    """The output of a script in a new process, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
