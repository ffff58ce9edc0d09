"""The discrete Fourier transform and its inverse. Each is the other's gradient."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import FLOATS, Array, ArrayOp, Call, DType, Param, Sample, Shape, ShapeError, register
from ophost_ops.signal.fourier import Transform, transform_for
from ophost_ops.signal.rows import row_length


class _Fourier(ArrayOp):
    compute_size: Annotated[int, Param("Accepted for MXNet's sake; it changes nothing.")] = 128
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def _length(self, data: Shape) -> int:
        """How many real or complex numbers are transformed together."""
        if not (length := row_length(data)):
            raise ShapeError(f"the last axis of data should not be empty, but data is {data}")
        return length

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Transform:
        return transform_for(self._length(in_shapes[0]), in_dtypes[0])


@register("_contrib_fft")
class FFT(_Fourier):
    """The Fourier transform along the last axis of real 2-D or 4-D data.

    That axis doubles in length: it holds the whole spectrum, as (real, imaginary) pairs.

    >>> nd.contrib.fft(nd.array([[1, 2, 3, 4]])).asnumpy().tolist()
    [[10.0, 0.0, -2.0, 2.0, -2.0, 0.0, -2.0, -2.0]]
    """

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        return [data], [(*data[:-1], 2 * self._length(data))], []

    def forward(self, data: Array, *, call: Call) -> Array:
        call.prepared.forward(data, out := call.output())
        return out

    def backward(self, grad: Array, *, call: Call) -> Array:
        call.prepared.inverse(grad, out := call.gradient())
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("even length", [rng.normal(size=(3, 24))])
        yield Sample("odd length, 4-D", [rng.normal(size=(2, 3, 4, 5))], {"compute_size": 4})
        yield Sample("large prime length", [rng.normal(size=(2, 131))])
        yield Sample("3-D", [np.ones((2, 3, 4))], raises=ShapeError)
        yield Sample("empty rows", [np.ones((2, 0))], raises=ShapeError)


@register("_contrib_ifft")
class IFFT(_Fourier):
    """The real part of the inverse Fourier transform along the last axis of 2-D or 4-D data.

    That axis holds (real, imaginary) pairs, so it halves in length. The result is **not** divided
    by the length `n`: `ifft(fft(x))` is `n * x`.

    >>> nd.contrib.ifft(nd.array([[10, 0, -2, 2, -2, 0, -2, -2]])).asnumpy().tolist()
    [[4.0, 8.0, 12.0, 16.0]]
    """

    def _length(self, data: Shape) -> int:
        pairs, spare = divmod(super()._length(data), 2)
        if spare:
            raise ShapeError(
                f"the last axis of data should hold (real, imaginary) pairs, but data is {data}"
            )
        return pairs

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        return [data], [(*data[:-1], self._length(data))], []

    def forward(self, data: Array, *, call: Call) -> Array:
        call.prepared.inverse(data, out := call.output())
        return out

    def backward(self, grad: Array, *, call: Call) -> Array:
        call.prepared.forward(grad, out := call.gradient())
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("even length", [rng.normal(size=(3, 40))])
        yield Sample("odd length, 4-D", [rng.normal(size=(2, 3, 4, 6))])
        yield Sample("large prime length", [rng.normal(size=(2, 262))])
        yield Sample("half a pair", [np.ones((2, 7))], raises=ShapeError)
