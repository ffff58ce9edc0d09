"""Scalar functions that turn a region into the rows and columns which its bins read.

Every kind of region pooling is separable: a bin reads some rows by some columns, and a pixel's
weight is its row's times its column's. One axis of one bin is a *run* of such *taps*.

Two tables, `pixels` and `weights`, are shaped (runs, regions, slots). Slot 0 of `pixels` holds the
count of taps, which follow in rising order. The runs of rows come before those of columns.
"""

from typing import Any

import numpy as np

from ophost import Array, kernel

#: A region with a coordinate beyond this is ignored. Arithmetic on the others cannot overflow.
FARTHEST = 1e18


@kernel(inline=True)
def is_usable(rois: Array, region: int, images: int) -> Any:
    """Whether the region names an image and has sane corners. NaN fails every test."""
    usable = (rois[region, 0] > -1) & (rois[region, 0] < images)
    for column in range(1, 5):
        usable &= abs(rois[region, column]) <= FARTHEST
    return usable


@kernel(inline=True)
def shared_run(run: int, bins: tuple[int, int]) -> tuple[int, int]:
    """The axis (0 for y) and the bin along it, where a row or column of bins shares one run."""
    return (0, run) if run < bins[0] else (1, run - bins[0])


@kernel(inline=True)
def corners(rois: Array, region: int, axis: int) -> tuple[Any, Any]:
    return rois[region, 2 - axis], rois[region, 4 - axis]


@kernel(inline=True)
def round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return whole + np.trunc((x - whole) + (x - whole))


@kernel(inline=True)
def rounded_span(first: Any, last: Any, scale: Any, shift: Any) -> tuple[Any, Any]:
    """The start and size on the map of a position-sensitive region's side."""
    real = type(first)
    start = round_half_away(first) * scale + shift
    end = (round_half_away(last) + real(1)) * scale + shift
    return start, max(end - start, real(0.1))


@kernel(inline=True)
def add_tap(pixels: Array, weights: Array, at: int, room: int, pixel: int, weight: Any) -> None:
    """Add to the run that starts at `at` in the flat tables, and has `room` for so many taps.

    Samples come in rising order, so a pixel that is already there is one of the last two.
    """
    count = pixels[at]
    last = at + count
    if count > 0 and pixels[last] == pixel:
        weights[last] += weight
    elif count > 1 and pixels[last - 1] == pixel:
        weights[last - 1] += weight
    elif count < room:
        pixels[at], pixels[last + 1], weights[last + 1] = count + 1, pixel, weight


@kernel(inline=True)
def set_range(
    pixels: Array, weights: Array, at: int, room: int, start: Any, end: Any, extent: int
) -> None:
    """Make a run the mean of the pixels from `start` up to `end`, both whole, that exist."""
    first = int(min(max(start, 0), extent))
    count = min(max(int(min(max(end, 0), extent)) - first, 0), room)
    pixels[at] = count
    for tap in range(count):
        pixels[at + 1 + tap], weights[at + 1 + tap] = first + tap, 1 / count


@kernel
def survey(rois: Array, bins: tuple[int, int], order: Array, starts: Array) -> tuple[float, int]:
    """Sort the regions by image into `order`, and note in `starts` where each image begins.

    Ignored regions go with image 0. Returns the longest side of any bin, before scaling, and the
    first region whose image lies past the batch, or -1.
    """
    images, longest, stray = len(starts) - 1, 0.0, -1
    for image in range(images + 1):
        starts[image] = 0
    for region in range(len(rois) - 1, -1, -1):
        if is_usable(rois, region, images):
            starts[int(rois[region, 0])] += 1
            for axis in range(2):
                first, last = corners(rois, region, axis)
                longest = max(longest, abs(last - first) / bins[axis])
        else:
            starts[0] += 1
            stray = region if rois[region, 0] >= images else stray
    for image in range(images):
        starts[image + 1] += starts[image]
    for region in range(len(rois) - 1, -1, -1):
        image = int(rois[region, 0]) if is_usable(rois, region, images) else 0
        starts[image] -= 1
        order[starts[image]] = region
    return longest, stray
