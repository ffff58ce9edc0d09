"""The two ways to run an `ArrayOp` whose inputs are on a device: there, or on the CPU."""

from collections.abc import Sequence
from sys import getrefcount
from typing import Any

from ophost.array.ndarray import NDArray, copy_of
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.contract.array_plan import HELD_ONCE, ArrayPlan
from ophost.contract.call import Call
from ophost.contract.inference import PartialShape, fits
from ophost.contract.plan import Gradients, Plan
from ophost.errors import ContractError
from ophost.runtime.buffer import DeviceBuffer
from ophost.runtime.context import CPU, Context
from ophost.runtime.dtypes import DType
from ophost.runtime.streams import drawing_for


def _raw(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_raw, value)]
    return value.raw if isinstance(value, DeviceBuffer) else value


class _DeviceCall:
    """A `Call` whose buffers and random numbers are the device's own arrays."""

    def __init__(self, call: Call, device: Any) -> None:
        self._call, self._device, self._rng = call, device, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    @property
    def rng(self) -> Any:
        if self._rng is None:  # seeded from the host's stream, so that one seed governs both
            self._rng = self._device.random_stream(int(self._call.rng.integers(2**63)))
        return self._rng

    def output(self, index: int = 0) -> Any:
        return _raw(self._call.output(index))

    def gradient(self, index: int = 0) -> Any:
        return _raw(self._call.gradient(index))


class _OnRawArrays:
    """Stands in for the operator, and hands it the device's arrays in place of the buffers."""

    def __init__(self, op: Any, device: Any) -> None:
        self._op, self._device = op, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def forward(self, *arrays: Any, **options: Call) -> Any:
        return self._run(self._op.forward, arrays, options)

    def backward(self, *arrays: Any, **options: Call) -> Any:
        return self._run(self._op.backward, arrays, options)

    def _run(self, method: Any, arrays: Sequence[Any], options: dict[str, Call]) -> Any:
        calls = {name: _DeviceCall(call, self._device) for name, call in options.items()}
        return method(*map(_raw, arrays), **calls)


class DeviceArrayPlan(ArrayPlan):
    """Runs an operator on the device's own arrays."""

    def start(self, values: dict[str, Any] | None) -> Any:
        return _OnRawArrays(super().start(values), self.ctx.device)

    def _accept(
        self,
        index: int,
        results: list[Any],
        inputs: Sequence[NDArray],
        out: Sequence[NDArray] | None,
    ) -> NDArray:
        is_visible, wide = index < self.visible, self._result_dtypes[index]
        what = f"forward's {self.names.outputs[index]}"
        self._check(results[index], what, self.out_shapes[index], wide)
        if out is not None and is_visible and results[index] is _raw(out[index]._data):
            return out[index]
        return self._adopt(index, results, self.out_dtypes[index] if is_visible else wide)

    def _accept_gradient(self, index: int, results: list[Any]) -> NDArray:
        spec, what = self.in_specs[index], f"the gradient of {self.names.arguments[index]}"
        self._check(results[index], what, spec.shape, self.in_dtypes[index])
        gradient = self._adopt(index, results, spec.dtype)
        gradient._storage.is_spare = True
        return gradient._read_only()

    def _check(self, result: Any, what: str, shape: PartialShape, dtype: DType) -> None:
        if not isinstance(result, self.ctx.device.xp.ndarray):
            raise ContractError(
                f"{what} should be an array on {self.ctx}, but is {type(result).__name__}. "
                "Make it with call.xp."
            )
        if not fits(result.shape or (1,), shape) or result.dtype != dtype:
            raise ContractError(
                f"{what} should be {dtype} of shape {shape}, as inferred, "
                f"but is {result.dtype} of shape {result.shape}"
            )

    def _adopt(self, index: int, results: list[Any], dtype: DType) -> NDArray:
        """Wrap a result, copying it unless the memory is the result's alone."""
        is_unshared = getrefcount(results[index]) == HELD_ONCE
        result, results[index] = results[index], None
        is_unshared &= result.base is None or getrefcount(result.base) == HELD_ONCE
        data: Any = DeviceBuffer(result, self.ctx.device)
        if is_unshared and data.c_contiguous and data.ndim and data.dtype == dtype:
            return NDArray(data, spec_of(data.shape, dtype, self.ctx), Storage())
        return copy_of(data, self.ctx, dtype)


class FallbackPlan(Plan):
    """Runs a plan for the CPU on copies of a device's arrays. A sparse result becomes dense."""

    is_stateless = True

    def __init__(self, plan: Plan, specs: Sequence[Spec], ctx: Context) -> None:
        super().__init__(plan.name, plan.prop, specs, ctx)
        self._infer()
        self._plan, self.plugin, self.kernel = plan, plan.plugin, plan.kernel
        self.kept_arguments, self.kept_outputs = plan.kept_arguments, plan.kept_outputs

    def start(self, values: dict[str, Any] | None) -> Any:
        return self._plan.start(values)

    def forward(
        self,
        state: Any,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        copies = [array._copy(CPU) for array in inputs]
        states = list(zip(inputs, copies, strict=True))[self.arguments :]
        for original, copy in states:
            copy._data.setflags(write=original.writable)
        with drawing_for(self.ctx):
            outputs = self._plan.forward(state, copies, is_train, keep)
        for original, copy in states:
            if original.writable:
                original._assign(copy)
        return [copy_of(array._data, self.ctx) for array in outputs]

    def backward(
        self,
        state: Any,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        out_grads, inputs, outputs = (_moved(each, CPU) for each in (out_grads, inputs, outputs))
        grads = self._plan.backward(state, out_grads, inputs, outputs, wanted, is_train)
        return _moved(grads, self.ctx)


def _moved(arrays: Sequence[NDArray | None], ctx: Context) -> list[Any]:
    return [None if array is None else copy_of(array._data, ctx)._read_only() for array in arrays]
