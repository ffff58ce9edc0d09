"""Compile a kernel that only other kernels call.

numba copies a callee into each of its callers and optimises it there. Left alone, it also gives
the callee two wrappers, vectorised loops and machine code of its own, at every level of a chain of
calls. None of that is ever run, and it is most of the time that compiling takes.
"""

from types import FunctionType
from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler

from ophost.runtime.jit import compile_uncached

_ENVIRONMENT = "_ZN08NumbaEnv"
_RECURSIVE_CALL = codegen.RuntimeLinker.PREFIX


class _CalleeLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _globals(self, prefix: str) -> list[str]:
        names = (each.name for each in self._final_module.global_variables)
        return [name for name in names if name.startswith(prefix)]

    def _optimize_final_module(self) -> None:
        """Inline and drop reference counts, which would keep the caller from vectorising."""
        if self._globals(_RECURSIVE_CALL):
            super()._optimize_final_module()
            return
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)

    def _finalize_final_module(self) -> None:
        if self._globals(_RECURSIVE_CALL):  # which goes by address, so it needs machine code
            super()._finalize_final_module()
            return
        self._finalize_dynamic_globals()
        # numba stores a function's Python objects through this variable, which callers share.
        variables = self._codegen._create_empty_module(self.name)
        text = "".join(
            f'\n@"{name}" = common global ptr null' for name in self._globals(_ENVIRONMENT)
        )
        self._codegen._engine.add_module(binding.parse_assembly(f"{variables}{text}"))
        self._finalized = True


class CalleePipeline(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: FunctionType) -> Any:
        self.state.library = _CalleeLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def compile_callee(
    function: FunctionType, pipeline: type[CalleePipeline] = CalleePipeline, **options: Any
) -> Any:
    """A dispatcher that Python must not call. Its code is cached as part of its callers'."""
    return compile_uncached(function, no_cpython_wrapper=True, pipeline_class=pipeline, **options)
