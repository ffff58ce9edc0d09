"""One executor for each of a module's contexts, with every batch split among them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ophost import nd
from ophost.array.ndarray import NDArray
from ophost.errors import ShapeError
from ophost.graph.executor import Executor
from ophost.graph.symbol import Symbol
from ophost.runtime.context import Context
from ophost.training.batches import DataDesc


class Replicas:
    """`inputs` describes whole batches, and `shares` how much of one each context takes."""

    def __init__(
        self,
        symbol: Symbol,
        contexts: Sequence[Context],
        shares: Sequence[float],
        inputs: Sequence[DataDesc],
        param_names: list[str],
        requests: Mapping[str, str],
        shared: "Replicas | None",
    ) -> None:
        self.contexts, self.param_names, self._shares = contexts, param_names, shares
        self.aux_names = symbol.list_auxiliary_states()
        self._axes = {desc.name: DataDesc.get_batch_axis(desc.layout) for desc in inputs}
        self._output_axes = [DataDesc.get_batch_axis(head.attr("__layout__")) for head in symbol]
        self.batch_size = self._size({desc.name: desc for desc in inputs})
        self.slices = self._slices(self.batch_size)
        if len(self.slices) < len(contexts):
            raise ShapeError(f"a batch of {self.batch_size} is too small for {contexts}")

        self.execs: list[Executor] = []
        dtypes = {desc.name: desc.dtype for desc in inputs}
        for number, (ctx, rows) in enumerate(zip(contexts, self.slices, strict=True)):
            lender = shared.execs[number] if shared else None
            lent = [name for name in param_names if lender and name in lender.arg_dict]
            shapes: dict[str, Any] = {desc.name: self._part_shape(desc, rows) for desc in inputs}
            self.execs.append(
                symbol.simple_bind(
                    ctx, requests, dtypes, shared_arg_names=lent, shared_exec=lender, **shapes
                )
            )
        #: The executors that ran last, which are fewer for a very small batch.
        self.active = self.execs
        self._outputs: list[list[NDArray]] | None = None
        self._states_differ = False

    # Each is a list with, for every variable, a list of its arrays on the contexts.

    @property
    def param_arrays(self) -> list[list[NDArray]]:
        return [[each.arg_dict[name] for each in self.execs] for name in self.param_names]

    @property
    def grad_arrays(self) -> list[list[NDArray | None]]:
        return [[each.grad_dict[name] for each in self.execs] for name in self.param_names]

    @property
    def aux_arrays(self) -> list[list[NDArray]]:
        return [[each.aux_dict[name] for each in self.execs] for name in self.aux_names]

    def _size(self, inputs: Mapping[str, Any]) -> int:
        sizes = {n: x.shape[self._axis(n)] for n, x in inputs.items() if self._axis(n) >= 0}
        if len(self.contexts) > 1 and len(set(sizes.values())) > 1:
            raise ShapeError(f"to be split, the inputs need one batch size, but have {sizes}")
        return int(next(iter(sizes.values()), 1))

    def _axis(self, name: str) -> int:
        return self._axes.get(name, 0)

    def _slices(self, size: int) -> list[slice]:
        """The rows for the first contexts: all, unless there are too few to go round."""
        total = sum(self._shares)
        ends = [round(size * share / total) for share in itertools.accumulate(self._shares)]
        return [slice(*pair) for pair in itertools.pairwise(sorted({0, *ends}))] or [slice(0, 0)]

    def _part_shape(self, desc: DataDesc, rows: slice) -> tuple[int, ...]:
        shape = list(desc.shape)
        if len(self.contexts) > 1 and self._axis(desc.name) >= 0:
            shape[self._axis(desc.name)] = rows.stop - rows.start
        return tuple(shape)

    def forward(self, inputs: dict[str, Any], is_train: bool) -> None:
        if len(self.execs) == 1:
            self._outputs = [self.execs[0].forward(is_train, **inputs)]
            return
        if not is_train:
            self.average_states()
        self.slices = self._slices(self._size(inputs))
        self.active = self.execs[: len(self.slices)]
        self._states_differ = is_train
        self._outputs = [
            each.forward(is_train, **{n: _part(x, self._axis(n), rows) for n, x in inputs.items()})
            for each, rows in zip(self.active, self.slices, strict=True)
        ]

    def backward(self, out_grads: Sequence[Any] | None) -> None:
        if out_grads is None or len(self.execs) == 1:
            for each in self.active:
                each.backward(out_grads)
            return
        outputs = zip(out_grads, self.outputs(merge=False), self._output_axes, strict=False)
        by_output = [_split_like(grad, parts, axis) for grad, parts, axis in outputs]
        for number, each in enumerate(self.active):
            each.backward([parts[number].as_in_context(each._ctx) for parts in by_output])

    def average_states(self) -> None:
        """Make the auxiliary states agree, which each context has moved by its own rows."""
        for copies in self.aux_arrays if self._states_differ else ():
            mean = sum(copy.asnumpy().astype(float) for copy in copies) / len(copies)
            for copy in copies:
                copy[:] = mean
        self._states_differ = False

    def outputs(self, merge: bool) -> list[Any]:
        results = self._outputs or [each.outputs for each in self.execs]
        if merge and len(results) == 1:
            return results[0].copy()
        by_output = zip(zip(*results, strict=True), self._output_axes, strict=True)
        return [_joined(parts, axis) if merge else list(parts) for parts, axis in by_output]

    def arrays(self, names: Sequence[str], merge: bool, gradients: bool = False) -> list[Any]:
        """These inputs, or their gradients, as the last batch left them."""
        tables = [each.grad_dict if gradients else each.arg_dict for each in self.active]
        by_name = (([table[name] for table in tables], self._axis(name)) for name in names)
        return [_joined(parts, axis) if merge else parts for parts, axis in by_name]

    def set_input(self, name: str, value: Any) -> None:
        """From a number, a whole array, or a list with an array for each context."""
        for number, (each, rows) in enumerate(zip(self.active, self.slices, strict=True)):
            part = value[number] if isinstance(value, list | tuple) else value
            if len(self.execs) > 1 and hasattr(value, "shape"):
                part = _part(value, self._axis(name), rows)
            each.arg_dict[name][:] = part

    def current(self, desc: DataDesc) -> DataDesc:
        """The description with the shape of the last batch."""
        if desc.name not in self._axes:
            return desc
        shapes, axis = (
            [each.arg_dict[desc.name].shape for each in self.active],
            self._axis(desc.name),
        )
        shape = list(shapes[0])
        if axis >= 0:
            shape[axis] = sum(each[axis] for each in shapes)
        return DataDesc(desc.name, tuple(shape), desc.dtype, desc.layout)


def _part(array: Any, axis: int, rows: slice) -> Any:
    if axis < 0:
        return array
    return array[rows] if axis == 0 else array[(slice(None),) * axis + (rows,)]


def _split_like(grad: Any, parts: Sequence[NDArray], axis: int) -> list[Any]:
    """Undo `_joined`. An output need not have one row for each example, so its parts decide."""
    if axis < 0 or len(parts) == 1:
        return [grad] * len(parts)
    ends = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    if grad.shape[axis : axis + 1] != (ends[-1],):
        raise ShapeError(
            f"the head gradient should have {ends[-1]} along axis {axis}, but is {grad.shape}"
        )
    return [_part(grad, axis, slice(*pair)) for pair in itertools.pairwise(ends)]


def _joined(parts: Sequence[NDArray], axis: int) -> NDArray:
    if len(parts) == 1 or axis < 0:
        return parts[0]
    joined: NDArray = nd.concat(*(part.as_in_context(parts[0].context) for part in parts), dim=axis)
    return joined
