"""JAX may merge, drop or repeat a call, so an operator's random numbers must follow from a key."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ophost import Array, ParameterError
from ophost.bridge import Seeded, checksum

_TRIALS = 6


def seed_words(name: str, rng_key: Any) -> Any:
    """The two uint32 words of the seed that `rng_key=` stands for, or None."""
    if rng_key is None:
        return None
    if isinstance(rng_key, int | np.integer) and not isinstance(rng_key, bool):
        return np.array(divmod(int(rng_key) % 2**64, 2**32), np.uint32)
    found = repr(rng_key)
    if isinstance(rng_key, jax.Array | np.ndarray):
        shape, dtype = rng_key.shape, rng_key.dtype
        is_typed = jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
        if is_typed or (shape == (2,) and dtype == np.uint32):
            return jax.random.bits(rng_key, (2,), jnp.uint32)
        if shape == () and jnp.issubdtype(dtype, jnp.integer):  # an integer that jit has traced
            number = jnp.asarray(rng_key)
            wide = number.astype(np.uint32 if dtype.kind == "u" else np.int32)
            wide = number if dtype.itemsize == 8 else wide
            return jnp.stack([wide >> 16 >> 16, wide]).astype(jnp.uint32)
        found = f"{dtype} of shape {shape}"
    raise ParameterError(
        f"{name}: rng_key should be one key from jax.random.key, or an integer, but is {found}"
    )


def seed_of(words: Array | None) -> int:
    """Without a key any seed will do, but other threads may draw from it, so it is a new one."""
    return secrets.randbits(64) if words is None else int(words[0]) << 32 | int(words[1])


def run_without_key(name: str, run: Callable[[], Sequence[Array]]) -> tuple[Sequence[Array], bool]:
    """The results of `run`, and whether it surely drew nothing. Raises if they are random."""
    digests = set()
    # The streams also move when another thread draws, so only differing results are proof.
    for _ in range(_TRIALS):
        with Seeded(seed_of(None)) as streams:
            results = run()
        if not streams.drew:
            return results, True
        digests.add(checksum(results))
        if len(digests) > 1:
            raise ParameterError(
                f"{name}: it draws random numbers, so needs a key. "
                "Pass rng_key=jax.random.key(seed), with another key for each draw."
            )
    return results, False
