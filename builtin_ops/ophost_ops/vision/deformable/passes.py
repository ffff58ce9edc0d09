"""The forward and backward passes: band by band, numba tabulates the points and C does the rest."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary, kernel, parallel_for
from ophost_ops.common.transpose import transpose_matrices
from ophost_ops.vision.deformable.geometry import Geometry
from ophost_ops.vision.deformable.points import differentiate, locate

_LIBRARY = CLibrary(Path(__file__).with_name("deformable.c"))
_OVERHANG = 16  # the last pixel is read in whole vectors
_BLOCK = 8192


class Operands(NamedTuple):
    data: Array
    offset: Array
    mask: Array | None
    weight: Array


def convolve(operands: Operands, bias: Array | None, call: Call) -> Array:
    geometry: Geometry = call.prepared
    out, bands = call.output(), geometry.forward_bands
    for images in bands.images:
        some = _select(operands, images)
        planes = _channels_last(some.data, call)
        for start, count in bands.positions:
            _LIBRARY.forward(*_band(some, planes, start, count, call), bias, out[images])
    return out


def backpropagate(
    grad: Array,
    operands: Operands,
    d_data: Array | None,
    d_offset: Array | None,
    d_mask: Array | None,
    wants_weight: bool,
    call: Call,
) -> Array | None:
    """Fill the gradients that are given, and return the weight's. `d_mask` goes with `d_offset`."""
    geometry: Geometry = call.prepared
    bands, weight = geometry.backward_bands, operands.weight
    d_weight = _zero_parts(geometry.weight_parts, weight, call) if wants_weight else None
    for images in bands.images:
        some = _select(operands, images)
        planes = _channels_last(some.data, call)
        d_planes = None if d_data is None else _zero_parts(geometry.data_parts, some.data, call)
        for start, count in bands.positions:
            shape = (len(some.data), geometry.slots, geometry.taps, count, 4)
            dots = None if d_offset is None else call.scratch(shape, grad.dtype)
            _LIBRARY.backward(
                *_band(some, planes, start, count, call), grad[images], d_planes, d_weight, dots
            )
            if d_offset is not None:
                results = d_offset[images], None if d_mask is None else d_mask[images]
                slots = dots, geometry.per_group, geometry.chunk
                differentiate(*_points(some, start, geometry), *slots, *results)
        if d_data is not None and d_planes is not None:
            blocks = _total(d_planes).reshape(-1, geometry.pixels, geometry.block)
            transpose_matrices(blocks, d_data[images])
    return None if d_weight is None else _total(d_weight).reshape(weight.shape)


def _select(operands: Operands, images: slice) -> Operands:
    data, offset, mask, weight = operands
    if images.stop - images.start == len(data):
        return operands
    return Operands(data[images], offset[images], None if mask is None else mask[images], weight)


def _channels_last(data: Array, call: Call) -> Array:
    geometry: Geometry = call.prepared
    planes = call.scratch((data.size + _OVERHANG,), data.dtype)
    planes[data.size :] = 0  # stale bits could be subnormal numbers, which are slow
    transpose_matrices(data.reshape(-1, geometry.block, geometry.pixels), planes[: data.size])
    return planes


def _points(operands: Operands, start: int, geometry: Geometry) -> tuple[Any, ...]:
    """The arguments with which both kernels of points.py begin."""
    return operands.offset, operands.mask, geometry.grid, *operands.data.shape[2:], start


def _band(operands: Operands, planes: Array, start: int, count: int, call: Call) -> tuple[Any, ...]:
    """Tabulate a band's points, and return the arguments with which both C functions begin."""
    geometry: Geometry = call.prepared
    data, _, _, weight = operands
    shape = (len(data), geometry.deformable_groups, geometry.taps, count, 4)
    pixels, shares = call.scratch(shape, np.int32), call.scratch(shape, data.dtype)
    locate(*_points(operands, start, geometry), pixels, shares)
    return geometry.sizes, len(data), start, count, planes, pixels, shares, weight


def _zero_parts(count: int, like: Array, call: Call) -> Array:
    parts = call.scratch((count, like.size), like.dtype)
    parts.view(np.uint8).fill(0)  # as bytes, this is memset
    return parts


def _total(parts: Array) -> Any:
    if len(parts) > 1:
        _add_to_first(parts)
    return parts[0]


@kernel
def _add_block_to_first(block: int, parts: Array) -> None:
    total = parts[0, block * _BLOCK : (block + 1) * _BLOCK]
    for part in range(1, len(parts)):
        more = parts[part, block * _BLOCK :]
        for i in range(len(total)):
            total[i] += more[i]


@kernel
def _add_to_first(parts: Array) -> None:
    parallel_for(_add_block_to_first, -(-parts.shape[1] // _BLOCK), (parts,), work=parts.size)


@kernel(fastmath={"reassoc"})
def _sum_filter(index: int, grad: Array, d_bias: Array) -> None:
    total = 0.0
    for image in range(len(grad)):
        values = grad[image, index].reshape(-1)
        for i in range(len(values)):
            total += values[i]
    d_bias[index] = total


@kernel
def sum_filters(grad: Array, d_bias: Array) -> None:
    """The bias's gradient."""
    parallel_for(_sum_filter, len(d_bias), (grad, d_bias), work=grad.size)
