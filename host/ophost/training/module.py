"""A symbol with its weights and its optimizer, on one or more contexts."""

import contextlib
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from ophost import model
from ophost.array.atomic import atomic_write
from ophost.array.ndarray import NDArray
from ophost.errors import InputError, ParameterError, UnsupportedError
from ophost.graph import binding
from ophost.graph.symbol import Symbol
from ophost.model import PathLike, Weights
from ophost.runtime.context import CPU, as_context
from ophost.training import module_pickling
from ophost.training.base_module import (
    DEFAULT_INITIALIZER,
    DEFAULT_OPTIMIZER_PARAMS,
    BaseModule,
    NotReadyError,
)
from ophost.training.batches import DataDesc, as_batch, as_descs
from ophost.training.first_weights import first_weights
from ophost.training.rank_sync import RankSync
from ophost.training.replicas import Replicas
from ophost.training.weight_update import WeightUpdate

__all__ = ["BaseModule", "Module"]
__path__: list[str] = []  # so that `import mxnet.module.module` gets as far as compat.py

Names = Sequence[str] | None


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class Module(BaseModule):
    """Trains or runs a symbol. Its arguments other than data, labels and states are weights.

    context: one or a list. Each batch is split among them, in the shares of `work_load_list`.
    fixed_param_names: weights that get no gradient and no update.
    state_names: inputs that `set_states` fills, such as the first states of a recurrent network.
    """

    def __init__(
        self,
        symbol: Symbol,
        data_names: Names = ("data",),
        label_names: Names = ("softmax_label",),
        logger: Any = logging,
        context: Any = CPU,
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Names = None,
        state_names: Names = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
    ) -> None:
        super().__init__(logger)
        if not isinstance(symbol, Symbol):
            raise InputError(f"a Module needs a Symbol, not a {type(symbol).__name__}")
        contexts = context if isinstance(context, list | tuple) else [context]
        self._symbol, self._context = symbol, [as_context(each) for each in contexts]
        self._shares = list(work_load_list or [1] * len(contexts))
        if len(self._shares) != len(contexts) or min(self._shares, default=0) <= 0:
            raise ParameterError("a Module needs a context, and a positive work load for each")
        self._data_names, self._label_names = _listed(data_names), _listed(label_names)
        self._fixed_param_names = _listed(fixed_param_names)
        self._state_names, self._output_names = _listed(state_names), symbol.list_outputs()
        named = self._data_names + self._fixed_param_names + self._state_names
        binding.check_names(named, symbol._graph.variables)
        self._data_shapes: list[DataDesc] = []
        self._label_shapes: list[DataDesc] | None = None
        self._loaded: tuple[Weights, Weights] | None = None  # by `load`, until `bind`
        self._preload_opt_states: str | None = None
        self._replicas: Replicas | None = None
        self._weight_update: WeightUpdate | None = None
        self._unfed_labels: Sequence[str] = ()

    # Checkpoints

    @classmethod
    def load(
        cls, prefix: PathLike, epoch: int, load_optimizer_states: bool = False, **kwargs: Any
    ) -> Self:
        """A module from a checkpoint, ready for `bind` or `fit`. `kwargs` are the constructor's."""
        symbol, arguments, states = model.load_checkpoint(prefix, epoch)
        module = cls(symbol, **kwargs)
        module._loaded, module.params_initialized = (arguments, states), True
        if load_optimizer_states:
            module._preload_opt_states = _states_path(prefix, epoch)
        return module

    def save_checkpoint(
        self,
        prefix: PathLike,
        epoch: int,
        save_optimizer_states: bool = False,
        remove_amp_cast: bool = True,
    ) -> None:
        """Write the symbol, the weights and, if asked, `PREFIX-0007.states` for epoch 7."""
        with contextlib.ExitStack() as drafts:
            # No file is replaced until all have been written.
            if save_optimizer_states:
                file = drafts.enter_context(atomic_write(_states_path(prefix, epoch)))
                file.write(self._updater.get_states())
                file.flush()
            model.save_checkpoint(prefix, epoch, self._symbol, *self.get_params())

    def save_optimizer_states(self, fname: PathLike) -> None:
        with atomic_write(fname) as file:
            file.write(self._updater.get_states())

    def load_optimizer_states(self, fname: PathLike) -> None:
        self._updater.set_states(Path(fname).read_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return module_pickling.reduced(self)

    # Names and shapes

    @property
    def data_names(self) -> list[str]:
        return self._data_names

    @property
    def label_names(self) -> list[str]:
        return self._label_names

    @property
    def output_names(self) -> list[str]:
        return self._output_names

    @property
    def data_shapes(self) -> list[DataDesc]:
        return list(map(self._exec_group.current, self._data_shapes))

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        return list(map(self._exec_group.current, self._label_shapes or ())) or None

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        outputs = self._exec_group.outputs(merge=True)
        return [(name, y.shape) for name, y in zip(self._output_names, outputs, strict=True)]

    # Scripts for MXNet reach for these by their private names.

    @property
    def _exec_group(self) -> Replicas:
        if self._replicas is None:
            raise NotReadyError("the module is not bound. Call bind or fit first.")
        return self._replicas

    @property
    def _update(self) -> WeightUpdate:
        if self._weight_update is None:
            raise NotReadyError("the module has no optimizer. Call init_optimizer or fit first.")
        return self._weight_update

    _optimizer = property(lambda self: self._update.optimizer)
    _kvstore = property(lambda self: self._update.kvstore)
    _updater = property(lambda self: self._update.updater)
    _param_names = property(lambda self: self._exec_group.param_names)
    _arg_params = property(lambda self: self.get_params()[0])
    _aux_params = property(lambda self: self.get_params()[1])

    # Setting up

    def bind(
        self,
        data_shapes: Any,
        label_shapes: Any = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: "Module | None" = None,
        grad_req: Any = "write",
    ) -> None:
        """Make the arrays for inputs of these (name, shape) pairs. Batches may have other shapes.

        With `shared_module`, the weights and their gradients are that module's very arrays.
        """
        if self.binded and not force_rebind:
            self.logger.warning("Already bound, ignoring bind()")
            return
        graph, data, labels = self._symbol._graph, as_descs(data_shapes), as_descs(label_shapes)
        if sorted(given := [desc.name for desc in data]) != sorted(self._data_names):
            raise ParameterError(f"the data is named {given}, but data_names is {self._data_names}")
        if inputs_need_grad and not for_training:
            raise ParameterError("inputs_need_grad needs for_training")
        if shared_module is not None:
            shared_module._require_weights()
            if shared_module._context != self._context:
                raise ParameterError("modules that share weights need the same contexts")
        label_names = [desc.name for desc in labels] or self._label_names
        # Deployed graphs keep losses whose labels nobody names.
        named = {*given, *self._state_names, *self._fixed_param_names}
        label_inputs = {n for n in graph.labels() if n.endswith("label")} - named
        label_inputs |= graph.variables.keys() & {*label_names, *self._label_names} - named
        inputs = {*given, *self._state_names, *label_inputs}
        weights = [name for name in graph.arguments if name not in inputs]

        learnt = {*weights} - {*self._fixed_param_names} if for_training else set()
        wanted = learnt.union(given if inputs_need_grad else ())
        requests = binding.requests_by_name(grad_req, graph.arguments)
        if isinstance(grad_req, Mapping):  # as in MXNet, it lists the exceptions
            requests |= {name: "write" for name in wanted if name not in grad_req}
        lender = shared_module or (self if self.params_initialized else None)
        self._replicas = Replicas(
            self._symbol,
            self._context,
            self._shares,
            [desc for desc in data + labels if desc.name in inputs],
            weights,
            {name: request for name, request in requests.items() if name in wanted},
            lender._replicas if lender else None,
        )
        if self._loaded and shared_module is None:
            self._write_weights(None, *self._loaded, allow_missing=False)
        self._data_shapes, self._label_shapes = data, labels or None
        self._fed_data, self._fed_labels, self._label_inputs = given, label_names, label_inputs
        self.for_training, self.inputs_need_grad = for_training, inputs_need_grad
        self._grad_req, self._loaded, self.binded = grad_req, None, True
        if shared_module is not None:
            self.params_initialized = True
            if shared_module.optimizer_initialized:
                self.borrow_optimizer(shared_module)

    def reshape(self, data_shapes: Any, label_shapes: Any = None) -> None:
        """Bind to new shapes, with the same weights."""
        self._exec_group  # noqa: B018  # raises unless bound
        flags = self.for_training, self.inputs_need_grad
        self.bind(data_shapes, label_shapes, *flags, force_rebind=True, grad_req=self._grad_req)

    def get_params(self) -> tuple[Weights, Weights]:
        """Copies, on the CPU, of the weights and of the auxiliary states."""
        if self._loaded is None:
            self._require_weights()
            self._exec_group.average_states()
        groups = self._loaded or self._bound_weights(0)
        arguments, states = ({n: x.copyto(CPU) for n, x in group.items()} for group in groups)
        return arguments, states

    def _bound_weights(self, number: int) -> tuple[Weights, Weights]:
        executor = self._exec_group.execs[number]
        return {name: executor.arg_dict[name] for name in self._param_names}, executor.aux_dict

    def _write_weights(
        self, initializer: Any, arg_params: Any, aux_params: Any, allow_missing: bool
    ) -> None:
        values: Weights = {}
        for bound, given in zip(self._bound_weights(0), (arg_params, aux_params), strict=True):
            values |= first_weights(self._symbol, bound, given, initializer, allow_missing)
        for number in range(len(self._context)):
            for bound in self._bound_weights(number):
                for name in bound.keys() & values.keys():
                    if values[name] is not bound[name]:
                        values[name].copyto(bound[name])

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Set the weights from the dicts, and with `allow_missing` the rest by the initializer.

        A name that the graph lacks is ignored, unless it may be a misspelling that leaves a weight
        unset: with `allow_missing`, no initializer and no `allow_extra`.
        """
        if self.params_initialized and not force_init:
            warnings.warn("the weights are set already. Pass force_init=True.", stacklevel=2)
            return
        if allow_missing and initializer is None and not allow_extra:
            names = {*(arg_params or ()), *(aux_params or ())}
            if extra := sorted(names - self._symbol._graph.variables.keys()):
                raise ParameterError(f"the graph has no {', '.join(extra)}. Is allow_extra meant?")
        self._write_weights(initializer, arg_params, aux_params, allow_missing)
        self.params_initialized = True

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = "sgd",
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """Take an `Optimizer`, or make one from its name, which then averages over the batch."""
        self._require_weights()
        if self.optimizer_initialized and not force_init:
            self.logger.warning("optimizer already initialized, ignoring...")
            return
        update = WeightUpdate(self._symbol, self._exec_group, kvstore, optimizer, optimizer_params)
        if self._preload_opt_states:
            update.updater.set_states(Path(self._preload_opt_states).read_bytes())
        self._weight_update, self._preload_opt_states = update, None
        self.optimizer_initialized = True

    def borrow_optimizer(self, shared_module: "Module") -> None:
        """Share the optimizer, and its states, of a module with the same weights."""
        self._weight_update, self.optimizer_initialized = shared_module._update, True

    def _rank_sync(self) -> RankSync | None:
        return self._weight_update.sync if self._weight_update else None

    def install_monitor(self, mon: Any) -> None:
        """Call `mon.install(executor)` for each context."""
        for executor in self._exec_group.execs:
            mon.install(executor)

    # One batch

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run a batch of any shape that the weights fit. `is_train` defaults to `for_training`."""
        self._require_weights()
        batch = as_batch(data_batch)
        if len(batch.data) != len(self._fed_data):
            raise InputError(f"the batch has {len(batch.data)} inputs, for {self._fed_data}")
        inputs = dict(zip(self._fed_data, batch.data, strict=True))
        for name, label in zip(self._fed_labels, getattr(batch, "label", None) or (), strict=False):
            if name in self._label_inputs and label is not None:
                inputs[name] = label
        self._unfed_labels = [name for name in self._label_inputs if name not in inputs]
        self._exec_group.forward(inputs, self.for_training if is_train is None else is_train)

    def backward(self, out_grads: Any = None) -> None:
        """Compute the gradients of the last `forward`. Outputs that are losses need none given."""
        self._require_weights()
        if not self.for_training:
            raise NotReadyError("the module has no gradients. Bind it with for_training=True.")
        if self._unfed_labels:
            raise InputError(
                f"the batch gave no {', '.join(self._unfed_labels)}. Its labels are taken as "
                f"{self._fed_labels}: see the iterator's label_name and the module's label_names."
            )
        replicas, update = self._exec_group, self._weight_update
        with update.during_backward(replicas) if update else contextlib.nullcontext():
            replicas.backward([out_grads] if hasattr(out_grads, "shape") else out_grads)

    def update(self) -> None:
        """Update the weights by the gradients of the last `backward`."""
        self._update.step(self._exec_group)

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The last batch's outputs: each whole, or else as a list of the contexts' parts."""
        return self._exec_group.outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        if not self.inputs_need_grad:
            raise NotReadyError("the inputs have no gradients. Bind with inputs_need_grad=True.")
        return self._exec_group.arrays(self._fed_data, merge_multi_context, gradients=True)

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        return self._exec_group.arrays(self._state_names, merge_multi_context)

    def set_states(self, states: Sequence[Any] | None = None, value: float | None = None) -> None:
        """Fill the inputs in `state_names` from a list of arrays, or with one number."""
        values = [value] * len(self._state_names) if states is None else states
        if (states is None) == (value is None) or len(values) != len(self._state_names):
            raise InputError(f"set_states needs a value, or else arrays for {self._state_names}")
        for name, each in zip(self._state_names, values, strict=True):
            self._exec_group.set_input(name, each)

    def update_metric(
        self, eval_metric: Any, labels: Sequence[NDArray] | None, pre_sliced: bool = False
    ) -> None:
        """Show the metric the last outputs. `pre_sliced` labels are a list for each context."""
        outputs = self.get_outputs(merge_multi_context=not pre_sliced)
        parts: Any = [(labels, outputs)]
        if pre_sliced:
            parts = zip(labels or (), zip(*outputs, strict=True), strict=True)
        for wanted, found in parts:
            eval_metric.update_dict(
                _by_name(self._fed_labels, wanted or ()), _by_name(self._output_names, found)
            )


def _by_name(names: Sequence[str], arrays: Sequence[Any]) -> dict[str, Any]:
    """Arrays that lack a name of their own go by their position."""
    named = dict(zip(names, arrays, strict=False))
    if len(named) < len(arrays):
        named = {}
        for position, array in enumerate(arrays):
            has_name = position < len(names) and names[position] not in named
            named[names[position] if has_name else str(position)] = array
    return named


def _states_path(prefix: PathLike, epoch: int) -> str:
    return f"{os.fspath(prefix)}-{epoch:04d}.states"


def __getattr__(name: str) -> NoReturn:
    raise UnsupportedError(f"ophost does not offer mod.{name}. Use Module, or subclass BaseModule.")
