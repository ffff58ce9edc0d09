"""Operators made from a function of numbers."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np

from ophost.contract.array_op import ArrayOp
from ophost.contract.call import Call
from ophost.contract.params import REQUIRED, Field, type_text
from ophost.contract.sample import Sample
from ophost.errors import ContractError, ShapeError
from ophost.function_op import Declared, read_signature, register_function
from ophost.runtime.broadcast import Layout, layout_of
from ophost.runtime.dtypes import FLOATS, Array, DType, Shape

if TYPE_CHECKING:
    from numpy.random import Generator

    from ophost.runtime.formula_loop import FormulaLoop

Function = Callable[..., Any]
Interval = tuple[float, float]
_SAMPLE_VALUES = {float: 0.75, int: 2, bool: True}


class CompiledLoop(NamedTuple):
    """`int loop(int64_t count, const T **arrays, const int64_t *parameters, T *out)`, for C.

    It returns 0, unless the function raises. `out` may be one of the arrays.
    """

    address: int
    parameters: list[int]


class _Formula:
    """A scalar function, with what each of its parameters stands for."""

    def __init__(
        self, function: Function, names: Sequence[str], declared: Declared, is_derivative: bool
    ) -> None:
        self._function, self._is_derivative = function, is_derivative
        self._is_array = tuple(name not in declared.annotations for name in names)
        self._scalars = [name for name in names if name in declared.annotations]
        self.arrays = [name for name in names if name not in declared.annotations]
        self._loops: dict[DType, FormulaLoop] = {}
        self._blocks: dict[DType, Any] = {}

    def loop(self, dtype: DType) -> "FormulaLoop":
        if dtype not in self._loops:
            from ophost.runtime.formula_loop import FormulaLoop

            loop = FormulaLoop(self._function, self._is_array, self._is_derivative, dtype)
            self._loops.setdefault(dtype, loop)
        return self._loops[dtype]

    def _values(self, op: ArrayOp, dtype: DType) -> tuple[Any, ...]:
        fields, real = op.fields(), dtype.type
        scalars = []
        for name in self._scalars:
            kind = fields[name].kind
            scalars.append((real if kind is float else kind)(getattr(op, name)))
        return tuple(scalars)

    def apply(self, op: ArrayOp, arrays: Sequence[Array], layout: Layout, out: Array) -> Array:
        return self.loop(out.dtype)(arrays, layout, self._values(op, out.dtype), out)

    def for_blocks(self, op: ArrayOp, dtype: DType) -> CompiledLoop:
        from ophost.runtime.formula_block import block_compiler
        from ophost.runtime.formula_loop import COMPILER_ERRORS

        loop, values = self.loop(dtype), self._values(op, dtype)
        if dtype not in self._blocks:
            self._blocks.setdefault(dtype, block_compiler(loop))
        try:
            address = self._blocks[dtype](dtype.type(0), values)
        except COMPILER_ERRORS:
            loop.explain(values)
            raise
        words = b"".join(np.array(value).tobytes().ljust(8, b"\0") for value in values)
        return CompiledLoop(address, np.frombuffer(words, np.int64).tolist())


class Elementwise(ArrayOp):
    """The prop of an `@elementwise` function."""

    #: The author's function of numbers, and its derivative (or None) by each input.
    scalar_function: ClassVar[Function]
    scalar_derivatives: ClassVar[tuple[Function | None, ...]]
    _value: ClassVar[_Formula]
    _slopes: ClassVar[dict[int, _Formula]]
    _domains: ClassVar[list[Interval]]

    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def compiled_loop(self, dtype: DType, derivative: int | None = None) -> CompiledLoop:
        """The function on float32 or float64 arrays, to call from C while this class lives.

        With an input's index, the loop gives that input's gradient. Its arrays are then the
        incoming gradient and those of `derivative_reads`.
        """
        formula = self._value if derivative is None else self._slopes[derivative]
        return formula.for_blocks(self, np.dtype(dtype))

    def derivative_reads(self, index: int) -> list[str]:
        """The inputs, and perhaps "output", that the derivative by one input reads."""
        return list(self._slopes[index].arrays)

    def infer_shape(self, in_shape: Any) -> Any:
        if None in in_shape:
            return in_shape, [None], []
        try:
            return in_shape, [np.broadcast_shapes(*in_shape)], []
        except ValueError:
            raise ShapeError(
                f"cannot broadcast {' with '.join(map(str, in_shape))}: "
                "counted from the end, two extents should be equal or one of them 1"
            ) from None

    def infer_type(self, in_type: Any) -> Any:
        # One loop reads all the inputs, so those without a derivative have the same dtype too.
        known = next((dtype for dtype in in_type if dtype is not None), None)
        return super().infer_type([known] * len(in_type))

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        """The layout of the function's arrays, and those of the derivatives', by input."""
        result = np.broadcast_shapes(*in_shapes)
        shapes = dict(zip(self.arguments, in_shapes, strict=True)) | {"output": result}
        return layout_of(in_shapes, result), {
            index: layout_of([result, *(shapes[name] for name in slope.arrays)], result)
            for index, slope in self._slopes.items()
        }

    def forward(self, *inputs: Array, call: Call) -> Array:
        return self._value.apply(self, inputs, call.prepared[0], call.output())

    def backward(self, grad: Array, *needs: Array, call: Call) -> Any:
        if not self.scalar_derivatives:
            return super().backward()
        known = dict(zip(self.backward_needs or (), needs, strict=True))
        return [
            self._gradient(index, grad, known, call) if call.wants(index) else None
            for index in range(len(self.arguments))
        ]

    def _gradient(self, index: int, grad: Array, known: dict[str, Array], call: Call) -> Array:
        slope, layout, out = self._slopes[index], call.prepared[1][index], call.gradient(index)
        arrays = [grad, *(known[name] for name in slope.arrays)]
        if out.size == grad.size:
            return slope.apply(self, arrays, layout, out)
        terms = slope.apply(self, arrays, layout, call.scratch(grad.shape, grad.dtype))
        padded = (1,) * (grad.ndim - out.ndim) + out.shape
        stretched = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
        with np.errstate(all="ignore"):
            # NumPy sums pairwise along the last axis only, so float32 would lose digits.
            out[...] = terms.sum(stretched, np.float64).reshape(out.shape)
        return out

    @classmethod
    def samples(cls, rng: "Generator") -> Iterator[Sample]:
        fields, count = cls.fields(), len(cls.arguments)
        required = {name: _sample_value(f) for name, f in fields.items() if f.default is REQUIRED}
        calls: dict[str, tuple[list[Shape], Mapping[str, Any]]] = {
            "matrices": ([(3, 14)] * count, required),
            "empty": ([(0, 3)] * count, required),
        }
        if count > 1:
            calls["broadcast"] = ([(2, 1, 4), *[(3, 1)] * (count - 1)], required)
        if len(required) < len(fields):
            # A derivative that forgets a factor is right while that factor is 1.
            others = {name: _sample_value(field) for name, field in fields.items()}
            calls["other parameters"] = ([(2, 5)] * count, others)
        reason = "" if cls.scalar_derivatives else "the operator has no derivative"
        for name, (shapes, params) in calls.items():
            pairs = zip(cls._domains, shapes, strict=True)
            inputs = [rng.uniform(low, high, shape) for (low, high), shape in pairs]
            yield Sample(name, inputs, params, skip_gradient=reason)


def _sample_value(field: Field) -> Any:
    """A value within the field's bounds, and near its default if it has one."""
    if field.default is REQUIRED:
        value = _SAMPLE_VALUES[field.kind]
    elif field.kind is bool:
        return not field.default
    else:
        value = field.default + 1 if field.kind is int else 0.75 * field.default or 0.25
    if field.param.min is not None:
        value = max(value, field.param.min)
    return value if field.param.max is None else min(value, field.param.max)


def elementwise(
    function: Function | str | None = None,
    /,
    *,
    derivative: Function | Sequence[Function | None] | None = None,
    domain: Interval | Sequence[Interval] = (-2.0, 2.0),
) -> Any:
    """Register a function of numbers as a compiled, parallel operator on broadcast float arrays.

    Its positional parameters are the inputs, and its keyword-only ones are float, int or bool
    parameters. It is named after the function, or as in `@elementwise("name")`.

    derivative: a function for each input, or None for one whose gradient is zero. Each names what
        it reads: any of the inputs and parameters, and `output`.
    domain: the interval from which `check_op`'s samples are drawn, or one for each input.

    >>> @elementwise(derivative=lambda x, slope: 1 if x > 0 else slope)
    ... def leaky(x, *, slope: float = 0.25):
    ...     return x if x > 0 else slope * x
    >>> leaky(nd.array([-2, 3]), slope=0.5).asnumpy().tolist()
    [-1.0, 3.0]
    """
    if not callable(function):
        return functools.partial(_define, name=function, derivative=derivative, domain=domain)
    return _define(function, None, derivative, domain)


def _define(function: Function, name: str | None, derivative: Any, domain: Any) -> Any:
    names = _parameter_names(function)
    declared = read_signature(function)
    inputs, label = declared.arguments, name or function.__name__
    if not inputs or "output" in names:
        raise ContractError(f"{label} needs at least one input, and no parameter named 'output'")
    for parameter, annotation in declared.annotations.items():
        declared.annotations[parameter] = _as_runtime(label, parameter, annotation)

    listed = derivative if isinstance(derivative, list | tuple) else [derivative]
    derivatives = () if derivative is None else tuple(listed)
    domains = list(domain) if np.ndim(domain) == 2 else [domain] * len(inputs)
    if derivatives and len(derivatives) != len(inputs):
        raise ContractError(f"{label} needs a derivative, or None, for each of {', '.join(inputs)}")
    if np.shape(domains) != (len(inputs), 2):
        raise ContractError(f"{label}: domain should be (low, high), or one such for each input")
    slopes = {
        index: _Formula(each, _reads(label, each, names), declared, True)
        for index, each in enumerate(derivatives)
        if each is not None
    }
    read = {name for slope in slopes.values() for name in slope.arrays}
    return register_function(
        function,
        name,
        Elementwise,
        declared,
        scalar_function=staticmethod(function),
        scalar_derivatives=derivatives,
        _value=_Formula(function, names, declared, False),
        _slopes=slopes,
        _domains=domains,
        same_shape=len(inputs) == 1,
        inplace=tuple((each, "output") for each in inputs),
        backward_needs=tuple(each for each in (*inputs, "output") if each in read),
        non_differentiable=tuple(x for x, d in zip(inputs, derivatives, strict=False) if d is None),
    )


def _parameter_names(function: Any) -> list[str]:
    if not inspect.isfunction(function):
        raise ContractError(f"elementwise takes a `def` or a lambda, not {function!r}")
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
        raise ContractError(f"{function.__name__} should name each parameter, with no * or **")
    return list(parameters)


def _reads(label: str, derivative: Function, known: list[str]) -> list[str]:
    names = _parameter_names(derivative)
    for name in names:
        if name not in (*known, "output"):
            raise ContractError(
                f"a derivative of {label} takes {name!r}, but should name what it reads: "
                f"any of {', '.join(known)} and output"
            )
    return names


def _as_runtime(label: str, name: str, annotation: Any) -> Any:
    field = Field(name, annotation, REQUIRED)
    kind = float if field.kind in (Any, int | float) else field.kind
    if kind not in _SAMPLE_VALUES:
        raise ContractError(
            f"{label}: {name} should be a float, int or bool, not {type_text(kind)}"
        )
    return Annotated[kind, dataclasses.replace(field.param, runtime=True)]
