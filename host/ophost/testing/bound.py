"""Compare an operator in a bound graph with its eager call."""

import numpy as np

from ophost.contract.inference import fits
from ophost.graph import compose, inference
from ophost.graph.executor import Executor
from ophost.graph.symbol import Symbol
from ophost.runtime.context import CPU
from ophost.testing.subject import Result, Subject, same_random_numbers, upload

_KEPT = "a graph keeps one CustomOp for all its runs, so forward must reset what it keeps on self"
_PASS = "a graph pass rewrites it wrongly, or forward is not safe in place of its input"


def check_in_graph(subject: Subject, result: Result) -> None:
    if not subject.inputs and not result.outputs[0].size:
        return  # in a graph, a 0 in such an operator's shape is an extent to infer
    names = [f"input{index}" for index in range(len(subject.inputs))]
    variables = [compose.Variable(name) for name in names]
    symbol = compose.apply(subject.operator, variables, {**subject.sample.params, "name": "op"}, "")
    _check_inference(subject, symbol, names, result)
    _check_refinement(subject, result)

    count = subject.plan.arguments
    arrays = upload(subject.inputs)
    dirty = {names[i]: upload([np.ones_like(subject.inputs[i])])[0] for i in subject.varied}
    executor = symbol.bind(CPU, arrays[:count], dirty, "write", arrays[count:])
    for how, cause in (("in a graph", _PASS), ("in a graph's second run", _KEPT)):
        subject.expect_same(how, _run(subject, executor, True), result, cause)
    expected = Result(subject.forward(train=False), [], [])
    subject.expect_same("in a graph's inference", _run(subject, executor, False), expected, _KEPT)


def _run(subject: Subject, executor: Executor, train: bool) -> Result:
    for array, start in zip(executor.arg_arrays + executor.aux_arrays, subject.inputs, strict=True):
        array[:] = start
    with same_random_numbers():
        outputs = executor.forward(is_train=train)
    if train and subject.varied:
        executor.backward(upload(subject.heads(outputs)))
    return Result(
        [output.asnumpy() for output in outputs],
        [None if grad is None else grad.asnumpy() for grad in executor.grad_arrays],
        [state.asnumpy() for state in executor.aux_arrays],
    )


def _check_inference(subject: Subject, symbol: Symbol, names: list[str], result: Result) -> None:
    graph, given = symbol._graph, dict(zip(names, subject.inputs, strict=True))
    dtypes = inference.infer_dtypes(graph, {name: x.dtype for name, x in given.items()})
    is_static = None not in subject.plan.static_specs()
    known = {name: x.shape for name, x in given.items() if is_static}
    shapes = inference.infer_shapes(graph, known, partial=True)
    for name, slot, y in zip(subject.names.outputs, graph.head_slots, result.outputs, strict=False):
        shape, dtype = shapes[slot], dtypes[slot]
        if not fits(y.shape, shape) or (dtype is not None and dtype != y.dtype):
            raise subject.failure(
                f"{name} is {y.dtype}{y.shape}, but a graph infers {dtype}{shape}",
                "infer_shape or infer_type does not answer from its argument alone",
            )


def _check_refinement(subject: Subject, result: Result) -> None:
    """What `refine_shapes` deduces of one input from all the other shapes is true."""
    shapes = [x.shape for x in subject.inputs]
    outputs = [y.shape for y in result.outputs] + [None] * len(subject.names.outputs)
    for index, name in enumerate(subject.names.inputs):
        others = [None if at == index else shape for at, shape in enumerate(shapes)]
        refined = subject.plan.prop.refine_shapes(others, outputs[: len(subject.names.outputs)])
        if refined and not fits(shapes[index], refined[0][index]):
            raise subject.failure(
                f"{name} is {shapes[index]}, but a graph would deduce {refined[0][index]}",
                "refine_shapes is wrong, or `same_shape` is declared and does not hold",
            )
