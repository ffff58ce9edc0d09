"""Three operators for each distribution: with a shape, like an array, and from arrays."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    CLibrary,
    DataError,
    DType,
    DTypeError,
    Param,
    ParameterError,
    Sample,
    ShapeError,
    register,
)
from ophost_ops.random.distributions import DISTRIBUTIONS, NORMAL, UNIFORM, Distribution, fault_in

_blocks = CLibrary(Path(__file__).with_name("blocks.c"))
_FLOAT32 = np.dtype(np.float32)
_FEW = 64  # NumPy has drawn this many before a call has reached the C
_MODERATE = 1e37  # float32 arithmetic on parameters up to this cannot overflow

FloatType = Annotated[DType | None, Param("A float type; float32 by default.")]


def _float_type(dtype: DType | None) -> DType:
    if dtype is not None and dtype not in FLOATS:
        raise ParameterError(f"dtype should be a float type, but is {dtype}")
    return _FLOAT32 if dtype is None else dtype


class _Sampler(ArrayOp):
    distribution: ClassVar[Distribution]
    writes_everything = True

    def _fill(self, call: Call, values: list[Any], refusal: type[Exception]) -> Array:
        if fault := fault_in(self.distribution, values):
            raise refusal(fault)
        out = call.output()
        with np.errstate(all="ignore"):
            out[...] = self.distribution.draw(call.rng, out.shape, out.dtype, *values)
        return out


class _FromNumbers(_Sampler):
    def forward(self, *like: Array, call: Call) -> Array:
        values = [getattr(self, parameter.name) for parameter in self.distribution.parameters]
        return self._fill(call, values, ParameterError)


class _Quick(_FromNumbers):
    """float32 has faster ways. Bad parameters take the general one, which says what is wrong."""

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> tuple[Any, int] | None:
        shape, dtype = self.infer_shape(in_shapes)[1][0], self.infer_type(in_dtypes)[1][0]
        return (shape, int(np.prod(shape, dtype=object))) if dtype == _FLOAT32 else None


class _Uniform(_Quick):
    def forward(self: Any, *like: Array, call: Call) -> Any:
        low, high = self.low, self.high
        if call.prepared and -_MODERATE <= low <= high <= _MODERATE:
            shape, size = call.prepared
            if size <= _FEW and low == 0.0 and high == 1.0:
                return call.rng.random(shape, _FLOAT32)
            out = call.output()
            _blocks.uniform(out, size, call.rng.bit_generator.random_raw(), low, high)
            return out
        return super().forward(call=call)


class _Normal(_Quick):
    def forward(self: Any, *like: Array, call: Call) -> Any:
        loc, scale = self.loc, self.scale
        if call.prepared and -_MODERATE <= loc <= _MODERATE and 0.0 <= scale <= _MODERATE:
            shape, size = call.prepared
            if size <= _FEW and loc == 0.0 and scale == 1.0:
                return call.rng.standard_normal(shape, _FLOAT32)
            out = call.output()
            _blocks.normal(out, size, call.rng.bit_generator.random_raw(), loc, scale)
            return out
        return super().forward(call=call)


class Shaped(ArrayOp):
    """A sampler without inputs. These fields follow those of a later base class, as in MXNet."""

    shape: Annotated[tuple[int, ...], Param("The shape of the result.", min=0)] = (1,)
    dtype: FloatType = None
    ctx: Annotated[Any, Param("Has no effect in a graph.")] = ""
    arguments = ()
    shape_parameter = "shape"

    def infer_shape(self, in_shape: Any) -> Any:
        return [], [self.shape or (1,)], []

    def infer_type(self, in_type: Any) -> Any:
        return [], [_float_type(self.dtype)], []

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("few", [], {"shape": (2, 3)})
        yield Sample("many", [], {"shape": (7, 11)})
        yield Sample("float16", [], {"shape": 3, "dtype": "float16"})
        yield Sample("integers", [], {"dtype": "int32"}, raises=ParameterError)


class _Like(ArrayOp):
    non_differentiable = ("data",)
    same_shape = True
    dtypes = FLOATS

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield Sample("matrix", [np.ones((7, 11), np.float32)])
        yield Sample("integers", [np.ones(2, np.int32)], raises=DTypeError)


class _FromArrays(_Sampler):
    shape: Annotated[tuple[int, ...], Param("The shape drawn for each element.", min=0)] = ()
    dtype: FloatType = None

    def infer_shape(self, in_shape: Any) -> Any:
        first = in_shape[0]
        return [first] * len(in_shape), [(*first, *self.shape)], []

    def infer_type(self, in_type: Any) -> Any:
        return in_type, [_float_type(self.dtype)], []

    def forward(self, *parameters: Array, call: Call) -> Array:
        spread = (..., *[None] * len(self.shape))
        return self._fill(call, [x.astype(np.float64)[spread] for x in parameters], DataError)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        count = len(cls.arguments)
        parameters = list(np.sort(rng.uniform(0.1, 1, (count, 2, 3)), axis=0))
        yield Sample("one each", parameters)
        yield Sample("several each", parameters, {"shape": (4, 5), "dtype": "float64"})
        yield Sample("NaN", [np.full(2, np.nan)] * count, raises=DataError)
        if count > 1:
            yield Sample("unlike", [np.ones(2), np.ones(3)], raises=ShapeError)


def _define(row: Distribution) -> None:
    # A count that is given as an integer stays one, or MXNet could not read the saved graph.
    kinds = {int: int | float, float: float}
    fields = {
        p.name: Annotated[kinds[type(p.default)], Param(p.doc, runtime=True)]
        for p in row.parameters
    }
    members = {"__annotations__": fields, **{p.name: p.default for p in row.parameters}}
    base = {UNIFORM: _Uniform, NORMAL: _Normal}.get(row, _FromNumbers)
    numbers = type("Parameters", (base,), members)
    inputs = tuple(p.input or p.name for p in row.parameters)
    narrow = ", ".join(map(str, row.narrow))
    arrays = ", ".join(f"nd.full(2, {value})" for value in row.narrow)

    def add(name: str, bases: Any, aliases: list[str], doc: str, call: str, **more: Any) -> None:
        doc = f"{row.doc}{doc}\n\n>>> nd.{call}.round().asnumpy().tolist()\n{[row.certain] * 2}"
        own = {"__doc__": doc, "__module__": __name__, "distribution": row, **more}
        register(name, aliases=aliases)(type(name.title().replace("_", ""), bases, own))

    name = row.name
    old = [name] if row in (UNIFORM, NORMAL) else []
    example = f"random_{name}({narrow}, shape=2)"
    add(f"_random_{name}", (Shaped, numbers), [*old, f"random_{name}"], ".", example)
    doc = ", in the shape and dtype of `data`."
    example = f"random.{name}_like(nd.ones(2), {narrow})"
    add(f"_random_{name}_like", (_Like, numbers), [], doc, example)
    doc = ", for each element of the inputs.\n\nAs in MXNet, the inputs' gradients are zero."
    example, more = f"sample_{name}({arrays})", {"arguments": inputs, "non_differentiable": inputs}
    add(f"_sample_{name}", (_FromArrays,), [f"sample_{name}"], doc, example, **more)


for _row in DISTRIBUTIONS:
    _define(_row)
