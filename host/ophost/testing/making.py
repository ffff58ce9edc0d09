"""Make a sample from shapes and parameters, for an operator that brings none."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ophost.contract.sample import Sample
from ophost.errors import InputError, ShapeError
from ophost.graph import compose, inference
from ophost.graph.node import Operation
from ophost.registry.host import current_host
from ophost.runtime.dtypes import Array, DType, Shape, as_dtype
from ophost.testing.subject import Subject, is_index_name

# Tried in turn, until the results are finite.
_DOMAINS = ((-2.0, 2.0), (0.1, 0.9), (1.1, 2.0))
_LOSSES: tuple[Callable[[Array, Array], Array], ...] = (
    lambda y, label: y,
    lambda y, label: -np.log(np.take_along_axis(y, label.astype(int)[:, None], 1)),
    lambda y, label: -np.log(np.where(label.reshape(y.shape) > 0, y, 1 - y)),
    lambda y, label: (y - label.reshape(y.shape)) ** 2 / 2,
    lambda y, label: (y - label.reshape(y.shape)) ** 2,
    lambda y, label: np.abs(y - label.reshape(y.shape)),
)
_AVERAGED_AXES = (slice(0), slice(1), slice(None), slice(1, None))


def make_sample(
    op: str,
    *shapes: Shape,
    named: Mapping[str, Shape] | None = None,
    params: Mapping[str, Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
) -> Sample:
    """A sample of random values, for inputs of these shapes, by position or `named`.

    The other inputs' shapes are inferred. One with a name like `label`, `indices` or `mask`, or
    with an integer dtype, gets small whole numbers.
    """
    operator, params = current_host()._resolve_op_type(op), dict(params or {})
    given = {f"input{index}": shape for index, shape in enumerate(shapes)} | dict(named or {})
    variables = [compose.Variable(name) for name in given]
    by_name = dict(zip(named or (), variables[len(shapes) :], strict=True))
    symbol = compose.apply(operator, variables[: len(shapes)], params | by_name, op)
    graph = symbol._graph
    node, inferred = graph.operations[0], inference.infer_shapes(graph, given)
    layout = {n: inferred[s] for n, s in zip(node.names.inputs, graph.inputs[node], strict=True)}
    if unknown := [name for name, shape in layout.items() if not inference.is_complete(shape)]:
        raise ShapeError(f"{op}: the shape of {', '.join(unknown)} cannot be inferred. Give it.")
    fixed = {name: as_dtype(dtype) for name, dtype in (dtypes or {}).items()}
    if unknown := sorted(fixed.keys() - layout.keys()):
        raise InputError(f"{op} has no input {unknown[0]!r}. It takes {', '.join(layout)}.")

    title = ", ".join(f"{name}={shape}" for name, shape in layout.items()) or "no inputs"
    candidates = []
    for real, whole, domain in itertools.product(("f8", "f4"), (None, "i8", "i4"), _DOMAINS):
        kinds = {n: np.dtype((is_index_name(n) and whole) or real) for n in layout} | fixed
        sample = Sample(title, _inputs(node, layout, kinds, domain), params)
        candidates.append(sample)
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            subject = Subject(operator, sample)
            if all(np.isfinite(output).all() for output in subject.forward()):
                return _with_loss(subject) if subject.plan.is_loss else sample
    return candidates[0]  # check_op then says what is wrong with it


def _inputs(
    node: Operation,
    shapes: Mapping[str, Any],
    dtypes: Mapping[str, DType],
    domain: tuple[float, float],
) -> list[Array]:
    rng = np.random.default_rng(0)
    real = [s for n, s in shapes.items() if not is_index_name(n) and dtypes[n].kind == "f"]
    inputs = []
    for name, shape in shapes.items():
        values: Array
        if is_index_name(name) or dtypes[name].kind != "f":
            # A class counts along any axis but the batch's. Flags are as many as the data.
            skip = "label" in name or "target" in name
            limit = min((n for each in real for n in each[skip:]), default=2)
            limit = 2 if shape in real or "mask" in name else max(limit, 1)
            values = rng.permutation(np.prod(shape)).reshape(shape) % limit + ("len" in name)
        else:  # a state may be a variance
            values = rng.uniform(*((0.5, 1.5) if name in node.names.states else domain), shape)
        inputs.append(values.astype(dtypes[name]))
    return inputs


def _with_loss(subject: Subject) -> Sample:
    """The sample with the usual loss, summed or averaged, whose slope is nearest to backward's."""
    with contextlib.suppress(Exception):
        gradient = subject.train().grads[0]
        data, rest = subject.inputs[0], subject.inputs[1:]
        step = (1e-3 * np.sign(gradient)).astype(data.dtype)  # type: ignore[arg-type]
        expected, errors = 2 * np.sum(gradient * step), {}
        for formula, averaged in itertools.product(_LOSSES, _AVERAGED_AXES):
            loss = functools.partial(_loss, subject, formula, averaged)
            with contextlib.suppress(Exception):
                rise = np.sum(loss(data + step, *rest) - loss(data - step, *rest))
                errors[loss] = np.nan_to_num(abs(rise / expected - 1), nan=np.inf)
        nearest = min(errors, key=errors.__getitem__)
        if errors[nearest] < 0.05:
            return dataclasses.replace(subject.sample, loss=nearest)
    return subject.sample


def _loss(
    subject: Subject, formula: Callable[[Array, Array], Array], averaged: slice, *inputs: Array
) -> Array:
    label, count = inputs[subject.plan.arguments - 1], math.prod(inputs[0].shape[averaged])
    return formula(subject.forward(inputs)[0].astype(np.float64), label) / count
