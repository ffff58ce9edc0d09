"""Operators that resample each plane by one linear map along y and another along x."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, Call, CLibrary, DType, Shape, ShapeError
from ophost_ops.vision.sampling.maps import MapOp, check_maps

_LIBRARY = CLibrary(Path(__file__).with_name("separable.c"))
_LONGEST_SIDE = 2**20  # to which a shorter one may grow; the tables grow with it


class AxisMap(NamedTuple):
    """A sparse matrix: `new[targets[t]] += weights[t] * old[sources[t]]`."""

    old: int
    new: int
    targets: Array
    sources: Array
    weights: Array

    def transposed(self) -> "AxisMap":
        return AxisMap(self.new, self.old, self.sources, self.targets, self.weights)

    def for_kernel(self, dtype: DType) -> tuple[int, int, Array | None, Array | None]:
        """The four arguments of `resample_planes` in separable.c. Equal sizes need no work."""
        if self.old == self.new:
            return self.old, self.new, None, None
        order = np.lexsort((self.sources, self.targets))
        starts = np.searchsorted(self.targets[order], np.arange(self.new + 1))
        table = np.concatenate((starts, self.sources[order]), dtype=np.int64)
        return self.old, self.new, table, self.weights[order].astype(dtype)


class SeparableOp(MapOp):
    """Takes (N, C, H, W) to another height and width. An axis that keeps its size is unchanged."""

    def new_extents(self, in_shapes: list[Shape]) -> tuple[int, int]:
        raise NotImplementedError

    def axis_maps(self, old: Shape, new: Shape) -> list[AxisMap]:
        """The maps along y and x, between planes that are not empty."""
        raise NotImplementedError

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        check_maps("data", data)
        extents = self.new_extents(in_shape)
        if min(data[2:]) < 1 or min(extents) < 1:
            raise ShapeError(f"planes should have pixels, but {data[2:]} would become {extents}")
        if any(
            new > max(_LONGEST_SIDE, 2 * old) for old, new in zip(data[2:], extents, strict=True)
        ):
            raise ShapeError(f"a side may grow to {_LONGEST_SIDE}, but {extents} was asked for")
        return in_shape, [(*data[:2], *extents)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        """The kernel's arguments going forward and going back: None where a copy will do."""
        data, dtype, extents = in_shapes[0], in_dtypes[0], self.new_extents(in_shapes)
        planes = math.prod(data[:2])
        if not planes or data[2:] == extents:
            return None, None
        y, x = self.axis_maps(data[2:], extents)
        return [
            (dtype.itemsize, planes, *down.for_kernel(dtype), *across.for_kernel(dtype))
            for down, across in ((y, x), (y.transposed(), x.transposed()))
        ]

    def forward(self, data: Array, *others: Any, call: Call) -> Array:
        return _resample(data, call.output(), call.prepared[0])

    def backward(self, grad: Array, *, call: Call) -> Any:
        return _resample(grad, call.gradient(0), call.prepared[1])


def _resample(source: Array, out: Array, arguments: tuple[Any, ...] | None) -> Array:
    if arguments:
        _LIBRARY.resample_planes(source, out, *arguments)
    elif out.size:
        np.copyto(out, source)
    return out
