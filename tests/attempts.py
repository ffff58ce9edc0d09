"""Calls of the built-in operators that may be refused, but only by an OphostError."""

import contextlib
import itertools

import numpy as np

import ophost
from ophost import autograd, nd
from ophost.testing import all_samples

HOST = ophost.Host(plugins=["ophost"])


def _accepted_samples():
    """For each operator, the inputs (float32 for float64) and parameters of its calls."""
    found = {}
    with HOST:
        for name, sample in all_samples():
            if not sample.raises:
                inputs = [np.atleast_1d(x) for x in sample.inputs]
                inputs = [x.astype(np.float32) if x.dtype == np.float64 else x for x in inputs]
                found.setdefault(name, []).append((inputs, dict(sample.params)))
    return found


SAMPLES = _accepted_samples()


@contextlib.contextmanager
def refusal_allowed():
    """A ContractError is no refusal: it says that a built-in operator is at fault."""
    try:
        yield
    except ophost.ContractError:
        raise
    except ophost.OphostError:
        pass


def attempt(name, inputs, params, spoil_head=None, stypes=()):
    """Run an operator for inference, then for training, forward and backward."""
    with HOST, refusal_allowed():
        pairs = itertools.zip_longest(inputs, stypes, fillvalue="default")
        arrays = [nd.array(x, dtype=x.dtype).tostype(stype) for x, stype in pairs]
        nd.Custom(*arrays, op_type=name, **params)
        for array in arrays:
            with refusal_allowed():
                array.attach_grad()
        with autograd.record():
            outputs = nd.Custom(*arrays, op_type=name, **params)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        heads = spoil_head and [
            nd.array(spoil_head(np.ones(y.shape, y.dtype)), dtype=y.dtype) for y in outputs
        ]
        autograd.backward(outputs, heads)
