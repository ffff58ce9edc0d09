"""Replay recorded calls, eagerly and in a graph.

The results are MXNet 1.9.1's or, where that is faulty, those of a float64 NumPy statement of the
operator. Each archive has a JSON `manifest` of its cases, and their arrays as `<id>/in.<input>`,
`head.<k>`, `out.<k>`, `grad.<input>`, `after.<input>` and `care.out.<k>` (false where unspecified).
"""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import ophost
from ophost import autograd, nd, sym


def call(namespace, op, case, operands):
    function = functools.reduce(getattr, op.split("."), namespace)
    if case.get("keywords"):
        return function(**operands, **case["params"])
    return function(*operands.values(), **case["params"])


def eagerly(op, case, inputs, heads):
    wrt = case.get("wrt", [])
    for name in wrt:
        inputs[name].attach_grad()
    with autograd.record() if case.get("train") else autograd.pause():
        result = call(nd, op, case, inputs)
    outputs = result if isinstance(result, list) else [result]
    if wrt:
        autograd.backward(outputs, heads)
    return outputs, {name: inputs[name].grad for name in wrt}


def in_a_graph(op, case, inputs, heads):
    symbol = sym.load_json(call(sym, op, case, {name: sym.var(name) for name in inputs}).tojson())
    deduced = case.get("deduced", [])
    shapes = symbol.infer_shape(**{k: x.shape for k, x in inputs.items() if k not in deduced})
    grads = {name: inputs[name] * 0 + 77 for name in case.get("wrt", [])}
    executor = symbol.bind(ophost.cpu(), inputs, grads, aux_states=inputs)
    outputs = executor.forward(is_train=case.get("train", False))
    assert shapes[0] + shapes[2] == [x.shape for x in inputs.values()]
    assert shapes[1] == [y.shape for y in outputs]
    executor.backward(heads)
    return outputs, grads


def replay(run, op, case, archive):
    def recorded(key):
        return archive[f"{case['id']}/{key}"]

    def upload(key):
        return nd.from_numpy(recorded(key), zero_copy=False)

    inputs = {name: upload(f"in.{name}") for name in case["inputs"]}
    heads = [upload(f"head.{k}") for k in range(case.get("heads", 0))]
    if case.get("refuse"):
        with pytest.raises(ophost.OphostError):
            run(op, case, inputs, heads)
        return
    outputs, grads = run(op, case, inputs, heads)
    found = {f"out.{k}": y for k, y in enumerate(outputs)}
    assert list(found) == [key for key in case["expected"] if key.startswith("out.")]
    found |= {f"grad.{name}": grad for name, grad in grads.items()}
    found |= {f"after.{name}": x for name, x in inputs.items()}
    for key in case["expected"]:
        ours, theirs = found[key].asnumpy(), recorded(key)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), key
        care = recorded(f"care.{key}") if key in case.get("care", []) else ...
        slack = case.get("slack", 0)
        if theirs.dtype.kind == "f" and not (case.get("exact") and key.startswith("out.")):
            slack = case.get("tol", 0) * float(np.abs(theirs[care]).max(initial=0.25))
        errors = np.abs(ours[care].astype(np.float64) - theirs[care])
        assert (errors <= slack).all(), f"{key} of case {case['id']}, {case['params']}"


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("cases").glob("*.npz")), ids=lambda path: path.stem
)
def test_recorded_cases(path):
    with np.load(path) as archive:
        manifest = json.loads(archive["manifest"].tobytes())
        for case in manifest["cases"]:
            for run in [eagerly] if case.get("eager_only") else [eagerly, in_a_graph]:
                replay(run, manifest["op"], case, archive)
