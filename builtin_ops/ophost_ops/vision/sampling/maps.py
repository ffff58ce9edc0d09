"""What every operator here asks of its feature maps."""

from typing import Any

from ophost import FLOATS, ArrayOp, Shape, ShapeError

_MOST_PIXELS = 2**31 - 1  # the kernels index a plane with int32


class MapOp(ArrayOp):
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def infer_type(self, in_type: Any) -> Any:
        # An input without a gradient may have any dtype. If none is given, it has the data's.
        return super().infer_type([in_type[0] if each is None else each for each in in_type])


def check_maps(name: str, shape: Shape) -> None:
    if len(shape) != 4:
        raise ShapeError(f"{name} should be (batch, channels, height, width), but is {shape}")
    if shape[2] * shape[3] > _MOST_PIXELS:
        raise ShapeError(f"{name} should have under 2**31 pixels in a plane, but is {shape}")
