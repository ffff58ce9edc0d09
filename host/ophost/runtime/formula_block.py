"""A scalar function as a C loop over one block of elements, for other kernels to call."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ophost.runtime.formula_loop import FormulaLoop, compiled_formula, declare_independent, merged
from ophost.runtime.jit import cache_beside, compile_uncached, tagged

_INT, _INDEX = ir.IntType(32), ir.IntType(64)


def block_compiler(loop: FormulaLoop) -> Any:
    """A dispatcher `(element, scalars)` that gives the address of the loop for those types.

    The code lives as long as the dispatcher.
    """
    locate = _locator(loop.formula, loop.is_array, loop.is_scaled)

    def address(element: Any, scalars: Any) -> Any:
        return locate(element, scalars)

    dispatcher = compile_uncached(tagged(address))
    cache_beside(tagged(loop.function, address), dispatcher)
    return dispatcher


def _locator(formula: Any, is_array: tuple[bool, ...], is_scaled: bool) -> Any:
    def locate(typing: Any, real: Any, scalars: Any) -> Any:
        compiled = compiled_formula(formula, is_array, real, scalars)

        def generate(context: Any, caller: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            array = context.get_value_type(real).as_pointer()
            kind = ir.FunctionType(_INT, [_INDEX, array.as_pointer(), _INDEX.as_pointer(), array])
            block = ir.Function(caller.module, kind, caller.module.get_unique_name("ophost_block"))
            block.linkage = "internal"
            builder = ir.IRBuilder(block.append_basic_block())
            count, arrays, words, out = block.args
            pointers = [
                builder.load(builder.gep(arrays, [_INDEX(index)]))
                for index in range(is_scaled + sum(is_array))
            ]
            numbers = []
            for index, each in enumerate(scalars):
                word = builder.gep(words, [_INDEX(index)])
                place = builder.bitcast(word, context.get_data_type(each).as_pointer())
                numbers.append(context.unpack_value(builder, each, place))

            with cgutils.for_range(builder, count) as loop:
                loads = [builder.load(builder.gep(pointer, [loop.index])) for pointer in pointers]
                arguments = merged(is_array, loads[is_scaled:], numbers)
                status, y = context.call_internal_no_propagate(
                    builder, compiled.fndesc, compiled.signature, arguments
                )
                with cgutils.if_unlikely(builder, status.is_error):
                    builder.ret(_INT(-1))
                y = context.cast(builder, y, compiled.signature.return_type, real)
                y = builder.fmul(loads[0], y) if is_scaled else y
                store = builder.store(y, builder.gep(out, [loop.index]))
                latch = builder.block
            declare_independent(builder.module, latch.terminator, [*loads, store])
            builder.ret(_INT(0))
            return caller.ptrtoint(block, _INDEX)

        return types.int64(real, scalars), generate

    return intrinsic(locate)
