"""An operator's passes as one function that JAX can differentiate, once and in reverse mode."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ophost_jax.arrays import is_traced, varying_like
from ophost_jax.crossing import cross
from ophost_jax.passes import Passes, Results, Saved, Wanted


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Request:
    """Takes the flags to backward among the residuals, where they would become arrays."""

    wanted: Wanted


def apply(passes: Passes, seed: Any, inputs: Sequence[jax.Array]) -> Results:
    """Run the operator. No gradient reaches an input that has none, or passes through a state."""
    if not any(map(is_traced, [seed, *inputs])):
        return _forward(passes, (), seed, inputs)
    pairs = zip(inputs, passes.prepared.differentiable, strict=True)
    inputs = [x if has_gradient else jax.lax.stop_gradient(x) for x, has_gradient in pairs]
    inputs = varying_like(inputs, [seed, inputs])  # so that shards sum a shared input's gradient
    results: Results = _differentiable(passes, seed, inputs)
    return results._replace(states=jax.lax.stop_gradient(results.states))


def _forward(passes: Passes, wanted: Wanted, seed: Any, inputs: Sequence[jax.Array]) -> Results:
    run = functools.partial(passes.forward, wanted)
    return cross(passes.prepared.name, run, lambda: passes.forward_layout(wanted), seed, inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(passes: Passes, seed: Any, inputs: Sequence[jax.Array]) -> Results:
    return _forward(passes, (), seed, inputs)


def _forward_rule(passes: Passes, seed: Any, primals: Sequence[Any]) -> tuple[Results, Any]:
    seed, inputs = None if seed is None else seed.value, [primal.value for primal in primals]
    pairs = zip(primals, passes.prepared.differentiable, strict=True)
    wanted = tuple(primal.perturbed and has_gradient for primal, has_gradient in pairs)
    if not any(wanted):
        return _forward(passes, (), seed, inputs), (_Request(wanted), None)
    results = _forward(passes, wanted, seed, inputs)
    return results._replace(extras=[]), (_Request(wanted), passes.saved(seed, inputs, results))


def _backward_rule(
    passes: Passes, residuals: tuple[_Request, Saved | None], cotangents: Results
) -> tuple[None, list[Any]]:
    (request, saved), incoming = residuals, cotangents.outputs
    wanted = request.wanted
    if saved is None or all(map(_is_zero, incoming)):
        return None, [None] * len(wanted)
    # Backward casts each to its output's dtype, so the smallest will do.
    out_grads = [np.zeros(grad.shape, bool) if _is_zero(grad) else grad for grad in incoming]
    run, name = functools.partial(passes.backward, wanted), passes.prepared.name
    grads = iter(cross(name, run, lambda: passes.backward_layout(wanted), saved, out_grads))
    return None, [next(grads) if is_wanted else None for is_wanted in wanted]


def _is_zero(cotangent: Any) -> bool:
    """Whether the output is unused, or an integer."""
    return isinstance(cotangent, SymbolicZero) or bool(cotangent.dtype == jax.dtypes.float0)


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
