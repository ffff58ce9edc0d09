"""Bilinear sampling, one axis at a time: from a coordinate to its two neighbouring pixels.

A sample of a plane is the sum over the four pairs of a y and an x neighbour of
`pixel * y_weight * x_weight`. Its derivative by y is the same sum with `y_slope` for `y_weight`.

The functions differ only in their border rule. Each takes any float coordinate, NaN included, and
an extent of at least 1. They use no arrays, so numba can compile them for any target.
"""

from typing import Any, NamedTuple

import numpy as np

from ophost import kernel


class Neighbours(NamedTuple):
    """Weights and slopes have the coordinate's type. On a pixel, the slope is that to its right."""

    #: If false, the weights and slopes are 0. Skip such a sample: 0 times a NaN pixel is not 0.
    inside: bool
    #: Always valid indices, with `low <= high <= low + 1`.
    low: int
    high: int
    low_weight: Any
    high_weight: Any
    low_slope: Any
    high_slope: Any


@kernel(inline=True)
def clamped_neighbours(coordinate: Any, extent: int, inside: bool = True) -> Neighbours:
    """A coordinate beyond the first or last pixel reads that pixel, if it counts as `inside`."""
    real = type(coordinate)
    zero, one, last = real(0), real(1), real(extent - 1)
    position = min(coordinate, last) if coordinate > zero else zero  # NaN becomes 0
    low = min(int(position), extent - 1)  # float32 may round a long extent up
    fraction = position - real(low) if inside else zero
    slope = one if inside & (coordinate >= zero) & (coordinate < last) else zero
    low_weight = one - fraction if inside else zero
    return Neighbours(inside, low, min(low + 1, extent - 1), low_weight, fraction, -slope, slope)


@kernel(inline=True)
def roi_align_neighbours(coordinate: Any, extent: int) -> Any:
    """ROIAlign's rule: clamped within `[-1, extent]`."""
    return clamped_neighbours(coordinate, extent, (coordinate >= -1) & (coordinate <= extent))


@kernel(inline=True)
def half_pixel_neighbours(coordinate: Any, extent: int) -> Any:
    """DeformablePSROIPooling's rule: clamped within `[-0.5, extent - 0.5]`."""
    inside = (coordinate >= -0.5) & (coordinate <= extent - 0.5)
    return clamped_neighbours(coordinate, extent, inside)


@kernel(inline=True)
def half_open_neighbours(coordinate: Any, extent: int) -> Any:
    """DeformableConvolution's rule: clamped within `[0, extent)`."""
    real = type(coordinate)
    inside = (coordinate >= real(0)) & (coordinate < real(extent))
    return clamped_neighbours(coordinate, extent, inside)


@kernel(inline=True)
def zero_padded_neighbours(coordinate: Any, extent: int) -> Neighbours:
    """ModulatedDeformableConvolution's and BilinearSampler's rule: pixels outside are 0.

    A neighbour that lies outside has no weight or slope, and takes the other's index.
    """
    real = type(coordinate)
    zero, one = real(0), real(1)
    inside = (coordinate > -one) & (coordinate < real(extent))
    position = coordinate if inside else zero
    floor = np.floor(position)
    low, fraction = min(int(floor), extent - 1), position - floor
    has_low, has_high = inside & (low >= 0), inside & (low + 1 < extent)
    return Neighbours(
        inside,
        max(low, 0),
        min(low + 1, extent - 1),
        one - fraction if has_low else zero,
        fraction if has_high else zero,
        -one if has_low else zero,
        one if has_high else zero,
    )
