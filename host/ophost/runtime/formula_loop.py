"""A parallel, vectorised loop that applies a scalar function to broadcast arrays."""

import re
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import NumbaError, TypingError, UnsupportedBytecodeError
from numba.extending import intrinsic

from ophost.errors import ContractError
from ophost.runtime.broadcast import Layout, gather
from ophost.runtime.callee import compile_callee
from ophost.runtime.dtypes import Array, DType
from ophost.runtime.formula import NUMBER, compile_formula
from ophost.runtime.jit import cache_beside, compile_uncached, tagged
from ophost.runtime.kernel import parallel_for

_BLOCK = 8192  # elements for each task; gathered inputs of this length stay in the cache
_WORK_PER_ELEMENT = 4
# One vector's chain of multiply-adds leaves the processor waiting, so run several at once.
_INTERLEAVE = 4
COMPILER_ERRORS = (NumbaError, UnsupportedBytecodeError)


class FormulaLoop:
    """Computes `function` for each element, of one dtype. It is compiled by its first call.

    is_array: for each parameter of the function, whether it is the next array or the next scalar.
    is_scaled: one more array comes first, by which the function's value is multiplied.
    """

    def __init__(
        self, function: Any, is_array: tuple[bool, ...], is_scaled: bool, dtype: DType
    ) -> None:
        self.function, self.is_array, self._real = function, is_array, numba.from_dtype(dtype)
        self.formula = formula = compile_formula(function, self._real)
        self.is_scaled = is_scaled
        apply = _applier(formula, is_array, is_scaled)

        def run_block(
            index: int, sources: Any, extents: Array, strides: Array, scalars: Any, out: Array
        ) -> None:
            start = index * _BLOCK
            count = min(_BLOCK, out.size - start)
            gathered = 0
            for source in sources:
                gathered += source.size != out.size
            spare = np.empty((len(sources), count if gathered else 0), out.dtype)
            for k in range(len(sources)):
                if sources[k].size != out.size:
                    gather(sources[k], extents, strides[k], start, spare[k])
            apply(sources, spare, scalars, out, start, count)

        body = compile_callee(tagged(run_block))

        def run(sources: Any, extents: Array, strides: Array, scalars: Any, out: Array) -> None:
            arguments = (sources, extents, strides, scalars, out)
            parallel_for(body, -(-out.size // _BLOCK), arguments, work=out.size * _WORK_PER_ELEMENT)

        self.dispatcher = compile_uncached(tagged(run))
        cache_beside(tagged(function, run), self.dispatcher)

    def __call__(
        self, arrays: Sequence[Array], layout: Layout, scalars: tuple[Any, ...], out: Array
    ) -> Array:
        """Fill `out`, which may be one of the arrays. They are contiguous and read-only."""
        sources = tuple([array.ravel() for array in arrays])
        try:
            self.dispatcher(sources, *layout, scalars, out.ravel())
        except COMPILER_ERRORS:
            self.explain(scalars)
            raise
        return out

    def explain(self, scalars: tuple[Any, ...]) -> None:
        """Compile the function alone, so that the error does not come wrapped in the loop's."""
        try:
            compiled_formula(self.formula, self.is_array, self._real, map(numba.typeof, scalars))
        except COMPILER_ERRORS as error:
            noise = r"\x1b\[[\d;]*m|Failed in nopython mode pipeline.*\n|\nDuring: .*"
            cause = re.sub(r"\n\s*\n", "\n", re.sub(noise, "", str(error))).strip()
            raise ContractError(
                f"numba cannot compile {self.function.__name__}, which should compute a number "
                f"from numbers with arithmetic, `math`, NumPy's ufuncs and such functions: {cause}"
            ) from None


def merged(is_array: Sequence[bool], elements: Any, scalars: Any) -> list[Any]:
    elements, scalars = iter(elements), iter(scalars)
    return [next(elements if flag else scalars) for flag in is_array]


def compiled_formula(formula: Any, is_array: Sequence[bool], real: Any, scalar_types: Any) -> Any:
    signature = tuple(merged(is_array, [real] * len(is_array), scalar_types))
    formula.compile(signature)
    compiled = formula.overloads[signature]
    if not isinstance(compiled.signature.return_type, NUMBER):
        raise TypingError(f"it returns {compiled.signature.return_type}")
    return compiled


def _applier(formula: Any, is_array: tuple[bool, ...], is_scaled: bool) -> Any:
    """The inner loop. A source shorter than `out` is read from its row of `spare`."""

    def apply(
        typing: Any, sources: Any, spare: Any, scalars: Any, out: Any, start: Any, count: Any
    ) -> Any:
        real = out.dtype
        compiled = compiled_formula(formula, is_array, real, scalars)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def view(kind: Any, value: Any) -> Any:
                return context.make_array(kind)(context, builder, value)

            context.add_linking_libs([compiled.library])
            rows, result = view(spare, values[1]), view(out, values[3])
            first, length = values[4:]
            pointers = []
            for k, value in enumerate(cgutils.unpack_tuple(builder, values[0])):
                source = view(sources[k], value)
                is_whole = builder.icmp_signed("==", source.nitems, result.nitems)
                row = builder.gep(rows.data, [builder.mul(length, length.type(k))])
                pointers.append(builder.select(is_whole, builder.gep(source.data, [first]), row))
            target = builder.gep(result.data, [first])
            numbers = cgutils.unpack_tuple(builder, values[2], len(scalars))

            with cgutils.for_range(builder, length) as loop:
                loads = [builder.load(builder.gep(pointer, [loop.index])) for pointer in pointers]
                arguments = merged(is_array, loads[is_scaled:], numbers)
                y = context.call_internal(builder, compiled.fndesc, compiled.signature, arguments)
                y = context.cast(builder, y, compiled.signature.return_type, real)
                y = builder.fmul(loads[0], y) if is_scaled else y
                store = builder.store(y, builder.gep(target, [loop.index]))
                latch = builder.block
            declare_independent(builder.module, latch.terminator, [*loads, store])
            return context.get_dummy_value()

        return types.none(sources, spare, scalars, out, types.int64, types.int64), generate

    return intrinsic(apply)


class _Distinct(ir.MDValue):  # type: ignore[misc]
    """Metadata with an identity, which llvmlite has no way to write."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, module: Any) -> None:
        super().__init__(module, (), name=str(len(module.metadata)))

    def descr(self, text: list[str]) -> None:
        text.append("distinct ")
        super().descr(text)


def declare_independent(module: Any, back_edge: Any, accesses: Sequence[Any]) -> None:
    """Tell LLVM that no iteration reads what another writes.

    It would otherwise test whether the arrays overlap, and run a scalar loop for `out=x`.
    """
    group, loop = _Distinct(module), _Distinct(module)
    for access in accesses:
        access.set_metadata("llvm.access.group", group)
    loop.operands = (
        loop,
        module.add_metadata(["llvm.loop.parallel_accesses", group]),
        module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(_INTERLEAVE)]),
    )
    back_edge.set_metadata("llvm.loop", loop)
