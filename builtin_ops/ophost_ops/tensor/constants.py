"""Operators whose result depends on no array's values.

Graphs use those without inputs; `nd.zeros`, `nd.arange` and kin are the host's own functions.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import Array, Call, DType, Param, ParameterError, Sample, Shape, register
from ophost_ops.tensor.base import SameShape, TensorOp, filled, silently, store

Device = Annotated[Any, Param("Accepted, and changes nothing: the current context is used.")]
ResultType = Annotated[DType, Param("The result's dtype.")]
_FLOAT32 = np.dtype(np.float32)


class _Filled(TensorOp):
    shape: Annotated[tuple[int, ...], Param("The result's shape.", min=0)] = ()
    ctx: Device = ""
    dtype: ResultType = _FLOAT32
    arguments = ()
    shape_parameter = "shape"

    def output_shape(self, *shapes: Shape) -> Shape:
        return self.shape or (1,)

    def infer_type(self, in_type: Any) -> Any:
        return [], [self.dtype], []

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [], {"shape": (2, 3), "ctx": "gpu(0)", "dtype": "int32"})


@register("_zeros")
class Zeros(_Filled):
    """An array of zeros.

    >>> nd.Custom(op_type="_zeros", shape=2).asnumpy().tolist()
    [0.0, 0.0]
    """

    def forward(self, *, call: Call) -> Array:
        return filled(call.output(), 0)


@register("_ones")
class Ones(_Filled):
    """An array of ones.

    >>> nd.Custom(op_type="_ones", shape=2).asnumpy().tolist()
    [1.0, 1.0]
    """

    def forward(self, *, call: Call) -> Array:
        return filled(call.output(), 1)


@register("_full")
class Full(_Filled):
    """An array with one value everywhere.

    >>> nd.Custom(op_type="_full", shape=2, value=7).asnumpy().tolist()
    [7.0, 7.0]
    """

    value: Annotated[int | float, Param("The value.", runtime=True)]

    @silently
    def forward(self, *, call: Call) -> Array:
        return store(call.xp.array(self.value), call.output())

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [], {"shape": (2, 3), "value": -1.5})


@register("_arange")
class Arange(TensorOp):
    """The numbers from `start` up to `stop`, or from 0 up to `start` if there is no `stop`.

    >>> nd.Custom(op_type="_arange", start=1, stop=4, step=2, repeat=2).asnumpy().tolist()
    [1.0, 1.0, 3.0, 3.0]
    """

    start: Annotated[int | float, Param("The first number.")]
    stop: Annotated[int | float | None, Param("The limit, which is left out.")] = None
    step: Annotated[int | float, Param("The distance between numbers.")] = 1
    repeat: Annotated[int, Param("How often each number appears.", min=1)] = 1
    infer_range: Annotated[bool, Param("Accepted only if there is a `stop`.")] = False
    ctx: Device = ""
    dtype: ResultType = _FLOAT32
    arguments = ()

    def validate(self) -> None:
        if self.infer_range and self.stop is None:
            raise ParameterError("infer_range is not offered. Give a stop.")
        first, stop = self._bounds()
        if not 0 < abs(self.step) < math.inf or not math.isfinite((stop - first) / self.step):
            raise ParameterError(f"cannot count from {first} to {stop} by {self.step}")

    def _bounds(self) -> tuple[float, float]:
        return (0, self.start) if self.stop is None else (self.start, self.stop)

    def output_shape(self, *shapes: Shape) -> Shape:
        first, stop = self._bounds()
        return (max(math.ceil((stop - first) / self.step), 0) * self.repeat,)

    def infer_type(self, in_type: Any) -> Any:
        return [], [self.dtype], []

    @silently
    def forward(self, *, call: Call) -> Array:
        out = call.output()
        return store(call.xp.arange(out.size) // self.repeat * self.step + self._bounds()[0], out)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("downwards", [], {"start": 2, "stop": -1, "step": -0.75, "repeat": 2})
        yield Sample("from zero", [], {"start": 3, "dtype": "int64"})
        yield Sample("no step", [], {"start": 3, "step": 0}, raises=ParameterError)


@register("_linspace")
class Linspace(TensorOp):
    """`num` evenly spaced numbers from `start` to `stop`.

    >>> nd.Custom(op_type="_linspace", start=1, stop=2, num=3).asnumpy().tolist()
    [1.0, 1.5, 2.0]
    """

    start: Annotated[float, Param("The first number.")]
    stop: Annotated[float, Param("The limit.")]
    num: Annotated[int, Param("How many numbers there are.", min=0)]
    endpoint: Annotated[bool, Param("Whether the last number is `stop` itself.")] = True
    ctx: Device = ""
    dtype: ResultType = _FLOAT32
    arguments = ()

    def output_shape(self, *shapes: Shape) -> Shape:
        return (self.num,)

    def infer_type(self, in_type: Any) -> Any:
        return [], [self.dtype], []

    @silently
    def forward(self, *, call: Call) -> Array:
        out = call.output()  # first, as it refuses an absurd size
        return store(call.xp.linspace(self.start, self.stop, self.num, endpoint=self.endpoint), out)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("downwards", [], {"start": 2, "stop": -1, "num": 4, "endpoint": False})


@register("_eye")
class Eye(TensorOp):
    """A matrix with ones on one diagonal, and zeros elsewhere.

    >>> nd.Custom(op_type="_eye", N=2, M=3, k=1).asnumpy().tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """

    N: Annotated[int, Param("The number of rows.", min=0)]
    M: Annotated[int, Param("The number of columns. 0 stands for `N`.", min=0)] = 0
    k: Annotated[int, Param("How far the diagonal lies above the main one.")] = 0
    ctx: Device = ""
    dtype: ResultType = _FLOAT32
    arguments = ()

    def output_shape(self, *shapes: Shape) -> Shape:
        return self.N, self.M or self.N

    def infer_type(self, in_type: Any) -> Any:
        return [], [self.dtype], []

    def forward(self, *, call: Call) -> Any:
        out = call.output()
        out.fill(0)
        (rows, columns), top, left = out.shape, max(-self.k, 0), max(self.k, 0)
        if (length := min(rows - top, columns - left)) > 0:
            out.reshape(-1)[top * columns + left :: columns + 1][:length] = 1
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("below the diagonal", [], {"N": 3, "M": 2, "k": -1, "dtype": "int32"})


class _OfShape(TensorOp):
    non_differentiable = ("data",)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [rng.normal(size=(2, 3))])


@register("zeros_like")
class ZerosLike(SameShape, _OfShape):
    """Zeros with the input's shape and dtype.

    >>> nd.zeros_like(nd.array([3, np.nan])).asnumpy().tolist()
    [0.0, 0.0]
    """

    inplace = (("data", "output"),)

    def forward(self, data: Array, *, call: Call) -> Array:
        return filled(call.output(), 0)


@register("ones_like")
class OnesLike(SameShape, _OfShape):
    """Ones with the input's shape and dtype.

    >>> nd.ones_like(nd.array([3, np.nan])).asnumpy().tolist()
    [1.0, 1.0]
    """

    inplace = (("data", "output"),)

    def forward(self, data: Array, *, call: Call) -> Array:
        return filled(call.output(), 1)


@register("shape_array")
class ShapeArray(_OfShape):
    """The input's shape, as int64.

    >>> nd.shape_array(nd.zeros((2, 3))).asnumpy().tolist()
    [2, 3]
    """

    def output_shape(self, *shapes: Shape) -> Shape:
        return (len(shapes[0]),)

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [np.int64], []

    def forward(self, data: Array, *, call: Call) -> Any:
        return call.xp.array(data.shape, np.int64)


@register("size_array")
class SizeArray(_OfShape):
    """The number of the input's elements, as int64.

    >>> nd.size_array(nd.zeros((2, 3))).asnumpy().tolist()
    [6]
    """

    def output_shape(self, *shapes: Shape) -> Shape:
        return (1,)

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [np.int64], []

    def forward(self, data: Array, *, call: Call) -> Any:
        return call.xp.array([data.size], np.int64)
