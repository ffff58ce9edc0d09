"""One call of an operator on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ophost import ParameterError
from ophost.bridge import arrange
from ophost_jax.arrays import as_input
from ophost_jax.gradient import apply
from ophost_jax.padding import Padded, bounds_of
from ophost_jax.passes import passes_for
from ophost_jax.randomness import seed_words


def call(op_name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """What `nd.<op_name>` would return; if the operator has states, that and their new values."""
    is_train = keywords.pop("is_train", None)
    rng_key, bound = keywords.pop("rng_key", None), keywords.pop("bound", None)
    recipe, given = arrange(op_name, args, keywords, (jax.Array, np.ndarray))
    name = recipe.name
    if not isinstance(is_train, bool | np.bool_ | None):
        raise ParameterError(
            f"{name}: is_train should be True or False, but is {is_train!r}. "
            "Under jit, list it in static_argnames."
        )
    inputs = [as_input(x, f"{name}: input {number}") for number, x in enumerate(given, 1)]
    prepared = recipe.prepare(tuple((x.shape, x.dtype) for x in inputs))
    bounds = bounds_of(prepared, bound)
    passes = passes_for(prepared, bool(is_train), bounds)
    outputs, extents, states, _ = apply(passes, seed_words(name, rng_key), inputs)

    for (index, _), true_shape in zip(bounds, extents, strict=True):
        outputs[index] = Padded(outputs[index], true_shape)
    result = outputs[0] if len(outputs) == 1 else outputs
    if not states:
        return result
    # A state keeps its dtype, as a loop's carry must.
    pairs = zip(states, given[prepared.arguments :], strict=True)
    return result, tuple(
        new.astype(old.dtype) if old.dtype == jnp.bfloat16 else new for new, old in pairs
    )
