"""Operators that reorder axes."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from ophost import Array, Call, DType, Param, ParameterError, Sample, Shape, ShapeError, register
from ophost_ops.common.transpose import transpose_matrices
from ophost_ops.tensor.base import TensorOp, axes_of, axis_of, copy_strided


class Permutation(NamedTuple):
    """Read an array as `shape`, and put those axes in `order`."""

    shape: Shape
    order: tuple[int, ...]

    @property
    def result(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def inverse(self) -> "Permutation":
        return Permutation(self.result, tuple(map(self.order.index, range(len(self.order)))))

    def simplified(self) -> "Permutation":
        """The same movement, without axes of length 1, and with neighbours that stay so merged."""
        long = [axis for axis, extent in enumerate(self.shape) if extent != 1] or [0]
        runs: list[list[int]] = []
        for axis in filter(long.__contains__, self.order):
            if runs and long.index(axis) == long.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        shape = tuple(math.prod(self.shape[axis] for axis in run) for run in sorted(runs))
        return Permutation(shape, tuple(map(sorted(runs).index, runs)))

    def apply(self, data: Array, out: Array) -> Array:
        is_large = isinstance(data, np.ndarray) and data.itemsize >= 4 and data.size > 1024
        if is_large and self.order in ((1, 0), (0, 2, 1)):
            return transpose_matrices(data.reshape(-1, *self.shape[-2:]), out)
        view = data.reshape(self.shape).transpose(self.order)
        copy_strided(view, out.reshape(view.shape))
        return out


class _Permuting(TensorOp):
    def permutation(self, shape: Shape) -> Permutation:
        raise NotImplementedError

    def output_shape(self, *shapes: Shape) -> Shape:
        return self.permutation(shapes[0]).result

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        permutation = self.permutation(in_shapes[0]).simplified()
        return permutation, permutation.inverse()

    def forward(self, data: Array, *, call: Call) -> Any:
        return call.prepared[0].apply(data, call.output())

    def backward(self, grad: Array, *, call: Call) -> Any:
        return call.prepared[1].apply(grad, call.gradient())


@register("transpose")
class Transpose(_Permuting):
    """Put the axes in another order.

    >>> nd.transpose(nd.zeros((2, 3, 4)), axes=(1, 2, 0)).shape
    (3, 4, 2)
    """

    axes: Annotated[tuple[int, ...], Param("The new order. By default the reverse.")] = ()

    def permutation(self, shape: Shape) -> Permutation:
        rank = len(shape)
        if len(self.axes) not in (0, rank):
            raise ShapeError(f"axes should name the {rank} axes of {shape}, but is {self.axes}")
        return Permutation(shape, axes_of(self.axes or range(rank)[::-1], rank, "axes"))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 4))
        yield Sample("reversed", [data])
        yield Sample("channels last", [rng.normal(size=(2, 9, 7, 11))], {"axes": (0, 2, 3, 1)})
        yield Sample("repeated axis", [data], {"axes": (0, 1, 1)}, raises=ParameterError)
        yield Sample("too few axes", [data], {"axes": (1, 0)}, raises=ShapeError)


@register("SwapAxis", aliases=["swapaxes"])
class SwapAxis(_Permuting):
    """Exchange two axes.

    >>> nd.swapaxes(nd.zeros((2, 3, 4)), 0, 2).shape
    (4, 3, 2)
    """

    dim1: Annotated[int, Param("One axis.")] = 0
    dim2: Annotated[int, Param("The other.")] = 0

    def permutation(self, shape: Shape) -> Permutation:
        one, other = axis_of(self.dim1, len(shape), "dim1"), axis_of(self.dim2, len(shape), "dim2")
        swap = {one: other, other: one}
        return Permutation(shape, tuple(swap.get(axis, axis) for axis in range(len(shape))))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 4))
        yield Sample("first and last", [data], {"dim2": -1})
        yield Sample("no such axis", [data], {"dim1": 3}, raises=ParameterError)


@register("depth_to_space")
class DepthToSpace(_Permuting):
    """Spread channels over square blocks of pixels: (N, b*b*C, H, W) to (N, C, H*b, W*b).

    The place in the block varies slowest along the channels, as in ONNX's DCR mode and unlike in
    PyTorch's `pixel_shuffle`.

    >>> nd.depth_to_space(nd.arange(8).reshape(1, 8, 1, 1), 2)[0, 0].asnumpy().tolist()
    [[0.0, 2.0], [4.0, 6.0]]
    """

    block_size: Annotated[int, Param("The side of a block.", min=1, max=2**15)]

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,), side = shapes, self.block_size
        if len(shape) != 4 or shape[1] % side**2:
            raise ShapeError(
                f"data should be (N, C, H, W) with C a multiple of {side**2}, but is {shape}"
            )
        return shape[0], shape[1] // side**2, shape[2] * side, shape[3] * side

    def permutation(self, shape: Shape) -> Permutation:
        return _spreading(shape, self.block_size)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(1, 12, 4, 5))
        yield Sample("three channels", [data], {"block_size": 2})
        yield Sample("channels left over", [data], {"block_size": 3}, raises=ShapeError)


@register("space_to_depth")
class SpaceToDepth(_Permuting):
    """The inverse of `depth_to_space`: (N, C, H*b, W*b) to (N, b*b*C, H, W).

    >>> nd.space_to_depth(nd.zeros((1, 3, 4, 6)), 2).shape
    (1, 12, 2, 3)
    """

    block_size: Annotated[int, Param("The side of a block.", min=1, max=2**15)]

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,), side = shapes, self.block_size
        if len(shape) != 4 or shape[2] % side or shape[3] % side:
            raise ShapeError(
                f"data should be (N, C, H, W) with H and W multiples of {side}, but is {shape}"
            )
        return shape[0], shape[1] * side**2, shape[2] // side, shape[3] // side

    def permutation(self, shape: Shape) -> Permutation:
        return _spreading(self.output_shape(shape), self.block_size).inverse()

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(1, 3, 4, 10))
        yield Sample("three channels", [data], {"block_size": 2})
        yield Sample("columns left over", [data], {"block_size": 4}, raises=ShapeError)


def _spreading(deep: Shape, side: int) -> Permutation:
    batch, channels, height, width = deep
    return Permutation((batch, side, side, channels // side**2, height, width), (0, 3, 4, 1, 5, 2))
