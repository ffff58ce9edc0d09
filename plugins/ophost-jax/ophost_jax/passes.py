"""An operator's forward and backward as pure functions of NumPy arrays, with their layouts."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from ophost import Array, ShapeError
from ophost.bridge import Prepared, checksum
from ophost_jax.arrays import jax_dtype
from ophost_jax.padding import Bounds, corner, is_static, padded
from ophost_jax.randomness import run_without_key, seed_of

Wanted = tuple[bool, ...]  # for each input, whether its gradient is; empty if no backward follows


class Results(NamedTuple):
    """What forward gives: arrays, or their layouts."""

    outputs: list[Any]  # the visible ones
    extents: list[Any]  # the true shape of each padded output
    states: list[Any]
    extras: list[Any]  # for backward: the hidden outputs that it needs, or a replay's checksum


class Saved(NamedTuple):
    """What backward gets from forward."""

    seed: Any
    arrays: list[Any]  # those that backward needs, or for a replay all the inputs
    extents: list[Any]
    digest: Any  # for a replay


@dataclass(eq=False)
class Passes:
    prepared: Prepared
    is_train: bool
    bounds: Bounds
    #: Backward runs forward again, as JAX cannot carry what it needs from the first run.
    replays: bool
    _draws_nothing: bool = False

    def forward(self, wanted: Wanted, seed: Array | None, inputs: Sequence[Array]) -> Results:
        prepared, run = self.prepared, functools.partial(self._run, wanted, inputs)
        results: Sequence[Array]
        if seed is None and not self._draws_nothing:
            results, self._draws_nothing = run_without_key(prepared.name, run)
        else:
            with self._seeded(seed):
                results = run()
        count = len(inputs) - prepared.arguments
        states, every = list(results[:count]), results[count:]
        outputs, extras = list(every[: prepared.visible]), []
        if wanted and self.replays:
            extras = [np.array(checksum(outputs), np.uint32)]
        elif wanted:
            extras = [every[index] for index in self._needed_hidden()]
        extents = [np.array(outputs[index].shape, np.int32) for index, _ in self.bounds]
        for index, bound in self.bounds:
            what = f"{prepared.name}: {prepared.output_names[index]}"
            outputs[index] = padded(outputs[index], bound, what)
        return Results(outputs, extents, states, extras)

    def _seeded(self, seed: Array | None) -> contextlib.AbstractContextManager[Any]:
        if seed is None:
            return contextlib.nullcontext()
        return self.prepared.seeded(seed_of(seed), self.is_train)

    def _run(self, wanted: Wanted, inputs: Sequence[Array]) -> list[Array]:
        """The new states, then the outputs."""
        own = self._with_own_states(inputs)
        outputs, _ = self.prepared.forward(own, self.is_train, () if self.replays else wanted)
        return own[self.prepared.arguments :] + outputs

    def _with_own_states(self, inputs: Sequence[Array]) -> list[Array]:
        count = self.prepared.arguments
        return [*inputs[:count], *(state.copy() for state in inputs[count:])]

    def _needed_hidden(self) -> list[int]:
        return [index for index in self.prepared.needed_outputs if index >= self.prepared.visible]

    def forward_layout(self, wanted: Wanted) -> Results:
        prepared, bounds = self.prepared, dict(self.bounds)
        shapes = [bounds.get(index, shape) for index, shape in enumerate(prepared.out_shapes)]
        for name, shape in zip(prepared.output_names, shapes[: prepared.visible], strict=False):
            if not is_static(shape):
                raise ShapeError(
                    f"{prepared.name}: the shape of {name} depends on the values, but jit, vmap "
                    "and loops need a fixed one. Declare its largest size with bound=."
                )
        every, extras = _described(shapes, prepared.out_dtypes), []
        if wanted and self.replays:
            extras = _described([()], [np.uint32])
        elif wanted:
            extras = [every[index] for index in self._needed_hidden()]
        extents = _described([(len(b),) for b in bounds.values()], [np.int32] * len(bounds))
        states = _described(prepared.in_shapes, prepared.in_dtypes)[prepared.arguments :]
        return Results(every[: prepared.visible], extents, states, extras)

    def saved(self, seed: Any, inputs: Sequence[Any], results: Results) -> Saved:
        """Of one call's arrays, those that backward takes."""
        if self.replays:
            return Saved(seed, list(inputs), results.extents, results.extras[0])
        prepared = self.prepared
        outputs = results.outputs + [None] * (len(prepared.output_names) - prepared.visible)
        for index, extra in zip(self._needed_hidden(), results.extras, strict=True):
            outputs[index] = extra
        needed = prepared.needed([*inputs[: prepared.arguments], *results.states], outputs)
        return Saved(seed, needed, results.extents, None)

    def backward(self, wanted: Wanted, saved: Saved, out_grads: Sequence[Array]) -> list[Any]:
        """The wanted gradients."""
        prepared, is_train = self.prepared, self.is_train
        pairs = zip(out_grads, prepared.out_dtypes, strict=False)
        grads = [grad.astype(dtype, copy=False) for grad, dtype in pairs]
        for (index, _), extents in zip(self.bounds, saved.extents, strict=True):
            grads[index] = grads[index][corner(extents)]
        if self.replays:
            results = self._replay(wanted, saved, grads)
        else:
            with self._seeded(saved.seed):
                results = prepared.backward(None, grads, saved.arrays, wanted, is_train)
        return list(compress(results, wanted))

    def _replay(self, wanted: Wanted, saved: Saved, grads: list[Array]) -> list[Array | None]:
        prepared, inputs, digest = self.prepared, saved.arrays, int(saved.digest)
        if saved.seed is None:
            # Unseeded if that will do: JAX runs this while the caller draws its next batch.
            own = self._with_own_states(inputs)
            outputs, state = prepared.forward(own, self.is_train, wanted)
            if checksum(outputs[: prepared.visible]) == digest:
                needed = prepared.needed(own, outputs)
                return prepared.backward(state, grads, needed, wanted, self.is_train)
        return prepared.replay(inputs, grads, wanted, self.is_train, seed_of(saved.seed), digest)

    def backward_layout(self, wanted: Wanted) -> list[Any]:
        return list(compress(_described(self.prepared.in_shapes, self.prepared.in_dtypes), wanted))


def _described(shapes: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    pairs = zip(shapes, dtypes, strict=True)
    return [
        jax.ShapeDtypeStruct(shape, jax_dtype(dtype)) if is_static(shape) else None
        for shape, dtype in pairs
    ]


# Cached, so that an operator is watched for random draws only once.
_cached = functools.lru_cache(maxsize=1024)(Passes)


def passes_for(prepared: Prepared, is_train: bool, bounds: Bounds) -> Passes:
    replays = prepared.is_stateful or not all(
        is_static(prepared.out_shapes[index])
        and jax_dtype(prepared.out_dtypes[index]) == prepared.out_dtypes[index]
        for index in prepared.needed_outputs
    )
    return _cached(prepared, is_train, bounds, replays)
