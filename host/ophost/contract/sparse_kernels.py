"""Run an operator's own code on sparse arrays, and check what it gives."""

import functools
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray, read_only_view
from ophost.array.sparse import BaseSparseNDArray, converted, wrap, wrap_as, zeros_of
from ophost.array.sparse_data import SparseData
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.contract.array_plan import HELD_ONCE, ArrayPlan, takes_call
from ophost.contract.call import Call
from ophost.contract.classic_plan import ClassicPlan, collect_assigned
from ophost.contract.plan import Gradients, Plan
from ophost.errors import ContractError
from ophost.runtime.dtypes import Array


class SparseCall(Call):
    """The `call` of `forward_sparse` and `backward_sparse`."""

    __slots__ = ("_op", "_plan_for")
    _op: Any
    _plan_for: Callable[..., Plan]

    def dense(self, *arrays: Array) -> Array:
        """The first result of the operator's `forward` on these arrays: the stored values, say."""
        ctx = self._plan.ctx
        inputs = [
            NDArray(np.ascontiguousarray(data), spec_of(data.shape, data.dtype, ctx), Storage())
            for data in arrays
        ]
        plan = self._plan_for(*(array._spec for array in inputs))
        result = plan.forward(self._op, inputs, self.is_train, False)[0]
        return result._data.copy() if result._storage.viewed else result._data


def _lent(array: Any) -> Any:
    """An input as a kernel sees it."""
    if isinstance(array, BaseSparseNDArray):
        value = array._value
        return value.with_data(read_only_view(value.data))
    return None if array is None else read_only_view(array._data)


class ArrayKernel:
    """An `ArrayOp`'s `forward_sparse` and `backward_sparse`."""

    def __init__(self, dense: ArrayPlan) -> None:
        self._dense = dense
        self._plan_for = functools.lru_cache(16)(
            lambda *specs: dense.prop._plan(dense.name, specs, dense.ctx)
        )

    def _run(self, op: Any, method: str, arrays: list[Any], call: SparseCall) -> list[Any]:
        function = getattr(type(self._dense.prop), method)
        call._op, call._plan_for = op, self._plan_for
        options = {"call": call} if takes_call(function, len(arrays)) else {}
        results = function(op, *arrays, **options)
        return [*results] if isinstance(results, (tuple, list)) else [results]

    def forward(
        self,
        op: Any,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray],
        specs: list[Any],
    ) -> list[NDArray]:
        dense = self._dense
        arrays = [*map(_lent, inputs[: dense.arguments])]
        states = inputs[dense.arguments :]
        for state in states:
            if state._spec.stype != "default":
                raise ContractError("infer_storage_type should make an ArrayOp's states default")
            arrays.append(state._for_writing())
        for position in dense._gaps:
            arrays.insert(position, None)
        buffers: list[Any] = dense.new_output.copy()
        for index, target in enumerate(out):
            if self._is_updated_in_place(index, inputs, target):
                buffers[index] = target._for_writing
        results = self._run(
            op, "forward_sparse", arrays, SparseCall(dense, is_train, keep, buffers)
        )
        if len(results) != len(specs):
            wanted = ", ".join(dense.names.outputs)
            raise ContractError(f"forward_sparse should return {wanted}, not {len(results)} values")
        for state in states:
            state._storage.version += 1
        count = len(results) if keep else dense.visible
        return [self._output(index, results, inputs, out, specs[index]) for index in range(count)]

    def _is_updated_in_place(self, index: int, inputs: Sequence[NDArray], target: NDArray) -> bool:
        """Whether the target is one input that may be overwritten, and overlaps no other."""
        if target._spec.stype != "default":
            return False
        data, overlapping = target._data, []
        for position, array in enumerate(inputs):
            if array is target or (
                array._spec.stype == "default" and np.may_share_memory(array._data, data)
            ):
                is_same = array._data is data or array._data.ctypes.data == data.ctypes.data
                overlapping.append(is_same and position in self._dense._in_place[index])
        return overlapping == [True]

    def _output(
        self,
        index: int,
        results: list[Any],
        inputs: Sequence[NDArray],
        out: Sequence[NDArray],
        spec: Any,
    ) -> NDArray:
        if isinstance(results[index], SparseData):
            return _accepted(results, index, spec, self._dense.names.outputs[index])
        if (
            out[index:]
            and out[index]._spec.stype == "default"
            and results[index] is out[index]._data
        ):
            return out[index]
        return _stored_as(self._dense._accept(index, results, inputs, None), spec)

    def backward(
        self,
        op: Any,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
        specs: list[Spec],
    ) -> Gradients:
        dense, every = self._dense, inputs + outputs
        arrays = [*map(_lent, out_grads[: dense._incoming])]
        for where in dense._needs:
            need = None if where is None else every[where]
            arrays.append([*map(_lent, need)] if isinstance(need, list) else _lent(need))
        call = SparseCall(dense, is_train, True, (), wanted)
        results = self._run(op, "backward_sparse", arrays, call)
        if len(results) != dense.arguments + len(dense._gaps):
            raise ContractError(
                "backward_sparse should return a gradient or None for each of "
                f"{', '.join(op.arguments)}, but gave {len(results)} values"
            )
        for position in reversed(dense._gaps):
            del results[position]
        return [self._gradient(i, results, s) if wanted[i] else None for i, s in enumerate(specs)]

    def _gradient(self, index: int, results: list[Any], spec: Spec) -> NDArray:
        if not isinstance(results[index], SparseData):
            return _stored_as(self._dense._accept_gradient(index, results), spec)._read_only()
        name = self._dense.names.arguments[index]
        grad = _accepted(results, index, spec, f"the gradient of {name}", is_writable=False)
        if spec.stype != "default":
            grad._storage.sparse.is_spare = True
        return grad


def _stored_as(array: NDArray, spec: Spec | None) -> NDArray:
    return array if spec is None or array.stype == spec.stype else converted(array, spec.stype)


def _accepted(
    results: list[Any], index: int, spec: Spec | None, name: str, is_writable: bool = True
) -> NDArray:
    """Wrap a sparse result, copying its values unless they are the result's alone."""
    is_unshared = getrefcount(results[index]) == getrefcount(results[index].data) == HELD_ONCE
    value = results[index]._sealed()
    data = value.data
    if spec is None or (value.shape, data.dtype) != (spec.shape, spec.dtype):
        inferred = "a shape" if spec is None else f"{spec.dtype} {spec.shape}"
        raise ContractError(
            f"{name} should have {inferred} from the inference, but is {data.dtype} {value.shape}"
        )
    is_unshared &= data.base is None or getrefcount(data.base) == HELD_ONCE
    if not (is_unshared and data.flags.carray):
        value = value.with_data(data.copy())
    if value.stype == spec.stype:
        return wrap_as(value, spec, is_writable)
    array = converted(wrap(value, spec.ctx), spec.stype)
    return array if is_writable else array._read_only()


class ClassicKernel:
    """A `CustomOp`, which gets sparse NDArrays in its usual lists."""

    def __init__(self, dense: ClassicPlan) -> None:
        self._dense = dense

    def forward(
        self,
        op: Any,
        inputs: Sequence[NDArray],
        is_train: bool,
        keep: bool,
        out: Sequence[NDArray],
        specs: list[Any],
    ) -> list[NDArray]:
        dense, count = self._dense, self._dense.arguments
        in_data, aux = (
            [x._read_only() for x in inputs[:count]],
            [x.detach() for x in inputs[count:]],
        )
        outputs = [zeros_of(spec) if spec else dense._unsized(i) for i, spec in enumerate(specs)]
        out_data, states = outputs.copy(), aux.copy()
        op.forward(is_train, ["write"] * len(outputs), in_data, out_data, aux)
        collect_assigned(aux, states)
        collect_assigned(out_data, outputs)
        return [array._rewrapped() for array in outputs]

    def backward(
        self,
        op: Any,
        out_grads: list[NDArray],
        inputs: list[Any],
        outputs: list[Any],
        wanted: Sequence[Any],
        is_train: bool,
        specs: list[Spec],
    ) -> Gradients:
        dense, count = self._dense, self._dense.arguments
        pairs = zip(dense._hidden_grads, out_grads, strict=True)
        out_grads = [grad if hidden is None else hidden for hidden, grad in pairs]
        requests = ["write" if is_wanted else "null" for is_wanted in wanted]
        grads, aux = [*map(zeros_of, specs)], [state.detach() for state in inputs[count:]]
        in_grad, states = grads.copy(), aux.copy()
        # In a graph, nothing has made the sparse ones read-only yet.
        in_data = [x._read_only() if x.stype != "default" else x for x in inputs[:count]]
        outputs = [y._read_only() if y.stype != "default" else y for y in outputs]
        op.backward(requests, out_grads, in_data, outputs, in_grad, aux)
        collect_assigned(aux, states)
        collect_assigned(in_grad, grads)
        return [grad._read_only() for grad in grads]
