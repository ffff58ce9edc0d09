"""Dropout, as an operator and for the layers that have it built in."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np

from ophost import FLOATS, Array, ArrayOp, Call, Param, Sample, Shape, ShapeError, register


def draw_dropout_mask(mask: Array, p: float, call: Call) -> Array:
    """Fill `mask` with 0 at the rate `p`, and elsewhere with `1 / (1 - p)`."""
    # Always float32, so that a seed drops the same elements in every dtype.
    draws = call.rng.random(mask.shape, np.float32, out=call.scratch(mask.shape, np.float32))
    np.greater_equal(draws, p, out=mask)
    if p < 1:
        mask *= 1 / (1 - p)
    return mask


@register("Dropout")
class Dropout(ArrayOp):
    """In training, zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    Otherwise the data passes through. `p=1` gives zeros.

    >>> sorted(set(nd.Dropout(nd.ones(100), p=0.5, mode="always").asnumpy().tolist()))
    [0.0, 2.0]
    """

    p: Annotated[float, Param("The share that is dropped.", min=0, max=1)] = 0.5
    mode: Annotated[Literal["always", "training"], Param("When to drop.")] = "training"
    axes: Annotated[tuple[int, ...], Param("Axes along which all elements share one fate.")] = ()
    cudnn_off: Annotated[bool | None, Param("Ignored.")] = False
    hidden_outputs = ("mask",)
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True
    any_device = True
    inplace = (("data", "output"),)

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        return [data], [data, self._mask_shape(data)], []

    def refine_shapes(self, in_shape: list[Any], out_shape: list[Any]) -> Any:
        return out_shape[:1], [in_shape[0], None]

    def _mask_shape(self, data: Shape) -> Shape:
        if not all(-len(data) <= axis < len(data) for axis in self.axes):
            raise ShapeError(f"axes should be axes of data {data}, but are {self.axes}")
        shared = {axis % len(data) for axis in self.axes}
        return tuple(1 if axis in shared else extent for axis, extent in enumerate(data))

    def forward(self, data: Array, *, call: Call) -> Any:
        if self.p > 0 and (call.is_train or self.mode == "always"):
            mask = draw_dropout_mask(call.output(1), self.p, call)
        elif call.will_backward:
            mask = call.output(1)
            mask.fill(1)
        else:
            return data, None
        with np.errstate(all="ignore"):
            return np.multiply(data, mask, out=call.output()), mask

    def backward(self, grad: Array, mask: Array, *, call: Call) -> Any:
        with np.errstate(all="ignore"):
            return np.multiply(grad, mask, out=call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(3, 4, 5))
        yield Sample("elements", [data], {"p": 0.3})
        yield Sample("whole rows", [data], {"axes": (0, -1), "mode": "always"})
        yield Sample("nothing", [data], {"p": 0})
        yield Sample("everything", [data], {"p": 1})
        yield Sample("no such axis", [data], {"axes": (3,)}, raises=ShapeError)
