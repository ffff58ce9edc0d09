"""A window of each image."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    ArrayOp,
    Call,
    Param,
    ParameterError,
    Sample,
    ShapeError,
    register,
)


@register("Crop")
class Crop(ArrayOp):
    """Cut a window out of (batch, channels, height, width) data.

    Its size is that of the images in `crop_like` if that is given, and otherwise `h_w`. A centred
    window that cannot be exactly so lies nearer the top and the left.

    >>> image = nd.array([[[[1, 2, 3], [4, 5, 6]]]])
    >>> nd.Crop(image, h_w=(1, 2), offset=(1, 1)).asnumpy().tolist()
    [[[[5.0, 6.0]]]]
    """

    offset: Annotated[tuple[int, int], Param("The window's top and left.", min=0)] = (0, 0)
    h_w: Annotated[tuple[int, int], Param("The window's height and width.", min=0)] = (0, 0)
    center_crop: Annotated[bool, Param("Centre the window, whatever `offset` says.")] = False
    num_args: Annotated[int | None, Param("Ignored: the inputs are counted.")] = None
    arguments = ("data", "crop_like")
    optional_arguments = ("crop_like",)
    non_differentiable = ("crop_like",)

    def _window(self, shapes: Any) -> tuple[slice, ...]:
        for name, shape in zip(self.arguments, shapes, strict=False):
            if len(shape) != 4:
                raise ShapeError(f"{name} should be (batch, channels, height, width), not {shape}")
        if len(shapes) == 1 and 0 in self.h_w:
            raise ParameterError(f"without crop_like, h_w should be positive, but is {self.h_w}")
        image, size = shapes[0][2:], shapes[1][2:] if len(shapes) > 1 else self.h_w
        room = [whole - part for whole, part in zip(image, size, strict=True)]
        corner = tuple(max(spare, 0) // 2 for spare in room) if self.center_crop else self.offset
        if any(start > spare for start, spare in zip(corner, room, strict=True)):
            raise ShapeError(f"a window of {size} at {corner} should fit in the images, {image}")
        return tuple(slice(start, start + n) for start, n in zip(corner, size, strict=True))

    def infer_shape(self, in_shape: Any) -> Any:
        size = (span.stop - span.start for span in self._window(in_shape))
        return in_shape, [(*in_shape[0][:2], *size)], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        return (..., *self._window(in_shapes))

    def forward(self, data: Array, crop_like: Array | None, *, call: Call) -> Any:
        return data[call.prepared]

    def backward(self, grad: Array, *, call: Call) -> Any:
        d_data = call.gradient()
        d_data[call.prepared] = grad
        return d_data, None

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, like = rng.normal(size=(2, 3, 6, 7)), np.zeros((2, 1, 3, 4))
        yield Sample("by size", [data], {"h_w": (2, 5), "offset": (3, 1)})
        yield Sample("like another", [data, like], {"center_crop": True})
        yield Sample("over the edge", [data, like], {"offset": (0, 4)}, raises=ShapeError)
        yield Sample("no size", [data], raises=ParameterError)
