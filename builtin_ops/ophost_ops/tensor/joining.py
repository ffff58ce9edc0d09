"""Operators that make one array of many, and many of one."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    ArrayOp,
    Call,
    DType,
    InputError,
    Param,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.tensor.base import SameShape, TensorOp, axis_of, silently, store, with_extent

Count = Annotated[int | None, Param("The number of inputs, which need not be given.", min=1)]


def _check_count(num_args: int | None, shapes: Sequence[Any]) -> None:
    if num_args not in (None, len(shapes)):
        raise InputError(f"num_args is {num_args}, but there are {len(shapes)} inputs")


def _parts(axis: int, extents: Sequence[int]) -> list[tuple[slice, ...]]:
    """The keys of consecutive ranges along an axis."""
    bounds = pairwise(accumulate(extents, initial=0))
    return [(*[slice(None)] * axis, slice(start, stop)) for start, stop in bounds]


@register("Concat", aliases=["concat"])
class Concat(TensorOp):
    """Join arrays along an axis: by default the second.

    >>> nd.concat(nd.array([[1], [2]]), nd.array([[3], [4]])).asnumpy().tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """

    num_args: Count = None
    dim: Annotated[int, Param("The axis along which the inputs may differ.")] = 1
    arguments = ("*data",)
    _shares_evenly = False

    def output_shape(self, *shapes: Shape) -> Shape:
        _check_count(self.num_args, shapes)
        first = shapes[0]
        axis = axis_of(self.dim, len(first), "dim")
        for index, shape in enumerate(shapes):
            if len(shape) != len(first) or with_extent(shape, axis) != with_extent(first, axis):
                raise ShapeError(
                    f"the inputs should differ only along axis {axis}, "
                    f"but arg0 is {first} and arg{index} is {shape}"
                )
        return with_extent(first, axis, sum(shape[axis] for shape in shapes))

    def refine_shapes(self, in_shape: list[Any], out_shape: list[Any]) -> Any:
        """All agree off the axis. Along it, what is unknown makes up the rest of the output."""
        known = [shape for shape in (*in_shape, *out_shape) if shape is not None]
        if len({len(shape) for shape in known}) != 1:
            return None
        axis = axis_of(self.dim, len(known[0]), "dim")
        common = [next((n for n in ns if n is not None), None) for ns in zip(*known, strict=True)]
        *parts, total = (shape and shape[axis] for shape in (*in_shape, *out_shape))
        given, unknown = sum(filter(None, parts)), parts.count(None)
        if not unknown:
            total = given
        elif total is not None and total >= given and (unknown == 1 or self._shares_evenly):
            parts = [(total - given) // unknown if part is None else part for part in parts]
        shapes = [(*common[:axis], extent, *common[axis + 1 :]) for extent in (*parts, total)]
        return shapes[:-1], shapes[-1:]

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        return _parts(self.dim % len(in_shapes[0]), [shape[self.dim] for shape in in_shapes])

    def forward(self, *data: Array, call: Call) -> Any:
        return np.concatenate(data, self.dim, call.output())

    def backward(self, grad: Array, *, call: Call) -> Any:
        return [grad[part] for part in call.prepared]

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = [rng.normal(size=(2, extent, 4)) for extent in (3, 0, 1)]
        yield Sample("three parts", data, {"num_args": 3})
        yield Sample("one part", data[:1], {"dim": -1})
        yield Sample("other extents differ", data, {"dim": 0}, raises=ShapeError)
        yield Sample("wrong count", data, {"num_args": 2}, raises=InputError)


@register("_rnn_param_concat")
class RNNParamConcat(Concat):
    """`Concat` for the parameters of an `RNN`.

    In a graph, the inputs of unknown length get equal shares of what the others leave. They are
    the first layer's input weights, one for each direction.

    >>> nd._rnn_param_concat(nd.array([1]), nd.array([2, 3]), dim=0).asnumpy().tolist()
    [1.0, 2.0, 3.0]
    """

    _shares_evenly = True


@register("stack")
class Stack(TensorOp):
    """Join arrays of one shape along a new axis.

    >>> nd.stack(nd.array([1, 2]), nd.array([3, 4]), axis=1).asnumpy().tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """

    axis: Annotated[int, Param("The new axis's place in the result.")] = 0
    num_args: Count = None
    arguments = ("*data",)

    def infer_shape(self, in_shape: Any) -> Any:
        _check_count(self.num_args, in_shape)
        shape = next(shape for shape in in_shape if shape is not None)
        axis = axis_of(self.axis, len(shape) + 1)
        return [shape] * len(in_shape), [(*shape[:axis], len(in_shape), *shape[axis:])], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        before = [slice(None)] * axis_of(self.axis, len(in_shapes[0]) + 1)
        return [(*before, index) for index in range(len(in_shapes))]

    def forward(self, *data: Array, call: Call) -> Array:
        out = call.output()
        for part, array in zip(call.prepared, data, strict=True):
            out[part] = array
        return out

    def backward(self, grad: Array, *, call: Call) -> Any:
        return [grad[part] for part in call.prepared]

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = list(rng.normal(size=(3, 2, 4)))
        yield Sample("in the middle", data, {"axis": -2})
        yield Sample("shapes differ", [data[0], data[1].T], raises=ShapeError)


@register("add_n", aliases=["ElementWiseSum"])
class AddN(SameShape):
    """The sum of any number of arrays of one shape.

    >>> nd.add_n(nd.array([1]), nd.array([2]), nd.array([4])).asnumpy().tolist()
    [7.0]
    """

    num_args: Count = None
    arguments = ("*args",)
    widens_float16 = True
    inplace = (("arg0", "output"), ("arg1", "output"))

    def infer_shape(self, in_shape: Any) -> Any:
        _check_count(self.num_args, in_shape)
        return super().infer_shape(in_shape)

    @silently
    def forward(self, total: Array, *others: Array, call: Call) -> Array:
        out = call.output()
        for array in others:
            total = np.add(total, array, out=out)
        return out if others else store(total, out)

    def backward(self, grad: Array, *, call: Call) -> Any:
        return [grad] * len(call.in_shapes)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = list(rng.normal(size=(3, 2, 4)))
        yield Sample("three terms", data)
        yield Sample("one term", data[:1])
        yield Sample("shapes differ", [data[0], data[1][:1]], raises=ShapeError)


@register("SliceChannel", aliases=["split"])
class SliceChannel(ArrayOp):
    """Cut an array into equal parts along an axis: by default the second.

    >>> [part.asnumpy().tolist() for part in nd.split(nd.array([[1, 2, 3, 4]]), 2)]
    [[[1.0, 2.0]], [[3.0, 4.0]]]
    """

    num_outputs: Annotated[int, Param("The number of parts.", min=1, max=2**20)]
    axis: Annotated[int, Param("The axis to cut.")] = 1
    squeeze_axis: Annotated[bool, Param("Remove the axis, which must then have length 1.")] = False
    backward_needs = ()
    writes_everything = True
    any_device = True

    @property
    def outputs(self) -> Sequence[str]:
        return [f"output{index}" for index in range(self.num_outputs)]

    def infer_shape(self, in_shape: Any) -> Any:
        (shape,), count = in_shape, self.num_outputs
        axis = axis_of(self.axis, len(shape))
        if shape[axis] % count or (self.squeeze_axis and shape[axis] != count):
            wanted = f"{count}, for squeeze_axis" if self.squeeze_axis else f"a multiple of {count}"
            raise ShapeError(f"axis {axis} of data {shape} should have a length that is {wanted}")
        extents = () if self.squeeze_axis else (shape[axis] // count,)
        return in_shape, [with_extent(shape, axis, *extents) or (1,)] * count, []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        (shape,), count = in_shapes, self.num_outputs
        return _parts(self.axis % len(shape), [shape[self.axis] // count] * count)

    def forward(self, data: Array, *, call: Call) -> Any:
        shape = call.out_shapes[0]
        return [data[part].reshape(shape) for part in call.prepared]

    def backward(self, *grads: Array, call: Call) -> Array:
        d_data = call.gradient()
        for part, grad in zip(call.prepared, grads, strict=True):
            view = d_data[part]
            view[...] = grad.reshape(view.shape)
        return d_data

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(2, 6, 3))
        yield Sample("halves", [data], {"num_outputs": 2})
        yield Sample("squeezed", [data], {"num_outputs": 3, "axis": -1, "squeeze_axis": True})
        yield Sample("one part", [data], {"num_outputs": 1})
        yield Sample("unequal parts", [data], {"num_outputs": 4}, raises=ShapeError)
