"""Every ophost operator as a JAX function: `ops` mirrors `ophost.nd`."""

from ophost_jax import ops
from ophost_jax.padding import Padded

__all__ = ["Padded", "ops"]
