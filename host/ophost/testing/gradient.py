"""Compare an operator's gradients with finite differences."""

from collections.abc import Callable, Sequence

import numpy as np

from ophost.runtime.dtypes import Array
from ophost.testing.subject import Subject, first_difference

_MOST_ELEMENTS = 200  # of each input; a larger one is sampled
# (step, tolerance). Many operators compute in float32 whatever they are given, and need the last.
_FINE, _COARSE = ((1e-6, 1e-5),), ((1e-3, 2e-3), (1e-2, 2e-3))


def check_gradients(subject: Subject) -> None:
    if subject.sample.skip_gradient or not subject.varied:
        return
    wide = subject.cast(np.float64)
    subject, attempts = (subject, _COARSE) if wide is None else (wide, _FINE + _COARSE)
    result = subject.train()
    objective = _objective(subject, result.outputs)
    for index in subject.varied:
        computed = result.grads[index]
        if computed is None or not computed.size:
            continue
        places = np.random.default_rng(2).permutation(computed.size)[:_MOST_ELEMENTS]
        places.sort()
        found, mismatches = computed.ravel()[places], []
        for step, tolerance in attempts:
            slopes = np.array([_slope(objective, subject.inputs, index, at, step) for at in places])
            where = first_difference(found, slopes, tolerance, floor=1e-3)
            if where is None:
                break
            mismatches.append(
                (np.nan_to_num(np.abs(found - slopes), nan=np.inf).max(), where, slopes)
            )
        else:
            _, (at,), slopes = min(mismatches, key=lambda mismatch: mismatch[0])
            element = tuple(map(int, np.unravel_index(places[at], computed.shape)))
            raise subject.failure(
                f"the gradient of {subject.names.arguments[index]} is {found[at]:.6g} at "
                f"{element}, but finite differences give {slopes[at]:.6g}.{_hint(subject, found)}"
            )


def _hint(subject: Subject, found: Array) -> str:
    if subject.plan.is_loss and subject.sample.loss is None:
        return " If the output is not itself the loss, give the sample a `loss`."
    return "" if found.any() else " Does backward write it?"


def _objective(subject: Subject, outputs: list[Array]) -> Callable[[Sequence[Array]], Array]:
    """The terms of the sum whose gradient backward computes."""
    if loss := subject.sample.loss:
        return lambda inputs: np.ravel(loss(*inputs)).astype(np.float64)
    heads = [np.ones(y.shape) for y in outputs] if subject.plan.is_loss else subject.heads(outputs)

    def terms(inputs: Sequence[Array]) -> Array:
        moved = subject.forward(inputs)
        if [y.shape for y in moved] != [head.shape for head in heads]:
            raise subject.failure("a small step changes an output's shape. Set `skip_gradient`.")
        pairs = zip(moved, heads, strict=True)
        with np.errstate(invalid="ignore"):
            return np.concatenate([(y.astype(np.float64) * head).ravel() for y, head in pairs])

    return terms


def _slope(
    objective: Callable[[Sequence[Array]], Array],
    inputs: list[Array],
    index: int,
    place: int,
    step: float,
) -> float:
    moved = [*inputs[:index], inputs[index].copy(), *inputs[index + 1 :]]
    flat, points, values = moved[index].reshape(-1), [], []
    for shift in (step, -step):
        flat[place] = inputs[index].flat[place] + shift
        points.append(float(flat[place]))
        values.append(objective(moved))
    # Terms are subtracted one by one, so those that stay put add no rounding error or NaN.
    changed = (values[0] != values[1]) & ~(np.isnan(values[0]) & np.isnan(values[1]))
    with np.errstate(all="ignore"):
        return float(np.sum(values[0][changed] - values[1][changed]) / (points[0] - points[1]))
