"""Compare an operator's gradients with finite differences."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ophost.runtime.dtypes import Array
from ophost.testing.subject import Subject, first_difference

_MOST_ELEMENTS, _FEW_ELEMENTS = 200, 24  # of each input; a larger one is sampled
_KINK = "forward has a kink or a jump there. Move the sample off it, or set `skip_gradient`"
# (step, tolerance). Many operators compute in float32 whatever they are given, and need the last.
_FINE, _COARSE = ((1e-6, 1e-5),), ((1e-3, 2e-3), (1e-2, 2e-3))


def check_gradients(subject: Subject, is_derived: bool = False) -> None:
    """A sample that `is_derived` from another is tried at fewer places, and forgiven a kink."""
    if subject.sample.skip_gradient or not subject.varied:
        return
    wide = subject.cast(np.float64)
    subject, attempts = (subject, _COARSE) if wide is None else (wide, _FINE + _COARSE)
    result = subject.train()
    objective = _objective(subject, result.outputs)
    for index in subject.varied:
        computed, name = result.grads[index], subject.names.arguments[index]
        if computed is None or not computed.size:
            continue
        if not computed.any() and ("label" in name or subject.holds_indices(index)):
            continue  # by MXNet's custom, a label's gradient is zero
        count = _FEW_ELEMENTS if is_derived else _MOST_ELEMENTS
        places = np.sort(np.random.default_rng(2).permutation(computed.size)[:count])
        found, mismatches = computed.ravel()[places], []
        slope = functools.partial(_slope, objective, subject.inputs, index)
        for step, tolerance in attempts:
            slopes = np.array([slope(at, step, -step) for at in places])
            where = first_difference(found, slopes, tolerance, floor=1e-3)
            if where is None:
                break
            error = np.nan_to_num(np.abs(found - slopes), nan=np.inf).max()
            mismatches.append((error, where, step, slopes))
        else:
            _, (at,), step, slopes = min(mismatches, key=lambda mismatch: mismatch[0])
            left, right = slope(places[at], 0, -step), slope(places[at], step, 0)
            is_kink = abs(left - right) > abs(found[at] - slopes[at]) * 0.9 > 0
            is_kink = is_kink and abs(left - right) > 0.05 * max(abs(left), abs(right))
            if is_kink and is_derived:
                continue
            element = tuple(map(int, np.unravel_index(places[at], computed.shape)))
            cause = _KINK if is_kink else _cause(subject, index, computed, places, slopes)
            if is_derived and subject.sample.loss:
                cause += "; or else the sample's `loss` assumes its original shape"
            raise subject.failure(
                f"the gradient of {name} is {found[at]:.6g} at {element}, but finite differences "
                f"give {slopes[at]:.6g}",
                cause,
            )


def _cause(subject: Subject, index: int, computed: Array, places: Array, slopes: Array) -> str:
    found = computed.ravel()[places]
    if not np.isfinite(found).all():
        return "backward divides by zero or overflows, or the sample is outside the domain"
    if not found.any():
        return "backward does not write it. If it is meant to be zero, use `non_differentiable`"
    if not slopes.any():
        return "forward does not depend on this input here, or rounds it, or reuses an old result"
    with np.errstate(all="ignore"):
        factor = found @ slopes / (slopes @ slopes)
        if np.isfinite(factor) and not first_difference(found, factor * slopes, 1e-3, 1e-3):
            mistake = "a sign" if abs(factor + 1) < 1e-3 else "a constant or an axis's length"
            return f"{mistake} is wrong in backward: all of it is {factor:.4g} times the true one"
    if subject.plan.is_loss:
        if subject.sample.loss is None:
            return "the output is not itself the loss. Give a Sample whose `loss` is"
    elif np.array_equal(subject.train(head_scale=2).grads[index], computed):  # type: ignore[arg-type]
        return "backward does not multiply by the incoming gradient"
    if computed.ndim > 1:
        swapped = computed.swapaxes(-1, -2).ravel()[places]
        if not first_difference(swapped, slopes, 1e-3, 1e-3):
            return "backward returns it transposed"
    return "the formula in backward is not the derivative of forward"


def _objective(subject: Subject, outputs: list[Array]) -> Callable[[Sequence[Array]], Array]:
    """The terms of the sum whose gradient backward computes."""
    if loss := subject.sample.loss:
        return lambda inputs: np.ravel(loss(*inputs)).astype(np.float64)
    heads = [np.ones(y.shape) for y in outputs] if subject.plan.is_loss else subject.heads(outputs)

    def terms(inputs: Sequence[Array]) -> Array:
        moved = subject.forward(inputs)
        if [y.shape for y in moved] != [head.shape for head in heads]:
            raise subject.failure("a small step changes an output's shape", _KINK)
        pairs = zip(moved, heads, strict=True)
        with np.errstate(invalid="ignore"):
            return np.concatenate([(y.astype(np.float64) * head).ravel() for y, head in pairs])

    return terms


def _slope(
    objective: Callable[[Sequence[Array]], Array],
    inputs: list[Array],
    index: int,
    place: int,
    *shifts: float,
) -> float:
    moved = [*inputs[:index], inputs[index].copy(), *inputs[index + 1 :]]
    flat, points, values = moved[index].reshape(-1), [], []
    for shift in shifts:
        flat[place] = inputs[index].flat[place] + shift
        points.append(float(flat[place]))
        values.append(objective(moved))
    # Terms are subtracted one by one, so those that stay put add no rounding error or NaN.
    changed = (values[0] != values[1]) & ~(np.isnan(values[0]) & np.isnan(values[1]))
    with np.errstate(all="ignore"):
        return float(np.sum(values[0][changed] - values[1][changed]) / (points[0] - points[1]))
