"""Borders round images and volumes."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import Array, ArrayOp, Call, Param, ParameterError, Sample, ShapeError, register


@register("Pad", aliases=("pad",))
class Pad(ArrayOp):
    """Add a border to the spatial axes of 4-D or 5-D data, as `numpy.pad` does.

    The batch and channel axes take none. `reflect` does not repeat the edge, so its borders must
    be narrower than the data.

    >>> row = nd.array([[[[1, 2, 3]]]])
    >>> nd.pad(row, mode="reflect", pad_width=(0, 0, 0, 0, 0, 0, 2, 1)).asnumpy().tolist()
    [[[[3.0, 2.0, 1.0, 2.0, 3.0, 2.0]]]]
    """

    mode: Annotated[Literal["constant", "edge", "reflect"], Param("What fills the border.")]
    pad_width: Annotated[tuple[int, ...], Param("Widths before and after each axis.", min=0)]
    constant_value: Annotated[float, Param("The value of a constant border.")] = 0.0
    writes_everything = True

    def validate(self) -> None:
        if len(self.pad_width) not in (8, 10) or any(self.pad_width[:4]):
            raise ParameterError(
                "pad_width should be four zeros, for the batch and channel axes, and then two "
                f"widths for each of 2 or 3 spatial axes, but is {self.pad_width}"
            )

    def _widths(self) -> list[tuple[int, int]]:
        return list(zip(self.pad_width[::2], self.pad_width[1::2], strict=True))

    def infer_shape(self, in_shape: Any) -> Any:
        data, widths = in_shape[0], self._widths()
        if len(data) != len(widths):
            raise ShapeError(f"data should have {len(widths)} axes, from pad_width, but is {data}")
        for extent, pair in zip(data, widths, strict=True):
            least = {"constant": 0, "edge": 1, "reflect": max(pair) + 1}[self.mode]
            if any(pair) and extent < least:
                raise ShapeError(
                    f"{self.mode} borders of {pair} need an extent of at least {least}, "
                    f"but data is {data}"
                )
        return [data], [tuple(n + sum(pair) for n, pair in zip(data, widths, strict=True))], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        """Where the data lies in the output, each border with its source, and the constant."""
        widths = self._widths()
        inside = tuple(slice(w[0], w[0] + n) for n, w in zip(in_shapes[0], widths, strict=True))
        borders = []
        # Last axis first: the others then copy whole rows, with their corners.
        for axis, (before, after) in reversed(list(enumerate(widths))):
            start, stop = inside[axis].start, inside[axis].stop
            if self.mode == "reflect":
                head, tail = slice(2 * start, start, -1), _backwards(stop - 2, after)
            else:
                head, tail = slice(start, start + 1), slice(stop - 1, stop)
            sides = (before, slice(start), head), (after, slice(stop, None), tail)
            lead = inside[:axis]
            borders += [((*lead, side), (*lead, source)) for width, side, source in sides if width]
        with np.errstate(all="ignore"):
            return inside, borders, np.array(self.constant_value).astype(in_dtypes[0])

    def forward(self, data: Array, *, call: Call) -> Array:
        inside, borders, constant = call.prepared
        out = call.output()
        out[inside] = data
        for border, source in borders:
            # NumPy would copy an overlapping source anyway, but only once it is broadcast.
            out[border] = constant if self.mode == "constant" else out[source].copy()
        return out

    def backward(self, grad: Array, *, call: Call) -> Any:
        inside, borders, _ = call.prepared
        if self.mode == "constant":
            return grad[inside]
        folded = call.scratch(grad.shape, grad.dtype)
        folded[...] = grad
        with np.errstate(all="ignore"):
            for border, source in reversed(borders):
                part = folded[border]
                is_edge = self.mode == "edge"
                folded[source] += part.sum(len(border) - 1, keepdims=True) if is_edge else part
        return folded[inside]

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        image, volume = rng.normal(size=(2, 3, 4, 5)), rng.normal(size=(1, 2, 3, 4, 5))
        flat, deep = (0, 0, 0, 0, 0, 3, 4, 1), (0, 0, 0, 0, 2, 1, 1, 0, 2, 3)
        for mode in ("constant", "edge", "reflect"):
            yield Sample(f"{mode} image", [image], {"mode": mode, "pad_width": flat})
            yield Sample(f"{mode} volume", [volume], {"mode": mode, "pad_width": deep})
        mirror = {"mode": "reflect", "pad_width": flat}
        yield Sample("border too wide", [image[:, :, :3]], mirror, raises=ShapeError)
        yield Sample("wrong rank", [volume], mirror, raises=ShapeError)


def _backwards(first: int, count: int) -> slice:
    return slice(first, first - count if first >= count else None, -1)
