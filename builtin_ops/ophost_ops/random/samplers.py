"""Arrays of random numbers, drawn from the stream that `ophost.random.seed` restarts."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import FLOATS, Array, ArrayOp, Call, Param, ParameterError, Sample, register


class _Distribution(ArrayOp):
    arguments = ()
    shape_parameter = "shape"
    writes_everything = True


class _Result(_Distribution):
    # Apart, so that these fields follow a distribution's own, as they do in MXNet.
    shape: Annotated[tuple[int, ...], Param("The shape of the result.", min=0)] = (1,)
    dtype: Annotated[np.dtype[Any] | None, Param("A float type; float32 by default.")] = None
    ctx: Annotated[str, Param("Has no effect in a graph.")] = ""

    def infer_shape(self, in_shape: Any) -> Any:
        return [], [self.shape], []

    def infer_type(self, in_type: Any) -> Any:
        dtype = np.dtype(self.dtype or "float32")
        if dtype not in FLOATS:
            raise ParameterError(f"dtype should be a float type, but is {dtype}")
        return [], [dtype], []

    def _draw(self, call: Call, method: Any, shift: float, scale: float) -> Array:
        if not math.isfinite(shift + scale):
            raise ParameterError("the parameters of the distribution should be finite")
        out = call.output()
        # NumPy has no float16 generator.
        values = out if out.dtype != np.float16 else call.scratch(out.shape, np.float32)
        method(dtype=values.dtype, out=values)
        with np.errstate(over="ignore"):
            values *= scale
            return np.add(values, shift, out=out, casting="same_kind")


class _Bounds(_Distribution):
    low: Annotated[float, Param("The lower end.", runtime=True)] = 0.0
    high: Annotated[float, Param("The upper end.", runtime=True)] = 1.0


class _Moments(_Distribution):
    loc: Annotated[float, Param("The mean.", runtime=True)] = 0.0
    scale: Annotated[float, Param("The standard deviation.", min=0, runtime=True)] = 1.0


@register("_random_uniform", aliases=["uniform", "random_uniform"])
class Uniform(_Result, _Bounds):
    """Numbers spread evenly from `low` to `high`, which only rounding can reach.

    >>> nd.random.uniform(2, 3, shape=(2,)).floor().asnumpy().tolist()
    [2.0, 2.0]
    """

    def forward(self, *, call: Call) -> Array:
        return self._draw(call, call.rng.random, self.low, self.high - self.low)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [], {"low": -1, "high": 3, "shape": (2, 3)})
        yield Sample("integers", [], {"dtype": "int32"}, raises=ParameterError)


@register("_random_normal", aliases=["normal", "random_normal"])
class Normal(_Result, _Moments):
    """Numbers from a normal distribution.

    >>> nd.random.normal(5, 0, shape=(2,)).asnumpy().tolist()
    [5.0, 5.0]
    """

    def forward(self, *, call: Call) -> Array:
        return self._draw(call, call.rng.standard_normal, self.loc, self.scale)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("float16", [], {"scale": 2, "shape": (2, 3), "dtype": "float16"})
        yield Sample("negative scale", [], {"scale": -1}, raises=ParameterError)
