"""Grids of points for `BilinearSampler`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    Array,
    Call,
    Param,
    ParameterError,
    Sample,
    ShapeError,
    kernel,
    parallel_for,
    register,
)
from ophost_ops.vision.sampling.maps import MapOp

# Kernels take one plane at a time, so a grid is (2 * N, H, W), and a matrix has rows of 3.


@kernel(inline=True)
def _spacing(extent: int) -> float:
    """The distance between pixels, where the first is at -1 and the last at 1."""
    return 2 / max(extent - 1, 1)


@kernel(fastmath={"contract"})
def _affine_plane(plane: int, rows: Array, out: Array) -> None:
    _, height, width = out.shape
    by_x, by_y, shift = rows[plane, 0], rows[plane, 1], rows[plane, 2]
    for i in range(height):
        left = by_y * (i * _spacing(height) - 1) + shift
        for j in range(width):
            out[plane, i, j] = by_x * (np.int32(j) * _spacing(width) - 1) + left


@kernel
def _affine(rows: Array, out: Array) -> None:
    parallel_for(_affine_plane, len(out), (rows, out), work=out.size)


@kernel(fastmath={"contract", "reassoc"})
def _affine_gradient_plane(plane: int, grad: Array, d_rows: Array) -> None:
    _, height, width = grad.shape
    by_x = by_y = shift = 0.0
    for i in range(height):
        row = 0.0
        for j in range(width):
            row += grad[plane, i, j]
            by_x += grad[plane, i, j] * (np.int32(j) * _spacing(width) - 1)
        by_y += row * (i * _spacing(height) - 1)
        shift += row
    d_rows[plane, 0], d_rows[plane, 1], d_rows[plane, 2] = by_x, by_y, shift


@kernel
def _affine_gradient(grad: Array, d_rows: Array) -> None:
    parallel_for(_affine_gradient_plane, len(grad), (grad, d_rows), work=grad.size)


@kernel(fastmath={"contract"})
def _warp_plane(plane: int, flow: Array, out: Array, is_gradient: bool) -> None:
    _, height, width = flow.shape
    is_y = plane % 2 == 1
    spacing = _spacing(height if is_y else width)
    for i in range(height):
        for j in range(width):
            origin = 0.0 if is_gradient else np.int32(i if is_y else j) * spacing - 1
            out[plane, i, j] = flow[plane, i, j] * spacing + origin


@kernel
def _warp(flow: Array, out: Array, is_gradient: bool) -> None:
    parallel_for(_warp_plane, len(flow), (flow, out, is_gradient), work=flow.size)


def _planes(grid: Array) -> Array:
    return grid.reshape(2 * len(grid), *grid.shape[2:])


@register("GridGenerator")
class GridGenerator(MapOp):
    """A grid (N, 2, H, W) of points, x then y, for `BilinearSampler`.

    With "affine", `data` is (N, 6): matrices of 2 by 3, applied to `(x, y, 1)` as x and y run from
    -1 to 1. With "warp", `data` is a flow (N, 2, H, W) in pixels, added to each pixel's position.
    A side of one pixel lies at -1, where MXNet divides by zero.

    >>> nd.GridGenerator(nd.array([[2, 0, 0, 0, 0, 1]]), "affine", (1, 3)).asnumpy().tolist()
    [[[[-2.0, 0.0, 2.0]], [[1.0, 1.0, 1.0]]]]
    """

    transform_type: Annotated[Literal["affine", "warp"], Param("What `data` holds.")]
    target_shape: Annotated[
        tuple[int, int], Param('The (H, W) of an "affine" grid.', min=0, max=2**31 - 1)
    ] = (0, 0)

    def validate(self) -> None:
        if self.transform_type == "affine" and 0 in self.target_shape:
            raise ParameterError(
                f'an "affine" grid needs a positive target_shape, but it is {self.target_shape}'
            )

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if self.transform_type == "warp":
            if len(data) != 4 or data[1] != 2:
                raise ShapeError(f"data should be a flow (batch, 2, height, width), but is {data}")
            return in_shape, [data], []
        if len(data) != 2 or data[1] != 6:
            raise ShapeError(f"data should be affine matrices (batch, 6), but is {data}")
        return in_shape, [(data[0], 2, *self.target_shape)], []

    def forward(self, data: Array, *, call: Call) -> Array:
        out = call.output()
        if self.transform_type == "affine":
            _affine(data.reshape(-1, 3), _planes(out))
        elif out.size:
            _warp(_planes(data), _planes(out), False)
        return out

    def backward(self, grad: Array, *, call: Call) -> Array:
        d_data = call.gradient()
        if self.transform_type == "affine":
            _affine_gradient(_planes(grad), d_data.reshape(-1, 3))
        elif grad.size:
            _warp(_planes(grad), _planes(d_data), True)
        return d_data

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        matrices, flow = rng.normal(size=(3, 6)), rng.normal(size=(3, 2, 4, 5))
        affine, warp = {"transform_type": "affine"}, {"transform_type": "warp"}
        yield Sample("affine", [matrices], affine | {"target_shape": (4, 5)})
        yield Sample("warp", [flow], warp)
        yield Sample("no target shape", [matrices], affine, raises=ParameterError)
        yield Sample("matrices as a flow", [matrices], warp, raises=ShapeError)
