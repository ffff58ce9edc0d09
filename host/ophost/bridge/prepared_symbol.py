"""A whole graph behind the interface of one operator."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec
from ophost.array.storage import Storage
from ophost.bridge.prepared import Inferred, Prepared
from ophost.contract.array_op import ArrayOp
from ophost.contract.plan import Gradients
from ophost.errors import InputError
from ophost.graph import inference
from ophost.graph.executor import Executor
from ophost.graph.symbol import Symbol
from ophost.runtime.dtypes import Array, Shape


class PreparedSymbol(Prepared):
    """Its state is one run of the graph, which holds all that backward reads."""

    def __init__(self, name: str, symbol: Symbol, specs: list[Spec], shapes: list[Shape]) -> None:
        super().__init__(name, symbol._host(), specs, shapes)
        self._symbol, graph = symbol, symbol._graph
        self.input_names = names = graph.arguments + graph.states
        if len(specs) != len(names):
            raise InputError(f"expected {len(names)} inputs, but got {len(specs)}")
        self.output_names = symbol.list_outputs()
        self.arguments, self.visible = len(graph.arguments), len(self.output_names)
        self.differentiable = [
            index < self.arguments and spec.dtype.kind == "f" for index, spec in enumerate(specs)
        ]
        self.needed_inputs, self.needed_outputs = [], []
        self._may_use_legacy = not all(isinstance(n.prop, ArrayOp) for n in graph.operations)

    def _executor(self, inputs: Sequence[NDArray]) -> tuple[Executor, dict[str, NDArray]]:
        # One for each call, as an executor's classic operators hold the state of its last run.
        arrays = dict(zip(self.input_names, inputs, strict=True))
        return Executor(self._symbol, self.ctx, arrays, {}, {}), arrays

    def _infer(self) -> Inferred:
        graph, given = self._symbol._graph, dict(zip(self.input_names, self._specs, strict=True))
        blanks = [
            NDArray(np.broadcast_to(np.zeros((), spec.dtype), spec.shape), spec, Storage())
            for spec in self._specs
        ]
        program = self._executor(blanks)[0]._first_program
        specs = [program.specs[slot] for slot in program.graph.head_slots]
        if all(specs):
            return [(spec.shape, spec.dtype) for spec in specs if spec]
        shapes = inference.infer_shapes(graph, {name: s.shape for name, s in given.items()})
        dtypes: Any = inference.infer_dtypes(graph, {name: s.dtype for name, s in given.items()})
        return [(shapes[slot], dtypes[slot]) for slot in graph.head_slots]

    def _forward(
        self, inputs: list[NDArray], is_train: bool, wanted: Sequence[bool]
    ) -> tuple[list[NDArray], Any]:
        executor, arrays = self._executor(inputs)
        names = compress(self.input_names, map(bool.__and__, self.differentiable, wanted))
        run = executor._run(arrays, is_train, tuple(names))
        return run.outputs, run if wanted else None

    def _backward(
        self,
        state: Any,
        out_grads: Sequence[Array],
        needed: Sequence[Array],
        wanted: list[bool],
        is_train: bool,
    ) -> Gradients:
        heads = out_grads if self.ctx.is_cpu else [*map(self._borrow, out_grads)]
        grads, slots = state.backward(heads), state.program.graph.variable_slots
        return [grads[slots[name]] if name in slots else None for name in self.input_names]
