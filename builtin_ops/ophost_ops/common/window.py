"""The geometry of a sliding window, for pooling, convolution and im2col."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from ophost import Param, ParameterError, Shape, ShapeError

# Keeps every product of two of them within 64 bits.
_MOST = 2**31 - 1

Extents = tuple[int, ...]
KernelSize = Annotated[Extents, Param("The window's extent on each axis.", min=1, max=_MOST)]
Stride = Annotated[Extents, Param("The step between windows; 1 by default.", min=1, max=_MOST)]
Dilation = Annotated[Extents, Param("The step between taps; 1 by default.", min=1, max=_MOST)]
Padding = Annotated[Extents, Param("Cells added at both ends; 0 by default.", min=0, max=_MOST)]
Convention = Literal["valid", "full", "same"]


@dataclass(frozen=True)
class Window:
    """Window `o` of an axis has the taps `o * stride - pad + t * dilate`, for `t < kernel`."""

    extents: Shape  # of the input's spatial axes
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape
    out: Shape

    @classmethod
    def over(
        cls,
        extents: Shape,
        kernel: Shape,
        stride: Shape = (),
        dilate: Shape = (),
        pad: Shape = (),
        convention: Convention = "valid",
    ) -> "Window":
        """Check the parameters against 1 to 3 spatial extents, and fill in the empty ones."""
        rank = len(kernel)
        if not 1 <= rank <= 3:
            raise ParameterError(f"kernel should have 1 to 3 extents, but is {kernel}")
        for name, given in (("stride", stride), ("dilate", dilate), ("pad", pad)):
            if given and len(given) != rank:
                raise ParameterError(f"{name} should be as long as kernel {kernel}, but is {given}")
        if len(extents) != rank:
            raise ShapeError(f"kernel {kernel} needs {rank} spatial axes, but they are {extents}")
        stride, dilate, pad = stride or (1,) * rank, dilate or (1,) * rank, pad or (0,) * rank
        out = []
        for extent, size, step, gap, margin in zip(
            extents, kernel, stride, dilate, pad, strict=True
        ):
            room = extent + 2 * margin - ((size - 1) * gap + 1)
            if extent == 0 or (room < 0 and convention != "same"):
                raise ShapeError(
                    f"kernel {kernel} with dilate {dilate} does not fit in the spatial axes "
                    f"{extents} with pad {pad}"
                )
            if convention == "same":
                out.append(-(-extent // step))
            else:
                out.append(1 + (room // step if convention == "valid" else -(-room // step)))
        return cls(tuple(extents), kernel, stride, dilate, pad, tuple(out))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def positions(self) -> int:
        return math.prod(self.out)

    def as_3d(self) -> "Window":
        """The same window with leading axes of length 1, so that one loop serves every rank."""
        ones = (1,) * (3 - len(self.kernel))
        grown = (ones + each for each in (self.extents, self.kernel, self.stride, self.dilate))
        extents, kernel, stride, dilate = grown
        return Window(extents, kernel, stride, dilate, (0,) * len(ones) + self.pad, ones + self.out)
