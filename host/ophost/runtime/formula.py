"""Compile a scalar Python function, and those that it calls, so that all floats have one type.

Left alone, numba makes a float64 of a float32 times a Python number, and calls libm for `exp`,
either of which keeps a loop from using float32 vectors. The function is rewritten in numba's IR,
which comes from bytecode, so no source file is needed.
"""

import inspect
import math
import operator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.core import ir, ir_utils
from numba.core.compiler import DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import impl_ret_borrowed
from numba.core.untyped_passes import InlineClosureLikes
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from ophost.runtime import vmath
from ophost.runtime.callee import CalleePipeline, compile_callee
from ophost.runtime.fingerprint import is_from_library
from ophost.runtime.jit import tagged

NUMBER = types.Float | types.Integer | types.Boolean
_LARGEST_UNROLLED_POWER = 16


def _where(condition: Any, then: Any, otherwise: Any) -> Any:
    return then if condition else otherwise


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    return np.minimum(np.maximum(a, a_min), a_max)


# numba takes these of arrays only.
_SCALAR_FORMS = {np.where: _where, np.clip: _clip}
_POWERS = (pow, math.pow, np.power)
# Their operands are of one kind, unlike those of `round` or `ldexp`.
_SYMMETRIC = (
    *(min, max, math.copysign, math.hypot, math.atan2),
    *(np.minimum, np.maximum, np.fmin, np.fmax, np.copysign, np.hypot, np.arctan2),
)


def _vectorised(function: Any) -> Any:
    """`vmath`'s form of a function of `math`, NumPy, SciPy or itself, if it has one."""
    for name in vmath.__all__:
        is_ufunc = isinstance(function, np.ufunc) and function.__name__ == name
        if is_ufunc or function in (getattr(math, name), getattr(vmath, name)):
            return getattr(vmath, name)
    return None


def _beside(typing: Any, value: Any, peers: Any, real: Any) -> Any:
    """The value as a `real` if it and its peers are numbers, one of them a float."""
    is_float = any(isinstance(peer, types.Float) for peer in peers)
    converts = is_float and all(isinstance(peer, NUMBER) for peer in (value, *peers))
    result = real.instance_type if converts else value

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        converted = context.cast(builder, values[0], value, result)
        return impl_ret_borrowed(context, builder, result, converted)

    return result(value, peers, real), generate


_BESIDE = intrinsic(_beside)


def _positional(function: FunctionType) -> FunctionType:
    """A copy that takes all its parameters by position too, which is how numba passes them."""
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount
    code = code.replace(co_argcount=count, co_kwonlyargcount=0)
    defaults: list[Any] = []
    for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
        if defaults or parameter.default is not parameter.empty:
            defaults.append(parameter.default)
    return FunctionType(code, function.__globals__, None, tuple(defaults), function.__closure__)


def compile_formula(function: Any, real: Any) -> Any:
    """A dispatcher for the function, whose floats are all of the numba type `real`."""
    compiled: dict[FunctionType, Any] = {}

    def compile_once(helper: FunctionType) -> Any:
        if helper not in compiled:
            copy = tagged(_positional(helper), real.name)
            compiled[helper] = compile_callee(copy, Pipeline, forceinline=True)
        return compiled[helper]

    class Pipeline(CalleePipeline):
        def define_pipelines(self) -> list[Any]:
            self.state.formula_settings = real, compile_once
            passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
            passes.add_pass_after(_RewritePass, InlineClosureLikes)
            passes.finalize()
            return [passes]

    return compile_once(function)


class _RewritePass(FunctionPass):  # type: ignore[misc]
    _name = "ophost_formula"

    def __init__(self) -> None:  # abstract in the base
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        rewriter = _Rewriter(state.func_ir, *state.formula_settings)
        bodies = [(block, rewriter.rewritten(block)) for block in state.func_ir.blocks.values()]
        for block, body in bodies:
            block.body = body
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True


register_pass(mutates_CFG=False, analysis_only=False)(_RewritePass)


class _Rewriter:
    def __init__(self, function_ir: Any, real: Any, compile_helper: Any) -> None:
        self._ir, self._real, self._compile_helper = function_ir, real, compile_helper
        self._ir._definitions = ir_utils.build_definitions(function_ir.blocks)
        self._scalar = as_dtype(real).type

    def rewritten(self, block: Any) -> list[Any]:
        self._scope = block.scope
        self._body: list[Any] = []
        for statement in block.body:
            self._loc = statement.loc
            if isinstance(statement, ir.Assign):
                statement = ir.Assign(self._value(statement.value), statement.target, self._loc)
            self._body.append(statement)
        return self._body

    def _known(self, value: Any) -> Any:
        """The Python object that a constant, a global or a module's attribute stands for."""
        if isinstance(value, ir.Var):
            value = ir_utils.guard(ir_utils.get_definition, self._ir, value)
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return value.value
        if isinstance(value, ir.Expr) and value.op == "getattr":
            owner = self._known(value.value)
            return getattr(owner, value.attr, None) if isinstance(owner, ModuleType) else None
        return None

    def _value(self, value: Any) -> Any:
        if isinstance(value, ir.Var):
            return value
        known = self._known(value)
        if isinstance(known, float | np.floating):
            with np.errstate(over="ignore"):
                return self._global(self._scalar(known))
        if callable(known):
            return self._function(known) or value
        if isinstance(value, ir.Expr) and value.op in ("binop", "inplace_binop"):
            return self._arithmetic(value)
        if isinstance(value, ir.Expr) and value.op == "call" and not (value.kws or value.vararg):
            return self._call(value)
        return value

    def _function(self, known: Any) -> Any:
        if fast := _vectorised(known):
            return self._global(fast)
        known = _SCALAR_FORMS.get(known) or getattr(known, "py_func", known)
        if isinstance(known, FunctionType) and not is_from_library(known):
            return self._global(self._compile_helper(known))
        return None

    def _arithmetic(self, value: Any) -> Any:
        if value.fn in (operator.pow, operator.ipow):
            return self._power(value.lhs, value.rhs)
        lhs, rhs = self._alike(value.lhs, value.rhs)
        return ir.Expr(value.op, self._loc, **value._kws | {"lhs": lhs, "rhs": rhs})

    def _call(self, value: Any) -> Any:
        known, arguments = self._known(value.func), value.args
        if not callable(known):
            return value
        if known in _POWERS and len(arguments) == 2:
            base = self._real_of(arguments[0]) if known is math.pow else arguments[0]
            return self._power(base, arguments[1])
        if known is float or _vectorised(known):
            arguments = [self._real_of(argument) for argument in arguments]
        elif known in _SYMMETRIC:
            arguments = self._alike(*arguments)
        return ir.Expr.call(value.func, arguments, (), self._loc)

    def _power(self, base: Any, exponent: Any) -> Any:
        """An integer exponent stays one, as numba turns it into multiplications."""
        known = self._known(exponent)
        is_whole = isinstance(known, float) and known.is_integer()
        if is_whole and abs(known) <= _LARGEST_UNROLLED_POWER and self._real == types.float32:
            base, exponent = self._real_of(base), self._store(ir.Const(int(known), self._loc))
        elif not isinstance(known, int):
            exponent = self._converted(exponent, [exponent])
        elif known < 0:
            base = self._real_of(base)  # numba's negative power of an integer is 0
        base = self._converted(base, [base, exponent])
        return ir.Expr.binop(operator.pow, base, exponent, self._loc)

    def _alike(self, *operands: Any) -> list[Any]:
        return [self._converted(operand, list(operands)) for operand in operands]

    def _real_of(self, operand: Any) -> Any:
        return self._converted(operand, [self._store(self._global(self._scalar(0)))])

    def _converted(self, operand: Any, peers: list[Any]) -> Any:
        function, real = (self._store(self._global(each)) for each in (_BESIDE, self._real))
        packed = self._store(ir.Expr.build_tuple(peers, self._loc))
        return self._store(ir.Expr.call(function, [operand, packed, real], (), self._loc))

    def _global(self, value: Any) -> Any:
        return ir.Global("formula", value, self._loc)

    def _store(self, value: Any) -> Any:
        variable = self._scope.redefine("$formula", self._loc)
        self._body.append(ir.Assign(value, variable, self._loc))
        return variable
