"""Average pooling to a given size."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np

from ophost import Param, ParameterError, Sample, Shape, ShapeError, register
from ophost_ops.vision.sampling.separable import AxisMap, SeparableOp

_SMALL_PLANE = 256  # up to this many pixels, rows are too short to fill vectors


def _means(old: int, new: int) -> AxisMap:
    bins = np.arange(new)
    starts = bins * old // new
    sizes = -(-(bins + 1) * old // new) - starts
    targets = np.repeat(bins, sizes)
    sources = np.arange(len(targets)) + (starts - (np.cumsum(sizes) - sizes))[targets]
    return AxisMap(old, new, targets, sources, 1 / sizes[targets])


@register("_contrib_AdaptiveAvgPooling2D")
class AdaptiveAvgPooling2D(SeparableOp):
    """Average each plane of (N, C, H, W) data over a grid of `output_size` bins.

    Of `m` bins along `n` pixels, bin `i` runs from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`, so neighbours may overlap, and there may be more bins than pixels.

    >>> row = nd.array([[[[1, 2, 6]]]])
    >>> nd.contrib.AdaptiveAvgPooling2D(row, output_size=(1, 2)).asnumpy().tolist()
    [[[[1.5, 4.0]]]]
    """

    output_size: Annotated[
        tuple[int, ...], Param("(height, width), one number for both, or none for 1 x 1.", min=1)
    ] = ()

    def validate(self) -> None:
        if len(self.output_size) > 2:
            raise ParameterError(
                f"output_size should have at most 2 numbers, but is {self.output_size}"
            )

    def new_extents(self, in_shapes: list[Shape]) -> tuple[int, int]:
        size = self.output_size or (1,)
        return size[0], size[-1]

    def axis_maps(self, old: Shape, new: Shape) -> list[AxisMap]:
        if new == (1, 1) and old[0] * old[1] <= _SMALL_PLANE:
            old = (1, old[0] * old[1])  # as one row, which is summed with vectors across planes
        return [_means(*sizes) for sizes in zip(old, new, strict=True)]

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 7, 9))
        yield Sample("overlapping bins", [data], {"output_size": (4, 5)})
        yield Sample("more bins than pixels", [data], {"output_size": 10})
        yield Sample("global", [data])
        yield Sample("empty batch", [data[:0]], {"output_size": 2})
        yield Sample("no pixels", [data[:, :, :0]], raises=ShapeError)
        yield Sample("three sizes", [data], {"output_size": (2, 2, 2)}, raises=ParameterError)
