"""Random integers, categories and orders."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    DataError,
    DType,
    Param,
    ParameterError,
    Sample,
    register,
)
from ophost_ops.random.distributions import COUNTS
from ophost_ops.random.samplers import Shaped

_INT32 = np.dtype(np.int32)
_CHUNK = 16  # as in counts.c


class _Range(ArrayOp):
    low: Annotated[int, Param("The least value.", runtime=True)]
    high: Annotated[int, Param("One more than the greatest.", runtime=True)]


@register("_random_randint", aliases=["random_randint"])
class RandInt(Shaped, _Range):
    """Integers spread evenly from `low` up to `high`, which is left out.

    >>> nd.random.randint(4, 5, shape=2).asnumpy().tolist()
    [4, 4]
    """

    dtype: Annotated[DType | None, Param("An integer type; int32 by default.")] = None

    def infer_type(self, in_type: Any) -> Any:
        dtype = _INT32 if self.dtype is None else self.dtype
        if dtype.kind not in "iu":
            raise ParameterError(f"dtype should be an integer type, but is {dtype}")
        return [], [dtype], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        limits = np.iinfo(self.infer_type([])[1][0])
        return limits.dtype, limits.min, limits.max

    def forward(self, *, call: Call) -> Any:
        dtype, least, most = call.prepared
        if not least <= self.low < self.high <= most + 1:
            raise ParameterError(
                f"low should be below high, and all between should fit in {dtype}, "
                f"but they are {self.low} and {self.high}"
            )
        out = call.output()  # which refuses a size that cannot fit in memory
        out[...] = call.rng.integers(self.low, self.high, out.shape, dtype)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [], {"low": -3, "high": 4, "shape": (2, 3)})
        yield Sample("wide", [], {"low": 0, "high": 2**40, "dtype": "int64"})
        yield Sample("too wide", [], {"low": 0, "high": 2**40}, raises=ParameterError)
        yield Sample("no values", [], {"low": 5, "high": 5}, raises=ParameterError)


@register("_sample_multinomial", aliases=["sample_multinomial"])
class Multinomial(ArrayOp):
    """Positions along the last axis of `data`, each drawn with the probability that stands there.

    A row that does not sum to 1 is drawn from in proportion. `get_prob` adds the logarithm of each
    drawn element of `data`, which has a gradient.

    >>> nd.random.multinomial(nd.array([[0, 1], [1, 0]]), shape=2).asnumpy().tolist()
    [[1, 1], [0, 0]]
    """

    shape: Annotated[tuple[int, ...], Param("The shape drawn for each row.", min=0)] = ()
    get_prob: Annotated[bool, Param("Whether to return the log-probabilities too.")] = False
    dtype: Annotated[DType, Param("The dtype of the positions.")] = _INT32
    dtypes = FLOATS
    writes_everything = True

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output0", "output1") if self.get_prob else ("output",)

    @property
    def non_differentiable(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.get_prob else ("data",)

    @property
    def backward_needs(self) -> tuple[str, ...]:
        return ("data", "output0") if self.get_prob else ()

    def infer_shape(self, in_shape: Any) -> Any:
        *rows, classes = in_shape[0]
        is_float = self.dtype.kind == "f"
        most = 2 ** (np.finfo(self.dtype).nmant + 1) if is_float else np.iinfo(self.dtype).max
        if classes - 1 > most:
            raise ParameterError(f"{self.dtype} cannot hold each of {classes} positions")
        return in_shape, [(*rows, *self.shape) or (1,)] * len(self.outputs), []

    def infer_type(self, in_type: Any) -> Any:
        inputs = super().infer_type(in_type)[0]
        return inputs, [self.dtype, in_type[0]][: len(self.outputs)], []

    def _table(self, data: Array) -> tuple[Array, tuple[int, int]]:
        """The data as rows, and the shape that has a row of draws for each."""
        rows = math.prod(data.shape[:-1])
        return data.reshape(rows, data.shape[-1]), (rows, math.prod(self.shape))

    def forward(self, data: Array, *, call: Call) -> Any:
        (table, draws), out = self._table(data), call.output()
        chosen = _covering(table, call.rng.random(draws))
        out[...] = chosen.reshape(out.shape)
        if not self.get_prob:
            return out
        return out, np.log(np.take_along_axis(table, chosen, 1)).reshape(out.shape)

    def backward(self, *arrays: Array) -> Any:
        _, grad, data, positions = arrays  # it runs only with get_prob
        table, draws = self._table(data)
        chosen = positions.reshape(draws).astype(np.intp)
        shares = grad.reshape(draws) / np.take_along_axis(table, chosen, 1).astype(np.float64)
        flat = chosen + np.arange(len(table))[:, None] * table.shape[1]
        sums = np.bincount(flat.ravel(), shares.ravel(), data.size)
        with np.errstate(over="ignore"):
            return sums.astype(data.dtype).reshape(data.shape)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.dirichlet([9] * 4, (2, 3))
        yield Sample("one each", [data])
        yield Sample("one row", [data[0, 0]], {"dtype": "float32"})
        yield Sample("probabilities", [data], {"shape": 5, "get_prob": True})
        yield Sample("negative", [-data], raises=DataError)
        yield Sample("zeros", [0 * data], raises=DataError)


def _covering(table: Array, points: Array) -> Array:
    """For each point from 0 to 1, the position that covers it in its row of probabilities."""
    (rows, classes), chosen = table.shape, np.empty(points.shape, np.int64)
    ends = np.empty((rows, -(-classes // _CHUNK)))
    if table.size:
        table = np.ascontiguousarray(table, np.float32 if table.itemsize < 4 else None)
        COUNTS.choose(table, table.itemsize, points, ends, chosen, rows, classes, points.shape[1])
    if rows and (not classes or np.count_nonzero(np.isnan(ends[:, -1]))):
        raise DataError("each row should hold finite probabilities: none negative, not all 0")
    return chosen


@register("_shuffle", aliases=["shuffle"])
class Shuffle(ArrayOp):
    """The array with its first axis in a random order.

    >>> nd.random.shuffle(nd.array([1, 2, 3])).sort().asnumpy().tolist()
    [1.0, 2.0, 3.0]
    """

    hidden_outputs = ("order",)
    writes_everything = True

    def infer_shape(self, in_shape: Any) -> Any:
        return in_shape, [in_shape[0], in_shape[0][:1]], []

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [in_type[0], np.int64], []

    def forward(self, data: Array, *, call: Call) -> Any:
        order = call.rng.permutation(len(data))
        return np.take(data, order, 0, call.output(), "clip"), order  # "raise" would buffer

    def backward(self, grad: Array, order: Array, *, call: Call) -> Array:
        result = call.gradient()
        result[order] = grad
        return result

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("rows", [rng.normal(size=(5, 2))])
        yield Sample("no rows", [np.empty((0, 2))])
