"""The kernels of the operators that only move or convert elements."""

import math
from typing import Any

from ophost import Array, ArrayOp, Call, DType, Shape
from ophost_ops.bulk.move import Parts, StridedCopy, converter, strides_of
from ophost_ops.bulk.reduce import Reduction
from ophost_ops.tensor import joining, reshape
from ophost_ops.tensor.base import silently
from ophost_ops.tensor.summation import sum_into


class Copy(ArrayOp):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        return converter(math.prod(in_shapes[0]), in_dtypes[0], in_dtypes[0])

    def forward(self, data: Array, *models: Array, call: Call) -> Any:
        return call.prepared(data, call.output())


class Cast(reshape.Cast):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        size, (dtype,) = math.prod(in_shapes[0]), in_dtypes
        return converter(size, dtype, self.dtype), converter(size, self.dtype, dtype)

    def forward(self, data: Array, *, call: Call) -> Any:
        convert = call.prepared[0]
        return convert(data, call.output()) if convert else super().forward(data, call=call)

    def backward(self, grad: Array, *, call: Call) -> Any:
        convert = call.prepared[1]
        return convert(grad, call.gradient()) if convert else super().backward(grad, call=call)


class Permute(ArrayOp):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        copies = []
        for each in super().prepare(in_shapes, in_dtypes):
            strides = [strides_of(each.shape)[axis] for axis in each.order]
            copies.append(StridedCopy(each.result, strides, in_dtypes[0].itemsize))
        return copies

    def forward(self, data: Array, *, call: Call) -> Any:
        return call.prepared[0](data, call.output())

    def backward(self, grad: Array, *, call: Call) -> Any:
        return call.prepared[1](grad, call.gradient())


class Repeat(ArrayOp):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        narrow, wide, axes = super().prepare(in_shapes, in_dtypes)
        strides = [0 if axis in axes else each for axis, each in enumerate(strides_of(narrow))]
        total = Reduction("sum", wide, axes) if in_dtypes[0] in ("float32", "float64") else None
        return StridedCopy(wide, strides, in_dtypes[0].itemsize), total, wide, axes

    def forward(self, data: Array, *models: Array, call: Call) -> Any:
        return call.prepared[0](data, call.output())

    @silently
    def backward(self, grad: Array, *, call: Call) -> Any:
        (_, total, wide, axes), out = call.prepared, call.gradient()
        d_data = total(grad, out, call) if total else sum_into(grad.reshape(wide), axes, out)
        return d_data, *[None] * (len(self.arguments) - 1)


class _Key(tuple[slice, ...]):
    """A key of slices, which backward uses as it is, with the copy that forward makes."""

    copy: StridedCopy


class Slice(ArrayOp):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        key, shape = _Key(super().prepare(in_shapes, in_dtypes)), in_shapes[0]
        ranges = [range(extent)[part] for extent, part in zip(shape, key, strict=True)]
        pairs = list(zip(ranges, strides_of(shape), strict=True))
        key.copy = StridedCopy(
            tuple(map(len, ranges)),
            [each.step * stride if len(each) > 1 else 0 for each, stride in pairs],
            in_dtypes[0].itemsize,
            sum(each.start * stride for each, stride in pairs),
        )
        return key

    def forward(self, data: Array, *models: Array, call: Call) -> Any:
        return call.prepared.copy(data, call.output())


class Join(ArrayOp):
    """`Concat` and `stack`."""

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        keys = super().prepare(in_shapes, in_dtypes)
        rows = math.prod(in_shapes[0][: len(keys[0]) - 1])  # each key ends at the axis
        parts = Parts(rows, [math.prod(shape) for shape in in_shapes], in_dtypes[0].itemsize)
        return parts, keys if rows == 1 else None

    def forward(self, *data: Array, call: Call) -> Any:
        return call.prepared[0].join(data, call.output())

    def backward(self, grad: Array, *, call: Call) -> Any:
        parts, keys = call.prepared
        if keys:  # contiguous views, which need no copy
            return [grad[key] for key in keys]
        return parts.split(grad, [call.gradient(i) for i in range(len(call.in_shapes))])


class Split(joining.SliceChannel):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        (shape,), count = in_shapes, self.num_outputs
        rows = math.prod(shape[: self.axis % len(shape)])
        return Parts(rows, [math.prod(shape) // count] * count, in_dtypes[0].itemsize)

    def forward(self, data: Array, *, call: Call) -> Any:
        return call.prepared.split(data, [call.output(i) for i in range(self.num_outputs)])

    def backward(self, *grads: Array, call: Call) -> Any:
        return call.prepared.join(grads, call.gradient())
