"""Operators that run on the engine. A call returns arrays at once, and their users wait."""

from collections.abc import Callable, Sequence
from typing import Any

from ophost.array.ndarray import NDArray
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.array.waiting import unguarded, variable_of
from ophost.contract.plan import Gradients, Plan
from ophost.contract.saving import Guard, SavedCall, check_intact
from ophost.errors import ContractError, blame
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.context import Context
from ophost.runtime.engine import ENGINE
from ophost.runtime.modes import ModeScope
from ophost.runtime.streams import current_streams, private_streams
from ophost.runtime.tasks import Task, Variable, rank_of


class _Outcome(Variable):
    """Written by one pass of one call, so it tells when that has ended, and how."""

    holds_values = True


class QueuedCall:
    """The state of one call, or of one node of a graph."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.outcome = _Outcome()  # of the latest pass
        self.forward_outcome = self.outcome
        self.saved: SavedCall | None = None
        self.guards: list[Guard] = []
        self.arrays: list[NDArray] = []  # the caller's own, that backward reads or updates

    def finish(self) -> None:
        """Wait for the latest pass, and raise its exception the first time."""
        outcome = self.outcome
        ENGINE.wait(outcome)
        self.outcome = _Outcome()
        ENGINE.check(outcome)


class QueuedPlan(Plan):
    """Runs the ordinary plan on the engine, which keeps what its own backward needs."""

    inner: Plan

    def __init__(self, inner: Plan, specs: Sequence[Spec], is_copy: bool) -> None:
        super().__init__(inner.name, inner.prop, specs, inner.ctx)
        self.inner, self.plugin, self.kernel = inner, inner.plugin, inner.kernel
        self.always_keeps, self.out_specs = inner.always_keeps, inner.static_specs()
        self.gives_read_only = False  # for a graph, which would otherwise wait to make them so
        self._rank = rank_of("copy" if is_copy else "async")

    def inferred_outputs(self) -> Any:
        return self.inner.inferred_outputs()

    def start(self, values: dict[str, Any] | None) -> QueuedCall:
        return QueuedCall(self.inner.start(values))

    def forward(
        self,
        call: QueuedCall,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        arguments, states = [*map(_stable, inputs[: self.arguments])], inputs[self.arguments :]
        specs = self.out_specs[: self.visible]
        is_sized = None not in specs
        if out is None or not is_sized or not all(map(_can_be_queued, out)):
            out = [*map(_blank, specs)] if is_sized else []
        outputs = list(out)

        def work() -> None:
            results = self._run_forward(call, [*arguments, *states], is_train, keep)
            if not is_sized:
                outputs.extend(result._copy() for result in results)
            for destination, result in zip(out, results, strict=False):
                destination._assign(result)

        self._push(call, "forward", work, is_train, arguments, [*out, *states])
        call.forward_outcome = call.outcome
        if not is_sized or not all(map(_can_be_queued, states)):
            call.finish()
        handed: list[Any] = [y._read_only() if self.gives_read_only else y for y in outputs]
        return handed + [None] * (len(self.out_specs) - self.visible if keep else 0)

    def _run_forward(
        self, call: QueuedCall, inputs: list[NDArray], is_train: bool, keep: bool
    ) -> list[NDArray]:
        # The operator may read these on threads of its own, which must not wait for later work.
        given = [*map(unguarded, inputs)]
        given = [x if x.context is self.ctx else x._copy(self.ctx) for x in given]
        call.saved, call.guards, call.arrays = None, [], []
        results = self.inner.forward(call.inner, given, is_train, keep)
        for state, own in zip(inputs[self.arguments :], given[self.arguments :], strict=True):
            if state.context is not self.ctx:
                state._assign(own._copy(state.context))
        if keep:
            call.saved = SavedCall(self.inner, call.inner, given, results, is_train)
            for name, array, own in zip(self.names.arguments, inputs, given, strict=False):
                if own._storage.saved and array.context is self.ctx:
                    array._storage.saved = True
                    call.guards.append((array._storage, array._storage.version, name))
                    call.arrays.append(array._rewrapped())
        return results[: self.visible]

    def backward(
        self,
        call: QueuedCall,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        ENGINE.wait(call.forward_outcome)
        ENGINE.check(call.forward_outcome)
        check_intact(call.guards)
        saved: Any = call.saved
        incoming, flags = [*map(_stable, out_grads)], [*map(bool, wanted)]
        grads = [_blank(s) if flag else None for s, flag in zip(self.arg_specs, flags, strict=True)]

        def work() -> None:
            results = saved([*map(unguarded, incoming)], flags)
            for grad, result in zip(grads, results, strict=True):
                if grad is not None and result is not None:
                    grad._assign(result if result.context is grad.context else result.asnumpy())

        written = [*(grad for grad in grads if grad is not None), *inputs[self.arguments :]]
        self._push(call, "backward", work, is_train, [*incoming, *call.arrays], written)
        return [None if grad is None else grad._read_only() for grad in grads]

    def _push(
        self,
        call: QueuedCall,
        step: str,
        work: Callable[[], None],
        is_train: bool,
        read: Sequence[NDArray],
        written: Sequence[NDArray],
    ) -> None:
        # Or the threads' timing would decide which call got which numbers. Spawning draws none.
        seed = int(current_streams()[self.ctx].spawn(1)[0].integers(2**63))

        def run() -> None:
            try:
                with ModeScope(False, is_train), private_streams(seed):
                    work()
            except Exception as error:
                blame(error, self.name, step)
                error.add_note(f"on inputs of shapes {[spec.shape for spec in self.in_specs]}")
                raise

        ENGINE.wait(call.outcome)  # one operator object serves one pass at a time
        call.outcome = _Outcome()
        ENGINE.push(Task(run, _uses(read, written) | {call.outcome: True}, self._rank))


def copying_plan(
    operator: ResolvedOperator,
    specs: Sequence[Spec],
    params: dict[str, Any],
    absent: tuple[str, ...],
    ctx: Context,
) -> Plan:
    """The plan of an operator whose inputs are brought to the context that it chooses."""
    prop = operator.build_prop(params, len(specs), absent)
    target = prop.infer_context([spec.ctx for spec in specs] or [ctx])
    if not isinstance(target, Context):
        raise ContractError(f"infer_context should return a Context, but gave {target!r}")
    moved = [spec_of(spec.shape, spec.dtype, target) for spec in specs]
    dense = [spec.stored_as("default") for spec in specs]
    return QueuedPlan(operator.make_plan(params, moved, target, absent), dense, is_copy=True)


def queued_sum(first: NDArray, second: NDArray, add: Callable[..., NDArray]) -> NDArray:
    """`add(first, second)` on the engine, so that the caller can go on to queue more."""
    total, terms = _blank(first._spec), [_stable(first), _stable(second)]
    ENGINE.push(Task(lambda: total._assign(add(*map(unguarded, terms))), _uses(terms, [total])))
    return total._read_only()


def _can_be_queued(array: NDArray) -> bool:
    """Whether all its users can be made to wait. Another library's code cannot."""
    return type(array) is NDArray and not array._storage.exposed


def _blank(spec: Spec) -> NDArray:
    return NDArray(spec.zeros(), spec, Storage())


def _stable(array: NDArray) -> NDArray:
    """The array as it is now, whatever happens to its wrapper or to memory that others hold."""
    return array._copy()._read_only() if array._storage.exposed else array._read_only()


def _uses(read: Sequence[NDArray], written: Sequence[NDArray]) -> dict[Variable, bool]:
    uses: dict[Variable, bool] = dict.fromkeys(map(variable_of, read), False)
    return uses | dict.fromkeys(map(variable_of, written), True)
