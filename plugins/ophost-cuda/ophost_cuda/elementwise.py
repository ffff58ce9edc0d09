"""A kernel for every `@elementwise` operator, compiled from its functions of numbers."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numba import cuda
from numba.core import errors as numba_errors
from numba.cuda.core import errors as cuda_errors

from ophost import Array, Call, ContractError, DType, Elementwise, Shape
from ophost_cuda.launching import launch
from ophost_cuda.translation import Translator

_COMPILER_ERRORS = (numba_errors.NumbaError, cuda_errors.NumbaError)
# A kernel takes a fixed list of arguments, so its text is made for each. It has only our names.
_LOOP = """
def loop({parameters}):
    for index in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        out[index] = {factor}formula({operands})
"""


@functools.lru_cache(maxsize=1024)
def _loop(function: Any, is_array: tuple[bool, ...], is_derivative: bool, dtype: DType) -> Any:
    names = [f"x{position}" for position in range(len(is_array))]
    text = _LOOP.format(
        parameters=", ".join(["grad"] * is_derivative + names + ["out"]),
        operands=", ".join(f"{x}[index]" if a else x for x, a in zip(names, is_array, strict=True)),
        factor="grad[index] * " if is_derivative else "",
    )
    namespace = {"__name__": __name__, "cuda": cuda, "formula": Translator(dtype.type)(function)}
    exec(text, namespace)
    return cuda.jit(namespace["loop"])


class GpuElementwise(Elementwise):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        return None

    def forward(self, *inputs: Array, call: Call) -> Array:
        known = dict(zip(self.arguments, inputs, strict=True))
        return self._evaluate(self.scalar_function, known, None, call.output(), call)

    def backward(self, grad: Array, *needs: Array, call: Call) -> Any:
        if not self.scalar_derivatives:
            return super().backward(grad, call=call)  # which says that there is none
        known = dict(zip(self.backward_needs or (), needs, strict=True))
        return [
            self._slope(derivative, known, grad, shape, call) if call.wants(index) else None
            for index, (derivative, shape) in enumerate(
                zip(self.scalar_derivatives, call.in_shapes, strict=True)
            )
        ]

    def _slope(
        self, derivative: Any, known: Mapping[str, Array], grad: Array, shape: Shape, call: Call
    ) -> Any:
        terms = self._evaluate(derivative, known, grad, call.scratch(grad.shape, grad.dtype), call)
        if shape == grad.shape:
            return terms
        padded: Sequence[int] = (1,) * (grad.ndim - len(shape)) + shape
        stretched = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
        return terms.sum(stretched, np.float64).astype(grad.dtype).reshape(shape)

    def _evaluate(
        self, function: Any, known: Mapping[str, Array], grad: Array | None, out: Array, call: Call
    ) -> Array:
        names, fields = _parameter_names(function), self.fields()
        operands: list[Any] = [] if grad is None else [grad.ravel()]
        for name in names:
            if name in fields:
                kind = fields[name].kind
                operands.append((out.dtype.type if kind is float else kind)(getattr(self, name)))
            else:
                whole = np.broadcast_to(known[name], out.shape)
                operands.append(call.xp.ascontiguousarray(whole).ravel())
        is_array = tuple(name not in fields for name in names)
        loop = _loop(function, is_array, grad is not None, out.dtype)
        try:
            launch(loop, out.size, *operands, out.ravel())
        except _COMPILER_ERRORS as error:
            raise ContractError(
                f"{function.__name__} cannot be compiled for the GPU. Use arithmetic and the "
                f"functions of `math`, or call it on cpu(). numba says: {error}"
            ) from None
        return out


@functools.lru_cache(maxsize=1024)
def _parameter_names(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function, follow_wrapped=False).parameters)
