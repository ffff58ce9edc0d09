"""Runs an `ArrayOp`: hands it read-only NumPy arrays, and checks what it returns."""

import functools
import inspect
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from ophost.array.ndarray import NDArray, copy_of, read_only_view
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.contract.call import Call
from ophost.contract.execution import BlockingOp, has_async_methods
from ophost.contract.inference import PartialShape, fits
from ophost.contract.plan import Gradients, Plan
from ophost.errors import ContractError, ReadOnlyError
from ophost.runtime.context import Allocator, Context
from ophost.runtime.dtypes import FLOAT16, FLOAT32, Array, DType
from ophost.runtime.memory import SMALLEST_POOLED

if TYPE_CHECKING:
    from ophost.contract.array_op import ArrayOp

# An operator may return memory that lives on: a state, a table from `prepare`, a buffer that it
# reuses, or another of its results. Reference counts tell: this is the count of an item that only
# its list holds, and of a base that only one view holds, while `getrefcount` looks at it.
HELD_ONCE = 2


class ArrayPlan(Plan):
    prop: "ArrayOp"
    is_stateless = True
    #: Set on a graph's copy of the plan, if nothing else will see the first input's memory.
    owns_input = False

    def __init__(self, name: str, op: "ArrayOp", specs: Sequence[Spec], ctx: Context) -> None:
        super().__init__(name, op, specs, ctx)
        self._infer()
        self.in_shapes = [spec.shape for spec in specs]
        self._widens = op.widens_float16 and any(spec.dtype == FLOAT16 for spec in specs)
        self.in_dtypes = [self._wide(spec.dtype) for spec in specs]
        self._result_dtypes = [self._wide(dtype) for dtype in self.out_dtypes]
        self.new_output = [spec and self._allocator(spec) for spec in self.out_specs]
        self.new_gradient = [self._allocator(spec) for spec in self.arg_specs]
        self.prepared = op.prepare(self.in_shapes, self.in_dtypes)

        # Where forward's positions have None for an input that is left out.
        present = set(self.names.arguments)
        self._gaps = [i for i, n in enumerate(op.arguments) if n not in present and n[0] != "*"]
        self._is_special = self._has_states or self._widens or bool(self._gaps)
        self._calls = [[Call(self, a, b) for b in (False, True)] for a in (False, True)]
        self._in_place = [
            [i for i, name in enumerate(self.names.arguments) if (name, output) in op.inplace]
            for output in (op.outputs if op.inplace else ())
        ] or [[]] * self.visible
        self._incoming = op._incoming()
        self._needs = [self._locate(need) for need in op._needs()]
        needed = op._members(op._needs())
        self.kept_arguments = [p for p in enumerate(self.names.arguments) if p[1] in needed]
        self.kept_outputs = [p for p in enumerate(self.names.outputs) if p[1] in needed]
        forward, backward = type(op).forward, type(op).backward
        self._is_async = has_async_methods(type(op))
        self._forward_takes_call = takes_call(forward, len(specs) + len(self._gaps))
        self._backward_takes_call = takes_call(backward, self._incoming + len(self._needs))

    def _wide(self, dtype: DType) -> DType:
        return FLOAT32 if self._widens and dtype == FLOAT16 else dtype

    def _allocator(self, spec: Spec) -> Allocator:
        spec = spec_of(spec.shape, self._wide(spec.dtype), spec.ctx)
        return spec.empty if self.prop.writes_everything else spec.zeros

    def _locate(self, need: str) -> int | slice | None:
        """Where a needed array is among the inputs and outputs: a slice for a variadic input."""
        known, arguments = self.names.inputs + self.names.outputs, self.prop.arguments
        if f"*{need}" in arguments:
            return slice(len(arguments) - 1 - len(self._gaps), self.arguments)
        if need not in known and need not in arguments:
            raise ContractError(f"backward needs {need!r}, which is none of {', '.join(known)}")
        return known.index(need) if need in known else None

    def start(self, values: dict[str, Any] | None) -> Any:
        op = self.prop._with_values(values) if values else self.prop
        return BlockingOp(op) if self._is_async else op

    def overwritable_input(self, keep: bool) -> int | None:
        if self.visible != 1 or self._widens or not self._forward_takes_call:
            return None
        kept = [index for index, _ in self.kept_arguments] if keep else []
        free = (index for index in self._in_place[0] if index not in kept)
        return next((i for i in free if self.in_specs[i] is self.out_specs[0]), None)

    def forward(
        self,
        op: "ArrayOp",
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray] | None = None,
        is_lent: bool = False,
    ) -> list[NDArray]:
        arrays: list[Any] = []
        for array in inputs:
            arrays.append(read_only_view(array._data))
        if self._is_special:
            arrays = self._arrange(arrays, inputs)
        if not self._forward_takes_call:
            results = op.forward(*arrays)
        elif out is None and not op.derives:
            results = op.forward(*arrays, call=self._calls[is_train][keep])
        else:
            buffers = () if out is None else self._offer(inputs, out)
            results = op.forward(*arrays, call=Call(self, is_train, keep, buffers, (), inputs))

        if self._has_states:
            self._store_states(arrays, inputs)
        results = [*results] if isinstance(results, (tuple, list)) else [results]
        if len(results) != len(self.out_specs):
            wanted = ", ".join(self.names.outputs)
            raise ContractError(f"forward should return {wanted}, but gave {len(results)} values")
        outputs = [self._accept(0, results, inputs, out)]
        count = len(results) if keep else self.visible
        if count > 1:
            for index in range(1, count):
                outputs.append(self._accept(index, results, inputs, out))
        return outputs

    def _arrange(self, arrays: list[Any], inputs: Sequence[NDArray]) -> list[Any]:
        """Make the states writable, widen float16, and put None for the inputs left out."""
        for index in range(self.arguments, len(inputs)):
            state = inputs[index]
            try:
                arrays[index] = state._for_writing()
            except ReadOnlyError:  # no fault yet, as many calls only read their states
                arrays[index] = state._copy()._data
        if self._widens:
            arrays = [self._widen(data) for data in arrays]
        for position in self._gaps:
            arrays.insert(position, None)
        return arrays

    def _store_states(self, arrays: list[Any], inputs: Sequence[NDArray]) -> None:
        """Write back the states of which forward had a copy."""
        for index in range(self.arguments - len(inputs), 0):
            state, data = inputs[index], arrays[index]
            if data is state._data:
                state._storage.version += 1  # as for `out=`, once more now that it is written
                continue
            if state.writable:
                state._assign(data)
            elif not np.array_equal(data, state._data, equal_nan=True):
                raise ReadOnlyError(
                    f"this call updates {self.names.states[index]}, which is read-only"
                )

    def _widen(self, data: Array) -> Array:
        if data.dtype != FLOAT16:
            return data
        wide = copy_of(data, self.ctx, FLOAT32)._data
        wide.setflags(write=data.flags.writeable)
        return wide

    def _offer(self, inputs: Sequence[NDArray], out: Sequence[NDArray]) -> list[Any]:
        """The outputs' allocators, with the arrays of `out` that are safe to write directly."""
        buffers: list[Any] = self.new_output.copy()
        if self._widens or not self.prop.writes_everything:
            return buffers
        for index, destination in enumerate(out):
            if destination._spec.stype != "default":
                continue
            target, in_place = destination._data, self._in_place[index]
            for position, array in enumerate(inputs):
                if array._data is target and position in in_place:
                    continue
                if _may_overlap(array, destination):
                    break
            else:
                buffers[index] = destination._for_writing
        return buffers

    def _accept(
        self,
        index: int,
        results: list[Any],
        inputs: Sequence[NDArray],
        out: Sequence[NDArray] | None,
    ) -> NDArray:
        """Wrap a result, copying it unless the memory is the result's alone."""
        is_unshared = getrefcount(results[index]) == HELD_ONCE
        result, spec = results[index], self.out_specs[index]
        if (
            type(result) is not ndarray
            or spec is None
            or result.shape != spec.shape
            or result.dtype != spec.dtype
        ):
            name, shape = self.names.outputs[index], self.out_shapes[index]
            result = _checked(result, f"forward's {name}", shape, self._result_dtypes[index])
            if index < self.visible:
                result = result.astype(self.out_dtypes[index], copy=False)
            spec = spec_of(result.shape, result.dtype, self.ctx)
        if out is not None and index < self.visible and result is out[index]._data:
            return out[index]
        # A view of an input is read-only, as the input is.
        if result.flags.carray:
            if is_unshared and (result.base is None or getrefcount(result.base) == HELD_ONCE):
                return NDArray(result, spec, Storage())
        elif self.prop.returns_view and result.flags.c_contiguous:
            source = inputs[0]
            if np.may_share_memory(result, source._data):
                view = result.view()
                view.setflags(write=source.writable)
                return source._view(view)
        elif self.owns_input and _is_reshaped(result, inputs[0]._data) and inputs[0].writable:
            return NDArray(inputs[0]._data.reshape(spec.shape), spec, inputs[0]._storage)
        results[index] = None  # a later result may now have the memory to itself
        return copy_of(result, self.ctx)

    def backward(
        self,
        op: "ArrayOp",
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
    ) -> Gradients:
        arrays: list[Any] = []
        for grad in out_grads[: self._incoming]:
            arrays.append(grad._data)
        every = inputs + outputs
        for where in self._needs:
            if type(where) is slice:
                arrays.append([member._data for member in every[where]])
            else:
                arrays.append(None if where is None else every[where]._data)
        if self._widens:
            arrays = [self._widen_need(need) for need in arrays]
        if self._backward_takes_call:
            results = op.backward(*arrays, call=Call(self, is_train, True, (), wanted))
        else:
            results = op.backward(*arrays)

        results = [*results] if isinstance(results, (tuple, list)) else [results]
        if len(results) != self.arguments + len(self._gaps):
            raise ContractError(
                f"backward should return a gradient or None for each of {', '.join(op.arguments)}"
                f", but gave {len(results)} values"
            )
        for position in reversed(self._gaps):
            del results[position]
        grads: Gradients = []
        for index in range(self.arguments):
            grads.append(self._accept_gradient(index, results) if wanted[index] else None)
        return grads

    def _widen_need(self, need: Any) -> Any:
        if isinstance(need, list):
            return [self._widen(member) for member in need]
        return None if need is None else self._widen(need)

    def _accept_gradient(self, index: int, results: list[Any]) -> NDArray:
        is_unshared = getrefcount(results[index]) == HELD_ONCE
        result, spec = results[index], self.in_specs[index]
        if type(result) is not ndarray or result.shape != spec.shape or result.dtype != spec.dtype:
            name = self.names.arguments[index]
            if result is None:
                raise ContractError(
                    f"backward gave None for {name}, whose gradient is needed. "
                    "If it is always zero, name the input in `non_differentiable`."
                )
            result = _checked(result, f"the gradient of {name}", spec.shape, self.in_dtypes[index])
            result = result.astype(spec.dtype, copy=False)
        flags = result.flags
        if flags.c_contiguous and not flags.writeable:  # an array that backward was given
            return NDArray(result, spec, Storage())
        is_unshared &= result.base is None or getrefcount(result.base) == HELD_ONCE
        if not (is_unshared and flags.carray):
            result, results[index] = copy_of(result, self.ctx)._data, None
        storage = Storage()
        if result.nbytes >= SMALLEST_POOLED:
            storage.is_spare = True
        return NDArray(read_only_view(result), spec, storage)


def _is_reshaped(result: Array, data: Array) -> bool:
    is_alike = result.size == data.size and result.dtype == data.dtype
    return is_alike and result.flags.c_contiguous and np.may_share_memory(result, data)


def _may_overlap(one: NDArray, other: NDArray) -> bool:
    first, second = one._storage, other._storage
    is_possible = first is second or first.exposed or second.exposed
    return is_possible and np.may_share_memory(one._data, other._data)


def _checked(result: Any, what: str, shape: PartialShape, dtype: DType) -> Array:
    if not isinstance(result, np.ndarray | np.generic):
        raise ContractError(f"{what} should be a NumPy array, but is {type(result).__name__}")
    array: Array = np.atleast_1d(np.asarray(result))
    if not fits(array.shape, shape):
        raise ContractError(f"{what} should have the inferred shape {shape}, but is {array.shape}")
    if array.dtype != dtype:
        raise ContractError(f"{what} should have the inferred dtype {dtype}, but is {array.dtype}")
    return array


@functools.lru_cache(maxsize=4096)
def takes_call(method: Callable[..., Any], arrays: int) -> bool:
    """Whether the method asks for a `Call`. Raises if it cannot take that many arrays."""
    signature = inspect.signature(method)
    options = dict.fromkeys(signature.parameters.keys() & {"call", "on_complete"})
    try:
        signature.bind(*range(1 + arrays), **options)
    except TypeError:
        raise ContractError(
            f"{method.__name__}{signature} cannot take the {arrays} arrays that the operator "
            "declares. forward gets `arguments` and `auxiliary_states`; backward gets the "
            "outputs' gradients and `backward_needs`."
        ) from None
    return "call" in options
