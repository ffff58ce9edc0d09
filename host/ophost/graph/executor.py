"""A symbol bound to arrays."""

from collections.abc import Callable, Collection, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ophost.array.creation import array as make_array
from ophost.array.ndarray import NDArray
from ophost.array.sparse import converted
from ophost.contract.saving import Guard, check_intact
from ophost.dispatch.gradient_arrays import store_gradients
from ophost.errors import GradientError, InputError, ShapeError
from ophost.graph import binding
from ophost.graph.binding import Binding
from ophost.graph.idle_states import IdleStates, states_key
from ophost.graph.passes import optimized_for, optimized_program
from ophost.graph.planning import Program, Step
from ophost.graph.run import Monitor, Run, States
from ophost.graph.stages import stages_of
from ophost.graph.storage_types import NodeStorage, node_storage
from ophost.registry.host import current
from ophost.runtime.context import Context
from ophost.runtime.locks import fork_safe_lock
from ophost.runtime.modes import this_thread

if TYPE_CHECKING:
    from ophost.graph.symbol import Symbol

_SPEC = attrgetter("_spec")


class Executor:
    """Runs a graph forward and backward. `Symbol.bind` and `Symbol.simple_bind` make one.

    Any number of threads may call `forward` for inference, each passing its own inputs.
    """

    def __init__(
        self,
        symbol: "Symbol",
        ctx: Context,
        arrays: Mapping[str, NDArray],
        grads: Mapping[str, NDArray],
        requests: Mapping[str, str],
        blank: Mapping[str, NDArray] | None = None,
    ) -> None:
        self._symbol, self._graph, self._ctx = symbol, symbol._graph, ctx
        self._host = symbol._host()
        self.arg_dict = {name: arrays[name] for name in self._graph.arguments}
        self.aux_dict = {name: arrays[name] for name in self._graph.states}
        self.grad_dict: dict[str, Any] = {name: grads.get(name) for name in self.arg_dict}
        self._requests = {name: request for name, request in requests.items() if name in grads}
        for name in self._requests:
            binding.check_shape(f"the gradient array of {name}", grads[name], arrays[name])
        self._wanted = tuple(self._requests)
        self._blank = dict(blank or {})
        # Blank arrays that must be set before a run, and before one with gradients.
        self._unloaded: dict[str, NDArray] = {}
        self._dropped_labels: dict[str, NDArray] = {}
        self._monitor: Monitor | None = None
        self._on_gradient: Callable[[str], object] | None = None
        self._idle_states = IdleStates()
        self._last: Run | None = None
        self._guards: list[Guard] | None = None  # on the arguments of the last forward
        self._handles: list[NDArray] = []
        # Keeps a mix of old and new shapes from other threads: freeing an array can let one in.
        self._rebinding = fork_safe_lock()
        self._first_program = self._program(arrays, bool(self._wanted), self._wanted)

    @property
    def arg_arrays(self) -> list[NDArray]:
        return list(self.arg_dict.values())

    @property
    def grad_arrays(self) -> list[NDArray | None]:
        return list(self.grad_dict.values())

    @property
    def aux_arrays(self) -> list[NDArray]:
        return list(self.aux_dict.values())

    @property
    def outputs(self) -> list[NDArray]:
        """Arrays that always show the latest results, and zeros before the first."""
        if not self._handles:
            program = self._first_program
            specs = [program.specs[slot] for slot in program.graph.head_slots]
            self._handles = [
                self._unplanned_output(index) if spec is None else binding.new_array(spec)
                for index, spec in enumerate(specs)
            ]
        return self._handles

    def _unplanned_output(self, index: int) -> NDArray:
        """Zeros for what follows a data-dependent shape, with 0 for each unknown extent."""
        given = {name: array.shape for name, array in self.arg_dict.items()}
        shape = self._symbol.infer_shape_partial(**given)[1][index]
        return make_array(np.zeros(shape or (0,), np.float32))

    @property
    def output_dict(self) -> dict[str, NDArray]:
        return dict(zip(self._symbol.list_outputs(), self.outputs, strict=True))

    def forward(self, is_train: bool = False, **inputs: Any) -> list[NDArray]:
        """Run the graph, having put `inputs` in `arg_dict`. They may have new shapes.

        The arrays returned are never overwritten by a later call.
        """
        self._last = None  # frees its values
        with self._rebinding:
            arrays = self.arg_dict | self.aux_dict
        if inputs:
            self._feed(arrays, inputs, is_train)
        if self._unloaded:
            self._refuse_unloaded()
        guards = []
        if is_train and self._wanted:
            run = self._last = self._run(arrays, True, self._wanted)
        else:
            run = self._run(arrays, bool(is_train), ())
            if self._wanted:
                guards = [(x._storage, x._storage.version, n) for n, x in self.arg_dict.items()]
        self._guards = guards
        self._show(run)
        return run.outputs.copy()

    def _show(self, run: Run) -> None:
        if not self._handles:
            self._handles = [output._rewrapped() for output in run.outputs]
        for index, y in enumerate(run.outputs):
            handle = self._handles[index]
            if type(y) is not NDArray or type(handle) is not NDArray:
                self._show_sparse(index, y)
                continue
            # Freeing the old data may let another thread in, so it waits until all three are set.
            old = handle._data
            handle._data, handle._spec, handle._storage = y._data, y._spec, y._storage
            del old

    def _show_sparse(self, index: int, y: NDArray) -> None:
        handle = self._handles[index]
        if type(handle) is type(y):
            handle._spec, handle._storage = y._spec, y._storage
        else:
            self._handles[index] = y._rewrapped()

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """Compute the gradients of the last `forward` into `grad_dict`. Heads default to ones."""
        if self._guards is None:
            raise GradientError("backward needs a call of forward first")
        if isinstance(out_grads, dict):
            binding.check_names(out_grads, self._symbol.list_outputs(), "output")
            out_grads = [out_grads.get(name) for name in self._symbol.list_outputs()]
        given = list(out_grads) if isinstance(out_grads, (list, tuple)) else [out_grads]
        if len(given) > len(self._handles):
            raise InputError(f"there are {len(self._handles)} outputs, but {len(given)} gradients")
        if not self._wanted:
            return
        run = self._last
        if run is None:  # inference keeps nothing, so it is done again
            check_intact(self._guards)
            run = self._last = self._run(self.arg_dict | self.aux_dict, False, self._wanted)
            self._show(run)
        if self._on_gradient is None:
            grads = self._within(bool(is_train), run.backward, given)
            self._store(run, self._wanted, grads, given)
        else:
            self._within(bool(is_train), self._backward_in_stages, run, given, self._on_gradient)

    def _store(self, run: Run, names: Collection[str], grads: list[Any], given: list[Any]) -> None:
        slots, results = run.program.graph.variable_slots, []
        for name in names:
            grad = grads[slots[name]] if name in slots else None
            results.append((self.grad_dict[name], self._requests[name], grad))
        store_gradients(results, given)

    def _backward_in_stages(
        self, run: Run, given: list[Any], tell: Callable[[str], object]
    ) -> None:
        # A head gradient may be one of the arrays that are now written before it is last read.
        grads = run.start_backward([g._copy() if isinstance(g, NDArray) else g for g in given])
        program, wanted = run.program, self._wanted
        for steps, names in program.graph.cached(("stages", program), stages_of, program, wanted):
            run.continue_backward(steps, grads)
            self._store(run, names, grads, [])
            for name in names:
                tell(name)

    def set_gradient_callback(self, callback: Callable[[str], object] | None) -> None:
        """During `backward`, call `callback(name)` as soon as `grad_dict[name]` is complete.

        Every argument that has a gradient is named once, in an order that only the graph decides.
        """
        self._on_gradient = callback

    def _program(
        self, arrays: Mapping[str, NDArray], is_train: bool, wanted: tuple[str, ...]
    ) -> Program:
        graph, host = self._graph, self._host
        is_optimized = host.passes and not self._monitor  # which is shown the graph as written
        specs = tuple(map(_SPEC, map(arrays.__getitem__, graph.variables)))
        key = specs, host._epoch, host._observers.epoch, is_optimized, is_train, wanted, self._ctx
        program: Program = graph.cached(
            key, self._new_program, arrays, is_optimized, is_train, wanted
        )
        return program

    def _new_program(
        self,
        arrays: Mapping[str, NDArray],
        is_optimized: bool,
        is_train: bool,
        wanted: tuple[str, ...],
    ) -> Program:
        graph, ctx = self._graph, self._ctx
        program = (
            optimized_program(self._symbol, self._host, arrays, ctx, is_train, wanted)
            if is_optimized
            else Program(graph, arrays, wanted, ctx)
        )
        graph.make_room(sum(step.plan.table_bytes for step in program.steps))
        program.states_key = states_key(ctx, (arrays[name]._spec for name in graph.variables))
        return program

    def _run(self, arrays: Mapping[str, NDArray], is_train: bool, wanted: tuple[str, ...]) -> Run:
        program = self._program(arrays, is_train, wanted)
        if wanted and self._dropped_labels:
            self._refuse_dropped_labels()
        idle = self._idle_states.under(program.states_key)
        try:
            states = idle.pop()
        except IndexError:
            states = States()
        try:
            run: Run = self._within(is_train, Run, program, states, arrays, is_train, self._monitor)
        finally:
            idle.append(states)
        return run

    def _within(self, is_train: bool, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the function on this graph's host, with recording off."""
        modes, token = this_thread.modes, current.set(self._host)
        outer = modes.recording, modes.training
        modes.recording, modes.training = False, is_train
        try:
            return function(*arguments)
        finally:
            modes.recording, modes.training = outer
            current.reset(token)

    def _feed(self, arrays: dict[str, NDArray], inputs: dict[str, Any], is_train: bool) -> None:
        given, targets = inputs, set()
        for name, value in inputs.items():
            bound = arrays[name] if name in self.arg_dict else None
            if (
                bound is None
                or type(value) is not NDArray
                or value._spec is not bound._spec
                or value._spec.ctx is not self._ctx
            ):
                given = self._fitted(arrays, inputs, is_train)
                targets = {arrays[name]._storage for name in given}
                break
            targets.add(bound._storage)
        if len(given) > 1:  # one may be the array into which another is about to be copied
            for name, array in given.items():
                if array._storage in targets and array is not arrays[name]:
                    given[name] = array._copy()
        for name, array in given.items():
            if array is not arrays[name]:
                arrays[name]._assign(array)
            if not is_train:
                arrays[name] = array  # another thread may be writing the bound one

    def _fitted(
        self, arrays: dict[str, NDArray], inputs: dict[str, Any], is_train: bool
    ) -> dict[str, NDArray]:
        """The inputs as arrays like the bound ones, which take on their shapes."""
        binding.check_names(inputs, self.arg_dict, "argument")
        given = {name: self._like(name, value, arrays[name]) for name, value in inputs.items()}
        if any(array.shape != arrays[name].shape for name, array in given.items()):
            self._refit(arrays, given, is_train)
        return given

    def _like(self, name: str, value: Any, bound: NDArray) -> NDArray:
        array = binding.as_array(value, name)
        if array._spec.stype != bound._spec.stype:
            array = converted(array, bound.stype)
        if array._spec.dtype == bound._spec.dtype and array.context is self._ctx:
            return array
        # NumPy's default conversion refuses integers that float32 would change.
        dtype = None if bound.dtype is np.float32 else bound.dtype
        if array.stype != "default":
            return array._copy(self._ctx).astype(bound.dtype, copy=False)  # type: ignore[no-any-return]
        return make_array(array._data, self._ctx, dtype)

    def _refit(self, arrays: dict[str, NDArray], given: dict[str, NDArray], is_train: bool) -> None:
        """Replace the arrays whose shape changes, once it is certain that the graph can run."""
        shapes = {name: array.shape for name, array in given.items()}
        specs = binding.refitted_specs(self._graph, arrays, shapes, self._ctx)
        changed = {n: binding.new_array(s) for n, s in specs.items() if s.shape != arrays[n].shape}
        for name in changed.keys() - given.keys():
            was_dropped = self._dropped_labels.get(name) is arrays[name]
            if not was_dropped and not arrays[name]._data.any():
                continue
            if is_train or name not in self._graph.labels():
                raise ShapeError(f"{name} should now be {specs[name].shape}. Pass it too.")
            self._dropped_labels = self._dropped_labels | {name: changed[name]}
        arrays.update(changed)
        with self._rebinding:
            self.arg_dict.update({name: arrays[name] for name in self.arg_dict})
        for name in changed.keys() & self._requests.keys():
            self.grad_dict[name] = binding.new_array(
                specs[name].stored_as(self.grad_dict[name].stype)
            )

    def copy_params_from(
        self,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any] | None = None,
        allow_extra_params: bool = False,
    ) -> None:
        """Copy weights into the bound arrays, or none of them if one does not fit.

        A weight that is left out must be set in some other way before `forward`.
        """
        pairs = []
        for params, bound in ((arg_params, self.arg_dict), (aux_params or {}, self.aux_dict)):
            if not allow_extra_params:
                kind = "argument" if bound is self.arg_dict else "auxiliary state"
                binding.check_names(params, bound, kind)
            for name in params.keys() & bound.keys():
                pairs.append((bound[name], binding.as_array(params[name], name)))
                binding.check_shape(name, *reversed(pairs[-1]))
        for destination, source in pairs:
            destination._assign(source)
        self._unloaded = self._blank

    def _refuse_unloaded(self) -> None:
        if unset := binding.still_blank(self._unloaded, self.arg_dict | self.aux_dict):
            raise InputError(f"the weights {', '.join(unset)} were neither loaded nor set")
        self._unloaded = {}

    def _refuse_dropped_labels(self) -> None:
        if unset := binding.still_blank(self._dropped_labels, self.arg_dict):
            raise InputError(f"the batch has changed its shape since {', '.join(unset)} was given")
        self._dropped_labels = {}

    def _shared(self, names: Collection[str], states: Collection[str] = ()) -> Binding:
        """These arguments with their gradients, and these states, for another executor."""
        arrays = {name: self.arg_dict[name] for name in names}
        grads = {name: grad for name in names if (grad := self.grad_dict[name]) is not None}
        arrays |= {name: self.aux_dict[name] for name in states if name in self.aux_dict}
        return Binding(arrays, grads, {}, {n: x for n, x in self._blank.items() if n in arrays})

    def reshape(
        self, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Any
    ) -> "Executor":
        """A new executor for inputs of these shapes, which shares every array that stays as it is.

        Only with `partial_shaping` may a weight change its shape, and then it must be set again.
        """
        binding.check_names(shapes, self.arg_dict, "argument")
        arrays = self.arg_dict | self.aux_dict
        wanted = {name: binding.as_shape(name, shape) for name, shape in shapes.items()}
        free = arrays if partial_shaping else ()
        specs = binding.refitted_specs(self._graph, arrays, wanted, self._ctx, free)
        same = {name for name, spec in specs.items() if spec.shape == arrays[name].shape}
        shared = self._shared(same & self.arg_dict.keys(), same)
        bound = binding.bind_new(self._graph, specs, shapes, self._requests, shared)
        other = Executor(self._symbol, self._ctx, *bound)
        # A weight that had been set and is now blank.
        lost = bound.blank.keys() - same - set(binding.still_blank(self._blank, arrays))
        other._unloaded = self._unloaded | {
            name: array
            for name, array in bound.blank.items()
            if name in self._unloaded or (name in lost and self._graph.is_weight(name))
        }
        other._monitor, other._on_gradient = self._monitor, self._on_gradient
        return other

    def set_monitor_callback(
        self, callback: Callable[[str, NDArray], object] | None, monitor_all: bool = False
    ) -> None:
        """Call `callback(name, array)` on each node's outputs, and with `monitor_all` inputs."""

        def monitor(step: Step, inputs: list[NDArray], outputs: list[NDArray]) -> None:
            names = step.node.names
            shown = list(zip(names.inputs, inputs, strict=True)) if monitor_all else []
            for name, array in [*shown, *zip(names.outputs, outputs, strict=False)]:
                if callback is not None:
                    callback(f"{step.node.name}_{name}", array._read_only())

        self._monitor = None if callback is None else monitor

    def get_optimized_symbol(self, is_train: bool = False) -> "Symbol":
        """The graph that runs: the symbol after the passes."""
        arrays = self.arg_dict | self.aux_dict
        return optimized_for(self._symbol, self._host, self._ctx, is_train, arrays)

    def storage_types(self) -> dict[str, NodeStorage]:
        """For each node as it was written: its storage types, and its choice of kernel."""
        arrays = self.arg_dict | self.aux_dict
        return node_storage(Program(self._graph, arrays, self._wanted, self._ctx))

    def debug_str(self) -> str:
        return self._symbol.debug_str()
