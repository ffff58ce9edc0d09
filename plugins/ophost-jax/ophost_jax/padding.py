"""Static shapes for outputs whose true shapes depend on the values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ophost import Array, ParameterError, Shape, ShapeError
from ophost.bridge import Prepared

Bounds = tuple[tuple[int, Shape], ...]  # the position of each padded output, and its shape


class Padded(NamedTuple):
    """An output padded with zeros to its `bound`, and its true `extents`, one for each axis."""

    values: jax.Array
    extents: jax.Array

    def mask(self) -> jax.Array:
        """True where `values` is not padding. After `vmap`, the mapped axes should lead."""
        shape, rank = self.values.shape, self.extents.shape[-1]
        mask = jnp.ones(shape, bool)
        for axis in range(-rank, 0):
            extent = jnp.expand_dims(self.extents[..., axis], range(-rank, 0))
            mask &= jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis) < extent
        return mask

    def trimmed(self) -> jax.Array:
        """The values of one call without the padding. Not under `jit` or `vmap`."""
        if self.extents.ndim != 1:
            raise ShapeError("a batch of padded outputs has no one shape. Use mask().")
        return self.values[corner(self.extents.tolist())]


def corner(extents: Any) -> tuple[slice, ...]:
    return tuple(map(slice, extents))


def is_static(shape: Any) -> bool:
    return shape is not None and None not in shape


def padded(data: Array, bound: Shape, what: str) -> Array:
    if data.ndim != len(bound) or any(np.greater(data.shape, bound)):
        raise ShapeError(f"{what} should fit the bound {bound}, but is {data.shape}. Raise bound=.")
    result = np.zeros(bound, data.dtype)
    result[corner(data.shape)] = data
    return result


def bounds_of(prepared: Prepared, bound: Any) -> Bounds:
    """What a call's `bound=` means for each output."""
    if bound is None:
        return ()
    names, shapes = prepared.output_names, prepared.out_shapes
    free = {names[i]: i for i in range(prepared.visible) if not is_static(shapes[i])}
    if not free:
        raise ParameterError(f"{prepared.name}: every output has a fixed shape. Remove bound=.")
    by_name = bound if isinstance(bound, Mapping) else dict.fromkeys(free, bound)
    if by_name.keys() != free.keys():
        raise ParameterError(
            f"{prepared.name}: bound should have the keys {list(free)}, but has {list(by_name)}"
        )
    return tuple(
        (index, _filled(shapes[index], by_name[name], f"{prepared.name}: the bound of {name}"))
        for name, index in free.items()
    )


def _filled(pattern: Any, bound: Any, what: str) -> Shape:
    """The whole shape, from a bound that is one already or that is each unknown extent."""
    if pattern is not None and _is_extent(bound):
        return tuple(int(bound) if extent is None else extent for extent in pattern)
    if isinstance(bound, tuple | list) and bound and all(map(_is_extent, bound)):
        expected = [None] * len(bound) if pattern is None else pattern
        if len(expected) == len(bound) and all(
            known in (None, extent) for known, extent in zip(expected, bound, strict=True)
        ):
            return tuple(map(int, bound))
    wanted = "a whole shape" if pattern is None else f"an extent, or a shape like {pattern}"
    raise ParameterError(f"{what} should be {wanted}, but is {bound!r}")


def _is_extent(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 0)
