"""Convolution as matrix products with unfolded windows.

`images` (N, C, *extents) is the side that the window slides over, `features` (N, F, *out) has a
value for each window and filter, and `weight` is (F, C / groups, *kernel). All are contiguous.

This serves float64, 1x1 filters, and windows that are too sparse to pad the images for. Products in
float64 run on the threads of BLAS, which compete with the pool's for a while afterwards. So the
pieces are as large as the bound on memory allows.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ophost import Array, Call
from ophost_ops.common.columns import fold, geometry_of, unfold
from ophost_ops.common.matmul import product
from ophost_ops.common.window import Window

# The column buffer has twice the elements of the images within these bounds, so that it does not
# outweigh a small batch. Only a single line of windows may need more.
_FEWEST_COLUMNS, _MOST_COLUMNS = 2**20, 2**23


class _Band(NamedTuple):
    """Some consecutive windows of the first spatial axis."""

    lines: slice  # of the images, which they read
    positions: slice  # of the flattened features
    geometry: Array


def _cut_into_bands(window: Window, height: int) -> Iterator[_Band]:
    extent, stride, line = window.extents[0], window.stride[0], math.prod(window.out[1:])
    for top in range(0, window.out[0], height):
        count, first = min(height, window.out[0] - top), top * stride - window.pad[0]
        last = first + (count - 1) * stride + (window.kernel[0] - 1) * window.dilate[0]
        start = min(max(first, 0), extent - 1)  # a band in the padding still gets a line
        stop = min(max(last, start) + 1, extent)
        part = dataclasses.replace(
            window,
            extents=(stop - start, *window.extents[1:]),
            pad=(start - first, *window.pad[1:]),
            out=(count, *window.out[1:]),
        )
        yield _Band(slice(start, stop), slice(top * line, (top + count) * line), geometry_of(part))


class ColumnConvolution:
    """Works through the batch a few images at a time, or through a large image band by band."""

    is_last = False  # whether images and features have their channels last

    def __init__(self, window: Window, count: int, channels: int, groups: int) -> None:
        self._groups, self._depth = groups, channels // groups * window.taps
        # The images of a 1x1 convolution are their own columns.
        self.is_pointwise = window.taps == math.prod(window.stride) == 1 and not any(window.pad)
        per_image = channels * window.taps * window.positions
        images = count * channels * math.prod(window.extents)
        most = min(max(2 * images, _FEWEST_COLUMNS), _MOST_COLUMNS)
        self._batch = max(most // per_image, 1)
        self._is_whole = self.is_pointwise or per_image <= most
        self._band_height = max(most * window.out[0] // per_image, 1)
        self._window, self._whole = window, _Band(slice(None), slice(None), geometry_of(window))

    def _bands(self) -> Iterable[_Band]:
        return [self._whole] if self._is_whole else _cut_into_bands(self._window, self._band_height)

    def _pieces(self, images: Array, features: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Parts of both that belong together, the features as (n, groups, filters, positions)."""
        filters, positions = features.shape[1] // self._groups, self._window.positions
        features = features.reshape(len(features), self._groups, filters, positions)
        for start in range(0, len(images), self._batch):
            batch = slice(start, start + self._batch)
            for lines, part, geometry in self._bands():
                yield images[batch, :, lines], features[batch, :, :, part], geometry

    def _columns_for(self, images: Array, features: Array, call: Call) -> Array:
        """Room for the columns of a piece, as (n, groups, channels and taps, positions)."""
        shape = (len(images), self._groups, self._depth, features.shape[3])
        return images.reshape(shape) if self.is_pointwise else call.scratch(shape, images.dtype)

    def _unfolded(self, images: Array, features: Array, geometry: Array, call: Call) -> Array:
        columns = self._columns_for(images, features, call)
        if not self.is_pointwise:
            unfold(np.ascontiguousarray(images), columns, geometry)
        return columns

    def _matrices(self, weight: Array) -> Array:
        return weight.reshape(self._groups, -1, self._depth)

    @np.errstate(all="ignore")
    def to_features(
        self, images: Array, weight: Array, bias: Array | None, features: Array, call: Call
    ) -> None:
        by_row = None if bias is None else bias.reshape(self._groups, -1, 1)
        for source, target, geometry in self._pieces(images, features):
            columns = self._unfolded(source, target, geometry, call)
            product(self._matrices(weight), columns, target, by_row)

    @np.errstate(all="ignore")
    def to_images(
        self, features: Array, weight: Array, bias: Array | None, images: Array, call: Call
    ) -> None:
        if not self._is_whole:
            images.fill(0)
        for target, source, geometry in self._pieces(images, features):
            columns = self._columns_for(target, source, call)
            product(self._matrices(weight).swapaxes(1, 2), source, columns)
            if not self._is_whole:  # neighbouring bands overlap
                target += fold(columns, call.scratch(target.shape, target.dtype), geometry)
            elif not self.is_pointwise:
                fold(columns, target, geometry)
            del columns  # so that the next piece gets the same memory
        if bias is not None:
            images += bias.reshape(-1, *[1] * (images.ndim - 2))

    @np.errstate(all="ignore")
    def to_weight(self, images: Array, features: Array, weight: Array, call: Call) -> None:
        weight.fill(0)
        total = self._matrices(weight)
        for source, factors, geometry in self._pieces(images, features):
            total += _sum_products(factors, self._unfolded(source, factors, geometry, call), call)


def _sum_products(features: Array, columns: Array, call: Call) -> Array:
    """The sum over the images of `features @ columns.T`."""
    count, groups, filters, positions = features.shape
    if count > 1 and positions < filters:
        # A product for each image would be larger than the columns, so make one image of them all.
        features, columns = (
            each.transpose(1, 2, 0, 3).reshape(1, groups, -1, count * positions)
            for each in (features, columns)
        )
    products = call.scratch((len(columns), groups, filters, columns.shape[2]), columns.dtype)
    product(features, columns.swapaxes(2, 3), products)
    return products[0] if len(products) == 1 else products.sum(axis=0)  # type: ignore[no-any-return]
