"""Record calls, and compute gradients through them. The two modes are per thread."""

import functools
from collections.abc import Sequence
from typing import Any

from ophost.array.creation import zeros
from ophost.array.ndarray import NDArray, copy_of
from ophost.array.spec import Spec
from ophost.contract.saving import Guard, check_intact, save, save_attributes
from ophost.dispatch.gradient_arrays import checked_request, head_gradient, store_gradients
from ophost.dispatch.tape import Leaf, Node, gradients, leaf_of
from ophost.errors import ContractError, GradientError, InputError, ShapeError
from ophost.registry.host import current_host
from ophost.runtime.modes import ModeScope, this_thread

__all__ = [
    "Function",
    "backward",
    "grad",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "set_recording",
    "set_training",
    "train_mode",
]

Arrays = NDArray | Sequence[NDArray]


def record(train_mode: bool = True) -> ModeScope:
    """Inside the `with` block, record calls for `backward`."""
    return ModeScope(True, train_mode)


def pause(train_mode: bool = False) -> ModeScope:
    """Inside the `with` block, record nothing."""
    return ModeScope(False, train_mode)


def train_mode() -> ModeScope:
    """Inside the `with` block, operators get `is_train=True`."""
    return ModeScope(None, True)


def predict_mode() -> ModeScope:
    """Inside the `with` block, operators get `is_train=False`."""
    return ModeScope(None, False)


def is_recording() -> bool:
    return this_thread.modes.recording


def is_training() -> bool:
    return this_thread.modes.training


def set_recording(is_recording: bool) -> bool:
    """Turn recording on or off. Returns what it was."""
    previous, this_thread.modes.recording = this_thread.modes.recording, bool(is_recording)
    return previous


def set_training(train_mode: bool) -> bool:
    """Turn the training mode on or off. Returns what it was."""
    previous, this_thread.modes.training = this_thread.modes.training, bool(train_mode)
    return previous


def _listed(arrays: Any) -> list[Any]:
    return list(arrays) if isinstance(arrays, (list, tuple)) else [arrays]


def mark_variables(
    variables: Arrays, gradients: Arrays, grad_reqs: str | Sequence[str] = "write"
) -> None:
    """Have `backward` put each variable's gradient in the given array: write, add or null."""
    arrays, buffers = _listed(variables), _listed(gradients)
    requests = [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else list(grad_reqs)
    if not len(arrays) == len(buffers) == len(requests):
        raise InputError("each variable needs one gradient array and one request")
    for array, buffer, request in zip(arrays, buffers, requests, strict=True):
        if not isinstance(array, NDArray) or not isinstance(buffer, NDArray):
            raise InputError("variables and gradients should be NDArrays. Use nd.array().")
        if buffer.shape != array.shape:
            raise ShapeError(f"the gradient array should be {array.shape}, but is {buffer.shape}")
        if checked_request(request) == "null":
            array._entry = None
        else:
            Leaf(array, buffer, request)


def attach_grad(array: NDArray, grad_req: str = "write", stype: str | None = None) -> None:
    """Have `backward` compute this array's gradient, into `grad`. Detaches it from any tape.

    The gradient is stored as `stype`, by default as the array is.
    """
    stype = array.stype if stype is None else stype
    mark_variables(array, zeros(array.shape, array.context, array.dtype, stype), grad_req)


def attached_grad(array: NDArray) -> NDArray | None:
    """The array that `backward` puts this one's gradient in, if one is attached."""
    leaf = leaf_of(array)
    return leaf.grad if leaf else None


def _run_tape(
    heads: Arrays, head_grads: Any, retain: bool, training: bool, targets: Any = None
) -> dict[Node, list[NDArray | None]]:
    arrays = _listed(heads)
    given = [None] * len(arrays) if head_grads is None else _listed(head_grads)
    if len(given) != len(arrays):
        raise InputError(f"there are {len(arrays)} heads, but {len(given)} head gradients")
    entries, seeds = [], []
    for index, head in enumerate(arrays):
        if not isinstance(head, NDArray):
            raise InputError("only an NDArray has a gradient. Make the inputs with nd.array().")
        entries.append(head._entry)
        seeds.append(head_gradient(head._spec, given[index]))
    if not any(entries):
        raise GradientError(
            "this array was not recorded. Call attach_grad() on an input, then compute the "
            "result inside `with autograd.record():`."
        )
    with ModeScope(False, training):
        return gradients(entries, seeds, retain, targets)


def backward(
    heads: Arrays, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Compute the gradients of the heads into every attached `grad` that they depend on.

    Head gradients default to ones. If an operator fails, no `grad` is changed.
    """
    reached = _run_tape(heads, head_grads, retain_graph, train_mode)
    results = [
        (leaf.grad, leaf.request, gradient)
        for leaf, (gradient,) in reached.items()
        if isinstance(leaf, Leaf) and leaf.grad is not None
    ]
    store_gradients(results, _listed(head_grads))


def backward_from(
    array: NDArray, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Compute this array's gradients, as `autograd.backward` does."""
    backward([array], [out_grad], retain_graph, train_mode)


def grad(
    heads: Arrays,
    variables: Arrays,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> Any:
    """The gradients of the heads with respect to `variables`, as new arrays. No `grad` changes."""
    if create_graph:
        raise GradientError("second-order gradients (create_graph=True) are not supported")
    arrays = _listed(variables)
    if not all(isinstance(array, NDArray) and array._entry for array in arrays):
        raise GradientError("each variable needs attach_grad() before it is used in a recording")
    nodes = {array._entry[0] for array in arrays}
    reached = _run_tape(heads, head_grads, bool(retain_graph), train_mode, nodes)
    results = []
    for position, array in enumerate(arrays):
        node, index = array._entry
        if node not in reached:
            raise GradientError(f"variable {position} was not used to compute the heads")
        found = reached[node][index]
        results.append(
            zeros(array.shape, array.context, array.dtype) if found is None else found._copy()
        )
    return results[0] if isinstance(variables, NDArray) else results


class Function:
    """A function of NDArrays with a hand-written gradient. Use a new instance for each call.

    Subclasses define `forward(self, *inputs)` and `backward(self, *output_grads)`.
    """

    saved_tensors: tuple[Any, ...] = ()
    _is_used = False

    def save_for_backward(self, *arrays: Any) -> None:
        """Keep arrays as `saved_tensors`. Backward raises if one has been overwritten."""
        self.saved_tensors = arrays

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise ContractError(f"{type(self).__name__} defines no forward")

    def backward(self, *output_grads: Any, **options: Any) -> Any:
        raise GradientError(f"a gradient is needed, but {type(self).__name__} defines no backward")

    def __call__(self, *inputs: Any) -> Any:
        arrays = [each for each in inputs if isinstance(each, NDArray)]
        for group in inputs:
            if isinstance(group, (list, tuple)):
                for member in group:
                    if isinstance(member, NDArray):
                        member._refuse_to_leave_tape("giving a Function a list with")
        parents = [array._entry for array in arrays]
        is_recorded = is_recording() and any(parents)
        if self._is_used:  # even an unrecorded call would replace what backward reads
            raise GradientError(f"a {type(self).__name__} holds one call's state. Make a new one.")
        with ModeScope(False, None):
            result = self.forward(
                *(x._read_only() if isinstance(x, NDArray) else x for x in inputs)
            )
        if not all(isinstance(each, NDArray) for each in _listed(result)):
            raise ContractError(f"{type(self).__name__}.forward should return NDArrays")
        outputs: list[NDArray] = []
        for each in _listed(result):
            # A new wrapper, as forward may have kept its own. A returned input is read-only.
            is_own = each.writable and all(each._storage is not y._storage for y in outputs)
            outputs.append(each._rewrapped() if is_own else each._copy())
        if is_recorded:
            self._is_used = True
            guards: list[Guard] = []
            self.saved_tensors = tuple(
                save(each, f"saved_tensors[{index}]", guards) if isinstance(each, NDArray) else each
                for index, each in enumerate(self.saved_tensors)
            )
            save_attributes(self, [*arrays, *outputs], guards)
            pullback = functools.partial(self._pullback, [x._spec for x in arrays], guards)
            Node(type(self).__name__, pullback, parents, parents, outputs, current_host())
        if isinstance(result, NDArray):
            return outputs[0]
        return outputs if isinstance(result, list) else tuple(outputs)

    def _pullback(
        self,
        specs: list[Spec],
        guards: list[Guard],
        out_grads: list[NDArray],
        wanted: Sequence[Any],
    ) -> list[NDArray | None]:
        check_intact(guards)
        results = _listed(self.backward(*out_grads))
        if len(results) != len(specs):
            raise ContractError(
                f"backward should return {len(specs)} gradients, not {len(results)}"
            )
        grads: list[NDArray | None] = [None] * len(specs)
        for index, (result, spec) in enumerate(zip(results, specs, strict=True)):
            if not wanted[index]:
                continue
            if not isinstance(result, NDArray) or result.shape != spec.shape:
                found = result.shape if isinstance(result, NDArray) else result
                raise ContractError(f"gradient {index} should be {spec.shape}, but is {found}")
            grads[index] = copy_of(result._data, spec.ctx, spec.dtype)._read_only()
        return grads
