"""Sums, products, extremes and norms over any set of axes."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np

from ophost import (
    Array,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.tensor.arithmetic import divide_integers
from ophost_ops.tensor.base import Reduced, TensorOp, as_float, reduced, silently, store
from ophost_ops.tensor.summation import sum_into
from ophost_ops.tensor.unary import sign

Axes = Annotated[tuple[int, ...] | None, Param("The axes to reduce. None or () means all.")]
KeepDims = Annotated[bool, Param("Leave the reduced axes in the result, with length 1.")]


class _Reduction(TensorOp):
    axis: Axes = None
    keepdims: KeepDims = False
    exclude: Annotated[bool, Param("Reduce all axes but those in `axis`.")] = False
    widens_float16 = True

    def output_shape(self, *shapes: Shape) -> Shape:
        over = reduced(shapes[0], self.axis, self.exclude)
        return over.kept if self.keepdims else over.rest

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Reduced:
        return reduced(in_shapes[0], self.axis, self.exclude)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = (rng.permutation(24).reshape(2, 3, 4) + 4.5) / 16
        yield Sample("everything", [data])
        yield Sample("outer axes", [data], {"axis": (-1, 0), "keepdims": True})
        yield Sample("all but one", [data], {"axis": 2, "exclude": True})
        yield Sample("integers", [np.arange(6, dtype=np.int8).reshape(2, 3)], {"axis": 0})
        yield Sample("no such axis", [data], {"axis": 3}, raises=ParameterError)


@register("sum", aliases=["sum_axis"])
class Sum(_Reduction):
    """The sum, in the input's dtype. That of a whole array has shape (1,).

    >>> nd.sum(nd.array([[1, 2], [3, 4]]), axis=0).asnumpy().tolist()
    [4.0, 6.0]
    """

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        return sum_into(data, call.prepared.axes, call.output())

    def backward(self, grad: Array, *, call: Call) -> Array:
        return store(grad.reshape(call.prepared.kept), call.gradient())


@register("nansum")
class NanSum(_Reduction):
    """The sum, in which NaN counts as 0 and gets no gradient.

    >>> nd.nansum(nd.array([1, np.nan, 2])).asnumpy().tolist()
    [3.0]
    """

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        return sum_into(np.where(np.isnan(data), 0, data), call.prepared.axes, call.output())

    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        return store(np.where(np.isnan(data), 0, grad.reshape(call.prepared.kept)), call.gradient())


@register("mean")
class Mean(_Reduction):
    """The mean. That of integers is rounded towards zero, and that of no floats is NaN.

    >>> nd.mean(nd.array([[1, 2], [3, 4]]), axis=1).asnumpy().tolist()
    [1.5, 3.5]
    """

    @silently
    def forward(self, data: Array, *, call: Call) -> Any:
        over, out = call.prepared, call.output()
        if data.dtype.kind == "f":
            return np.divide(sum_into(data, over.axes, out), over.terms, out=out)
        total = data.sum(over.axes, keepdims=True).reshape(out.shape)
        return store(divide_integers(total, over.terms), out)

    @silently
    def backward(self, grad: Array, *, call: Call) -> Array:
        return store(grad.reshape(call.prepared.kept) / call.prepared.terms, call.gradient())


@register("prod")
class Prod(_Reduction):
    """The product. The gradient of a factor that is 0 is the product of the others (MXNet: NaN).

    >>> nd.prod(nd.array([[1, 2], [3, 4]]), axis=1).asnumpy().tolist()
    [2.0, 12.0]
    """

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        over, out = call.prepared, call.output()
        wide = np.float64 if data.dtype.kind == "f" else None
        store(data.prod(over.axes, wide, keepdims=True), out.reshape(over.kept))
        return out

    @silently
    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        over, out = call.prepared, call.gradient()
        if call.xp is np and data.dtype.kind == "f" and not (data == 0).any():
            total = data.prod(over.axes, np.float64, keepdims=True)
            scaled = total * grad.reshape(over.kept)
            if np.isfinite(scaled).all():  # then one pass does, without temporary arrays
                return np.divide(scaled, data, out=out)  # type: ignore[no-any-return]
        return store(self._slope(grad, data, over), out)

    def _slope(self, grad: Array, data: Array, over: Reduced) -> Any:
        is_zero = data == 0
        factors = np.where(is_zero, 1, data).astype(np.float64)
        others = factors.prod(over.axes, keepdims=True) / factors
        no_other_zero = is_zero.sum(over.axes, keepdims=True) == is_zero
        return grad.reshape(over.kept) * others * no_other_zero


@register("nanprod")
class NanProd(Prod):
    """The product, in which NaN counts as 1 and gets no gradient.

    >>> nd.nanprod(nd.array([3, np.nan, 2])).asnumpy().tolist()
    [6.0]
    """

    def forward(self, data: Array, *, call: Call) -> Array:
        return super().forward(np.where(np.isnan(data), 1, data), call=call)

    def backward(self, grad: Array, data: Array, *, call: Call) -> Array:
        is_nan = np.isnan(data)
        d_data = super().backward(grad, np.where(is_nan, 1, data), call=call)
        return store(np.where(is_nan, 0, d_data), d_data)


class _Extreme(_Reduction):
    choose: ClassVar[np.ufunc]

    def output_shape(self, *shapes: Shape) -> Shape:
        if reduced(shapes[0], self.axis, self.exclude).terms == 0:
            raise ShapeError(f"the axes to reduce should not be empty, but data is {shapes[0]}")
        return super().output_shape(*shapes)

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        over, out = call.prepared, call.output()
        extreme = data.max if self.choose is np.maximum else data.min  # no device has `reduce`
        extreme(over.axes, out=out.reshape(over.kept), keepdims=True)
        return out

    @silently
    def backward(self, grad: Array, data: Array, output: Array, *, call: Call) -> Any:
        kept = call.prepared.kept
        return np.multiply(grad.reshape(kept), data == output.reshape(kept), out=call.gradient())


@register("max", aliases=["max_axis"])
class Max(_Extreme):
    """The largest element, or NaN if there is one. Each of equal maxima gets the whole gradient.

    >>> nd.max(nd.array([[1, 4], [3, 2]]), axis=0).asnumpy().tolist()
    [3.0, 4.0]
    """

    choose = np.maximum


@register("min", aliases=["min_axis"])
class Min(_Extreme):
    """The smallest element, or NaN if there is one. Each of equal minima gets the whole gradient.

    >>> nd.min(nd.array([[1, 4], [3, 2]]), axis=0).asnumpy().tolist()
    [1.0, 2.0]
    """

    choose = np.minimum


@register("norm")
class Norm(TensorOp):
    """The L1 or L2 norm of the elements along the axes. The L2 gradient at all zeros is NaN.

    >>> nd.norm(nd.array([[3, -4], [5, 12]]), axis=1).asnumpy().tolist()
    [5.0, 13.0]
    """

    ord: Annotated[int, Param("1 adds up magnitudes; 2 is the Euclidean length.", min=1, max=2)] = 2
    axis: Axes = None
    out_dtype: Annotated[DType | None, Param("The result's dtype. By default the input's.")] = None
    keepdims: KeepDims = False

    def output_shape(self, *shapes: Shape) -> Shape:
        over = reduced(shapes[0], self.axis)
        return over.kept if self.keepdims else over.rest

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [in_type[0] if self.out_dtype is None else self.out_dtype], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Reduced:
        return reduced(in_shapes[0], self.axis)

    def _length(self, data: Array, axes: tuple[int, ...]) -> Any:
        # einsum widens the data a piece at a time, where `square` would need a whole copy.
        every = list(range(data.ndim))
        rest = [axis for axis in every if axis not in axes]
        sums = np.expand_dims(np.einsum(data, every, data, every, rest, dtype=np.float64), axes)
        # In float64, no square of a narrower number is out of range.
        if data.dtype != np.float64 or not data.size or 1e-250 < sums.min() <= sums.max() < np.inf:
            return np.sqrt(sums)
        # A power of two near the largest magnitude keeps the squares in range, and rounds nothing.
        exponent = np.frexp(np.abs(data).max(axes, keepdims=True))[1]
        squares = np.square(np.ldexp(data, -exponent))
        return np.ldexp(np.sqrt(squares.sum(axes, keepdims=True)), exponent)

    @silently
    def forward(self, data: Array, *, call: Call) -> Array:
        over, out = call.prepared, call.output()
        if self.ord == 1:
            norm = np.abs(as_float(data)).sum(over.axes, np.float64, keepdims=True)
        else:
            norm = self._length(data, over.axes)
        return store(norm.reshape(out.shape), out)

    @silently
    def backward(self, grad: Array, data: Array, output: Array, *, call: Call) -> Array:
        over = call.prepared
        if self.ord == 1:
            slope = sign(as_float(data))
        elif output.dtype.kind == "f" and output.itemsize >= 4:
            slope = data / output.reshape(over.kept)
        else:  # the output may have been truncated, or have overflowed
            slope = data / self._length(data, over.axes)
        return store(grad.reshape(over.kept) * slope, call.gradient())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 3, 4))
        yield Sample("everything", [data])
        yield Sample("L1", [data], {"ord": 1, "axis": 1, "keepdims": True})
        yield Sample("two axes", [data], {"axis": (0, 2), "out_dtype": "float64"})
        yield Sample("L3", [data], {"ord": 3}, raises=ParameterError)
