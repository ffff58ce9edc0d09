"""Axes of equal length hide a mix-up between them, so try the sample with some made longer."""

import dataclasses
import itertools
import traceback
from collections.abc import Iterator

import numpy as np

from ophost.errors import ContractError
from ophost.runtime.dtypes import Array
from ophost.testing.crashes import explained
from ophost.testing.gradient import check_gradients
from ophost.testing.subject import Subject

Axis = tuple[int, int]  # an input, and one of its axes
_MOST_TRIES, _MOST_VARIANTS = 64, 4


def check_lopsided(subject: Subject) -> None:
    by_length: dict[int, list[Axis]] = {}
    for index, values in enumerate(subject.inputs):
        for axis, length in enumerate(values.shape):
            by_length.setdefault(length, []).append((index, axis))
    groups = [axes for length, axes in by_length.items() if length > 1 and len(axes) > 1]
    variants = (variant for axes in groups for variant in _variants(subject, axes))
    for variant in itertools.islice(variants, _MOST_VARIANTS):
        with explained(subject.operator.name, variant.sample):
            variant.train()
            check_gradients(variant, is_derived=True)


def _variants(subject: Subject, axes: list[Axis]) -> Iterator[Subject]:
    """One for each smallest set of these equal axes that can grow without the others."""
    subsets = (s for size in range(1, len(axes)) for s in itertools.combinations(axes, size))
    grown: set[Axis] = set()
    misfits = []
    for subset in itertools.islice(subsets, _MOST_TRIES):
        if not grown.isdisjoint(subset):
            continue
        inputs = list(subject.inputs)
        for index, axis in subset:
            is_smooth = index in subject.varied and not subject.holds_indices(index)
            inputs[index] = _longer(inputs[index], axis, is_smooth)
        shapes = ", ".join(str(x.shape) for x in inputs)
        name = f"{subject.sample.name}, made not square: {shapes}"
        variant = None
        try:
            sample = dataclasses.replace(subject.sample, name=name, inputs=inputs)
            variant = Subject(subject.operator, sample)
            if not _is_finite(variant):
                continue
        except Exception as error:  # the operator may need these axes to be equal
            if variant and _contradicts_inference(error):
                misfits.append(variant)
            continue
        grown.update(subset)
        yield variant
    if not grown:
        yield from misfits[:1]


def _is_finite(subject: Subject) -> bool:
    with np.errstate(all="ignore"):
        loss = [subject.sample.loss(*subject.inputs)] if subject.sample.loss else []
        return all(np.isfinite(values).all() for values in (*subject.forward(), *loss))


def _contradicts_inference(error: Exception) -> bool:
    """Whether forward got as far as a result, which then had another shape than was inferred."""
    functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    return isinstance(error, ContractError) or "_assign" in functions


def _longer(values: Array, axis: int, is_smooth: bool) -> Array:
    """With one more slice. It lies between two others, and so in the operator's domain."""
    extra = values.take([0], axis)
    if is_smooth:
        weights = np.random.default_rng(axis).uniform(0.1, 0.4, extra.shape)
        with np.errstate(all="ignore"):
            extra = (extra + weights * (values.take([-1], axis) - extra)).astype(values.dtype)
    return np.concatenate([values, extra], axis)
