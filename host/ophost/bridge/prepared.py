"""A recipe made ready for some shapes and dtypes, and run on NumPy arrays."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from ophost.array.creation import borrow_on
from ophost.array.ndarray import NDArray, borrow, copy_of, read_only_view
from ophost.array.spec import Spec
from ophost.array.storage import Storage
from ophost.bridge.seeding import Seeded, legacy_positions
from ophost.contract.array_op import ArrayOp
from ophost.contract.array_plan import ArrayPlan
from ophost.contract.classic_plan import ClassicPlan
from ophost.contract.inference import PartialShape, fits
from ophost.contract.plan import Gradients, Plan
from ophost.errors import GradientError, InputError, ShapeError, blame
from ophost.registry.host import Host, current, current_host
from ophost.runtime.context import CPU, Context
from ophost.runtime.dtypes import Array, DType, Shape
from ophost.runtime.modes import this_thread

Layout = tuple[tuple[Shape, Any], ...]  # each input's shape and dtype
Inferred = list[tuple[PartialShape, DType]]


class Prepared:
    """An operator or graph for inputs of fixed shapes and dtypes. Threads may share one.

    Inputs are the `arguments`, then the auxiliary states. Outputs are the `visible` ones, then
    those that only backward sees. An input may have any strides, or no axis, which counts as (1,).
    """

    input_names: list[str]
    output_names: list[str]
    #: How many inputs are arguments. Forward updates the others in place.
    arguments: int
    #: How many outputs the caller gets.
    visible: int
    #: For each input, whether it has a gradient. States and integers have none.
    differentiable: list[bool]
    #: The positions of the inputs, and of the outputs, that backward reads.
    needed_inputs: list[int]
    needed_outputs: list[int]
    #: Backward needs the state that forward returned. Where that cannot be kept, use `replay`.
    is_stateful = True
    #: Backward ignores the incoming gradients.
    is_loss = False
    #: The same on another context. There it takes what `ctx.device.share` makes of DLPack arrays,
    #: and returns such arrays.
    on: Callable[[Context], "Prepared"]
    _owns_gradients = False
    _may_use_legacy = True

    def __init__(self, name: str, host: Host, specs: list[Spec], shapes: list[Shape]) -> None:
        self.name, self._host, self._specs = name, host, specs
        self.ctx = specs[0].ctx if specs else CPU
        self._borrow = borrow if self.ctx is CPU else functools.partial(borrow_on, self.ctx)
        self.in_shapes, self.in_dtypes = shapes, [spec.dtype for spec in specs]
        self._draws: list[bool | None] = [None, None]  # by training mode; None until it is seen
        self._uses_legacy = [True, True]  # np.random and random, until it is seen not to

    @functools.cached_property
    def _state_positions(self) -> tuple[int, ...]:
        return tuple(range(self.arguments, len(self._specs)))

    @functools.cached_property
    def _inferred(self) -> Inferred:
        inferred: Inferred = self._within("the inference", False, self._infer)
        return inferred

    @property
    def out_shapes(self) -> list[PartialShape]:
        """Each output's shape. An extent, or a whole shape, that depends on the values is None."""
        return [shape for shape, _ in self._inferred]

    @property
    def out_dtypes(self) -> list[DType]:
        return [dtype for _, dtype in self._inferred]

    def symbolic_out_shapes(self, in_shapes: Sequence[Sequence[Any]]) -> list[Any] | None:
        """What `infer_shape` answers for a tracer's symbolic extents, or None if it cannot."""
        return None

    def needed(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Of a call's inputs and outputs, in any library's arrays, those that backward takes."""
        return [inputs[i] for i in self.needed_inputs] + [outputs[i] for i in self.needed_outputs]

    def forward(
        self, inputs: Sequence[Array], is_train: bool, wanted: Sequence[bool] = ()
    ) -> tuple[list[Array], Any]:
        """The outputs, which are the caller's own, and a state for `backward`.

        `wanted` says for each input whether backward may be asked for its gradient. If it is
        empty, no backward will follow, and there are no hidden outputs.
        """
        if len(inputs) != len(self._specs):
            raise InputError(f"{self.name}: expected {len(self._specs)} inputs, not {len(inputs)}")
        arrays: list[NDArray] = []
        for data in inputs:
            arrays.append(self._lend(len(arrays), data))
        results, state = self._within("forward", is_train, self._forward, arrays, is_train, wanted)
        for index in self._state_positions:
            if not arrays[index]._storage.exposed:  # the operator updated a contiguous copy
                inputs[index][...] = arrays[index]._data.reshape(inputs[index].shape)
        outputs = []
        for result in results:
            # The caller may write unseen, so must get no view of an input, nor what a tape keeps.
            storage = result._storage
            outputs.append((result._copy() if storage.exposed or storage.saved else result)._data)
        return outputs, state

    def forward_seeded(
        self,
        inputs: Sequence[Array],
        is_train: bool,
        wanted: Sequence[bool],
        new_seed: Callable[[], int],
    ) -> tuple[list[Array], Any]:
        """`forward`, under `Seeded(new_seed())` if the operator draws random numbers.

        The first call finds that out, so that other operators pay nothing and use up no seed.
        """
        draws = self._draws[is_train]
        if draws is None:
            states, before = [*map(np.array, inputs[self.arguments :])], legacy_positions()
            with Seeded(0, legacy=False) as trial:
                result = self.forward(inputs, is_train, wanted)
            trial.drew_legacy = legacy_positions() != before
            self._learn(trial, is_train)
            draws = self._draws[is_train] = trial.drew
            if not draws:
                return result
            for state, old in zip(inputs[self.arguments :], states, strict=True):
                state[...] = old
        if not draws:
            return self.forward(inputs, is_train, wanted)
        with self.seeded(new_seed(), is_train):
            return self.forward(inputs, is_train, wanted)

    @contextlib.contextmanager
    def seeded(self, seed: int, is_train: bool) -> Iterator[None]:
        """`Seeded(seed)`, but code that draws only from the host leaves `np.random` alone."""
        with Seeded(seed, self._uses_legacy[is_train]) as streams:
            yield
        self._learn(streams, is_train)

    def _learn(self, streams: Seeded, is_train: bool) -> None:
        if streams.drew_legacy:
            self._may_use_legacy = self._uses_legacy[is_train] = True
        elif streams.drew_own and not self._may_use_legacy:
            self._uses_legacy[is_train] = False

    def backward(
        self,
        state: Any,
        out_grads: Sequence[Array],
        needed: Sequence[Array],
        wanted: Sequence[bool],
        is_train: bool,
    ) -> list[Array | None]:
        """A gradient, the caller's own, for each input that is wanted and differentiable.

        The others are None. `out_grads` has one for each visible output, and `needed` is what
        that method picks. Unless `is_stateful`, `state` may be None.
        """
        count = self.arguments
        wanted = [*map(bool.__and__, self.differentiable[:count], wanted)]
        grads: list[Array | None] = [None] * len(self._specs)
        if True not in wanted:
            return grads
        results = self._within(
            "backward", is_train, self._backward, state, out_grads, needed, wanted, is_train
        )
        for index in range(count):
            if wanted[index]:
                grad = self._own(results[index], self._specs[index])
                grads[index] = grad if self.in_shapes[index] else grad.reshape(())
        return grads

    def replay(
        self,
        inputs: Sequence[Array],
        out_grads: Sequence[Array],
        wanted: Sequence[bool],
        is_train: bool,
        seed: int,
        expected: int | None = None,
    ) -> list[Array | None]:
        """Backward for a forward that ran under `Seeded(seed)` and whose state was not kept.

        `inputs` has the auxiliary states as they were before that; they are not changed.
        `expected`, the `checksum` of its visible outputs, catches an operator that cannot repeat.
        """
        arrays = [*inputs[: self.arguments], *(x.copy() for x in inputs[self.arguments :])]
        with self.seeded(seed, is_train):
            outputs, state = self.forward(arrays, is_train, wanted)
            if expected is not None and checksum(outputs[: self.visible]) != expected:
                raise GradientError(
                    f"{self.name}: forward gave other results when it was run again for backward, "
                    "so the gradient would be wrong. It should depend only on its inputs, its "
                    "auxiliary states, and random numbers from ophost, np.random or random."
                )
            return self.backward(state, out_grads, self.needed(arrays, outputs), wanted, is_train)

    def _lend(self, index: int, data: Array) -> NDArray:
        """Wrap an input: read-only, unless it is an auxiliary state."""
        spec = self._specs[index]
        if index < self.arguments and (array := _as_specified(data, spec)) is not None:
            return array
        array = self._borrow(data)
        if array._spec is not spec:
            self._check(array, self.input_names[index], spec.shape, spec.dtype)
            array._spec = spec
        return array._read_only() if index < self.arguments else array

    def _check(self, array: NDArray, what: str, shape: PartialShape, dtype: DType) -> None:
        if not fits(array.shape, shape) or array._spec.dtype != dtype:
            raise ShapeError(
                f"{what} should be {dtype} of shape {shape}, as {self.name} was prepared for, "
                f"but is {array._spec.dtype} of shape {array.shape}"
            )

    def _own(self, grad: NDArray | None, spec: Spec) -> Array:
        """Gradients travel read-only, and may share memory with each other or with inputs."""
        if grad is None:
            return spec.zeros()
        if not self._owns_gradients and (not grad._storage.is_spare or grad._storage.viewed):
            return copy_of(grad._data, self.ctx)._data
        grad._data.setflags(True)  # type: ignore[call-arg]
        return grad._data

    def _within(self, step: str, is_train: bool, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function on this recipe's host, with recording off."""
        modes = this_thread.modes
        token = None if current_host() is self._host else current.set(self._host)
        outer = modes.recording, modes.training
        modes.recording, modes.training = False, is_train
        try:
            return function(*args)
        except Exception as error:
            blame(error, self.name, step)
            raise
        finally:
            modes.recording, modes.training = outer
            if token is not None:
                current.reset(token)

    def _infer(self) -> Inferred:
        raise NotImplementedError

    def _forward(
        self, inputs: list[NDArray], is_train: bool, wanted: Sequence[bool]
    ) -> tuple[list[NDArray], Any]:
        raise NotImplementedError

    def _backward(
        self,
        state: Any,
        out_grads: Sequence[Array],
        needed: Sequence[Array],
        wanted: list[bool],
        is_train: bool,
    ) -> Gradients:
        raise NotImplementedError


class PreparedOperator(Prepared):
    def __init__(self, plan: Plan, values: dict[str, Any], host: Host, shapes: list[Shape]) -> None:
        super().__init__(plan.name, host, plan.in_specs, shapes)
        self._plan, self._values = plan, values
        self.input_names, self.output_names = plan.names.inputs, plan.names.outputs
        self.arguments, self.visible, self.is_loss = plan.arguments, plan.visible, plan.is_loss
        self.is_stateful = not plan.is_stateless
        self._shared_state = None if self.is_stateful else plan.start(values)
        self._owns_gradients = isinstance(plan, ClassicPlan)
        self._may_use_legacy = self.is_stateful
        flags = [*plan.differentiable, *[False] * len(plan.names.states)]
        self.differentiable = [
            flag and dtype.kind == "f" for flag, dtype in zip(flags, self.in_dtypes, strict=True)
        ]
        states = list(enumerate(plan.names.states, plan.arguments))
        if states and isinstance(plan.prop, ArrayOp):
            states = [pair for pair in states if pair[1] in plan.prop._needs()]
        self.needed_inputs = [index for index, _ in (*plan.kept_arguments, *states)]
        self.needed_outputs = [index for index, _ in plan.kept_outputs]
        with host._lock:
            host._observers.keep_fitted(self)

    def symbolic_out_shapes(self, in_shapes: Sequence[Sequence[Any]]) -> list[Any] | None:
        prop = self._plan.prop
        given = [prop._shape_argument(tuple(shape) or (1,)) for shape in in_shapes]
        try:
            answer = self._within("infer_shape", False, prop.infer_shape, given[: self.arguments])
        except Exception:  # it has accepted real extents, so it only wants those
            return None
        return list(answer[1])

    def _infer(self) -> Inferred:
        plan = self._plan
        inferred = plan.inferred_outputs()
        for index in range(plan.visible, len(plan.names.outputs)):
            # No caller sees these, so they stay in float32 if float16 was widened.
            dtypes = plan._result_dtypes if isinstance(plan, ArrayPlan) else plan.out_dtypes
            inferred.append((plan.out_shapes[index], dtypes[index]))
        return inferred

    def _forward(
        self, inputs: list[NDArray], is_train: bool, wanted: Sequence[bool]
    ) -> tuple[list[NDArray], Any]:
        state = self._plan.start(self._values) if self.is_stateful else self._shared_state
        is_lent = len(inputs) == self.arguments
        return self._plan.forward(state, inputs, is_train, bool(wanted), None, is_lent), state

    def _backward(
        self,
        state: Any,
        out_grads: Sequence[Array],
        needed: Sequence[Array],
        wanted: list[bool],
        is_train: bool,
    ) -> Gradients:
        plan, remaining = self._plan, iter(needed)
        inputs, outputs = plan.input_stand_ins.copy(), plan.output_stand_ins.copy()
        for index in self.needed_inputs:
            inputs[index] = self._lend(index, next(remaining))
        for index in self.needed_outputs:
            outputs[index] = self._like_output(index, next(remaining))
        grads = []
        for index in range(self.visible):
            grads.append(self._like_output(index, out_grads[index]))
        state = state if self.is_stateful else self._shared_state
        return plan.backward(state, grads, inputs, outputs, wanted, is_train)

    def _like_output(self, index: int, data: Array) -> NDArray:
        spec = self._plan.out_specs[index]
        if spec is not None and (array := _as_specified(data, spec)) is not None:
            return array
        array = self._borrow(data)
        if spec is not None and array._spec is not spec:
            self._check(
                array, f"{self.output_names[index]}, or its gradient,", *self._inferred[index]
            )
        array._data.setflags(False)  # type: ignore[call-arg]  # a view or copy of our own
        return array


def _as_specified(data: Array, spec: Spec) -> NDArray | None:
    """A read-only wrapper of an array that is already as `spec` says, as nearly all are."""
    if type(data) is not ndarray or data.dtype is not spec.dtype or data.shape != spec.shape:
        return None
    flags, storage = data.flags, Storage()
    storage.exposed = True
    return (
        NDArray(read_only_view(data), spec, storage)
        if flags.c_contiguous and flags.aligned
        else None
    )


def checksum(arrays: Sequence[Array]) -> int:
    """A 32-bit digest of some arrays' values."""
    digest = 0
    for array in arrays:
        digest = zlib.crc32(np.ascontiguousarray(array).data, digest)
    return digest
