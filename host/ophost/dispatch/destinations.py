"""The `out=` of a call."""

from typing import Any

import numpy as np

from ophost.array.ndarray import NDArray, from_user, share
from ophost.contract.plan import Plan
from ophost.dispatch.tape import leaf_of
from ophost.errors import (
    DeviceError,
    DTypeError,
    GradientError,
    InputError,
    ReadOnlyError,
    ShapeError,
)


def check_destinations(plan: Plan, out: Any) -> list[NDArray]:
    """`out` as a list of NDArrays, refused before anything is written if it cannot be used."""
    given = out if isinstance(out, (list, tuple)) else (out,)
    if len(given) != plan.visible:
        raise InputError(f"out should have {plan.visible} arrays, but has {len(given)}")
    destinations = []
    for index, array in enumerate(given):
        spec = plan.out_specs[index]
        if not isinstance(array, NDArray):
            if not isinstance(array, np.ndarray):
                raise InputError(f"out should be an array, but is a {type(array).__name__}")
            # The very array, so that an operator can tell that it is also an input.
            shared = share(array) if type(array) is np.ndarray else None
            array = from_user(array) if shared is None else shared
        if spec is not None and spec is not array._spec:
            _check_fit(array, spec.shape, spec.dtype)
            if array.context.device is not spec.ctx.device:
                raise DeviceError(f"out is on {array.context}, not {spec.ctx}. Use copyto().")
        if not (array._data.flags.writeable if type(array) is NDArray else array.writable):
            raise ReadOnlyError("out is read-only, as an operator's inputs are")
        destinations.append(array)
    return destinations


def check_recordable(out: Any) -> None:
    if not all(isinstance(x, NDArray) for x in (out if isinstance(out, (list, tuple)) else (out,))):
        raise GradientError("a recorded result would lose its gradient in a NumPy array as `out`")


def check_overwritable(array: NDArray) -> None:
    """While recording, refuse a write that would leave the tape wrong about some array."""
    if leaf_of(array) or array._storage.viewed:
        kind = "has a gradient attached" if leaf_of(array) else "shares its memory with a view"
        raise GradientError(
            f"an array that {kind} cannot be changed in place while recording. "
            "Write `x = x + y` for `x += y`, or change it under autograd.pause()."
        )


def _check_fit(array: NDArray, shape: Any, dtype: Any) -> None:
    if array.shape != shape:
        raise ShapeError(f"out should be {shape}, but is {array.shape}")
    if array._spec.dtype != dtype:
        raise DTypeError(f"out should be {dtype}, but is {array._spec.dtype}")


def deliver(outputs: list[NDArray], destinations: list[NDArray]) -> None:
    """Copy the outputs that were not written in place."""
    for index, destination in enumerate(destinations):
        output = outputs[index]
        if output is not destination:
            _check_fit(destination, output.shape, output._spec.dtype)
            destination._assign(output)
        elif not destination._storage.is_busy:  # or else the engine does this when it is done
            # Another thread may have derived something from it while it was being written.
            destination._storage.version += 1
