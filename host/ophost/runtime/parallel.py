"""The code that numba generates for `parallel_for`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ophost.runtime.jit import RUNNER_SYMBOL

_POINTER, _INT, _INDEX = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
_TASK = ir.FunctionType(_INT, [_POINTER, _INDEX])
_RUNNER = ir.FunctionType(_INT, [_TASK.as_pointer(), _POINTER, _INDEX, _INDEX])
_UNLIMITED_WORK = 2**62
# The fields of the closure that the tasks of one job share.
_ARGUMENTS, _STATUS, _EXCEPTION = range(3)


def _borrow(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Strip arrays of their reference counts, which the threads would otherwise fight over.

    The caller keeps the arrays alive until the job has ended.
    """
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = cgutils.get_null_value(array.meminfo.type)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        return context.make_tuple(builder, kind, [_borrow(context, builder, *m) for m in members])
    return value


def _define_task(context: Any, module: Any, body: Any, closure_type: Any) -> Any:
    """A C function that calls the compiled body, and keeps the first exception in the closure."""
    task = ir.Function(module, _TASK, module.get_unique_name("ophost_task"))
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    closure = builder.bitcast(task.args[0], closure_type.as_pointer())

    def field(index: int) -> Any:
        return cgutils.gep_inbounds(builder, closure, 0, index)

    count = len(body.signature.args) - 1
    arguments = cgutils.unpack_tuple(builder, builder.load(field(_ARGUMENTS)), count)
    status, _ = context.call_internal_no_propagate(
        builder, body.fndesc, body.signature, [task.args[1], *arguments]
    )
    with cgutils.if_unlikely(builder, status.is_error):
        swap = builder.cmpxchg(field(_STATUS), _INT(0), status.code, "seq_cst")
        with builder.if_then(builder.extract_value(swap, 1)):
            builder.store(builder.bitcast(status.excinfoptr, _POINTER), field(_EXCEPTION))
        builder.ret(_INT(-1))
    builder.ret(_INT(0))
    return task


def _parallel_for(typing: Any, body: Any, count: Any, args: Any, work: Any = None) -> Any:
    if not isinstance(body, types.Dispatcher) or not isinstance(args, types.BaseTuple):
        raise TypingError("parallel_for takes a kernel, a count and a tuple of arguments")
    args = types.unliteral(args)
    body_types = (types.int64, *map(types.unliteral, args))
    body.dispatcher.compile(body_types)
    compiled = body.dispatcher.overloads[body_types]
    if compiled.signature.return_type != types.none:
        raise TypingError("the body of parallel_for should return nothing")
    has_work = isinstance(work, types.Number)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.add_linking_libs([compiled.library])
        arguments = _borrow(context, builder, args, values[2])
        closure_type = ir.LiteralStructType([arguments.type, _INT, _POINTER])
        closure = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [arguments, _INT(0), _POINTER(None)])
        )
        task = _define_task(context, builder.module, compiled, closure_type)
        runner = cgutils.get_or_insert_function(builder.module, _RUNNER, RUNNER_SYMBOL)
        amount = values[3] if has_work else _INDEX(_UNLIMITED_WORK)
        builder.call(runner, [task, builder.bitcast(closure, _POINTER), values[1], amount])

        convention, outcome = context.call_conv, builder.load(closure)
        exception_type = convention._get_excinfo_argument(builder.function).type.pointee
        status = convention._get_return_status(
            builder,
            builder.extract_value(outcome, _STATUS),
            builder.bitcast(builder.extract_value(outcome, _EXCEPTION), exception_type),
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    work_type = types.int64 if has_work else types.Omitted(None)
    return types.none(body, types.int64, args, work_type), generate


_intrinsic = intrinsic(_parallel_for)
cpu_target.typing_context.refresh()
PARALLEL_FOR_TYPE = cpu_target.typing_context.resolve_value_type(_intrinsic)
