"""An optimizer with the states of its weights, and those states as the bytes of a `.params` file.

The file's first array is JSON text. It holds the update counts, and each state's structure with
the position of an array in place of the array.
"""

import io
import json
from typing import Any

import numpy as np

from ophost.array import files, params_format
from ophost.array.creation import array as make_array
from ophost.array.ndarray import NDArray
from ophost.errors import ContractError, FileFormatError
from ophost.runtime.context import CPU, Context
from ophost.training.base_optimizer import Index, Optimizer

_PICKLE = b"\x80"


class Updater:
    """`updater(index, grad, weight)` updates a weight, whose state it makes on first sight."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.states: dict[Index, Any] = {}
        self._loaded: set[Index] = set()  # states that are not yet on their weight's device

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        if isinstance(index, list | tuple):
            for each in zip(index, grad, weight, strict=True):
                self(*each)
            return
        if index not in self.states:
            self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
        elif index in self._loaded:
            self.states[index] = self.sync_state_context(self.states[index], weight.context)
            self._loaded.remove(index)
        self.optimizer.update_multi_precision(index, weight, grad, self.states[index])

    def sync_state_context(self, state: Any, context: Context) -> Any:
        """The state with its arrays on `context`."""
        arrays: list[NDArray] = []
        layout = _packed(state, arrays)
        return _unpacked(layout, [array.as_in_context(context) for array in arrays])

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """The states and update counts, and with `dump_optimizer` its numeric settings too."""
        optimizer, arrays = self.optimizer, list[NDArray]()
        saved = {
            "states": self.states,
            "counts": optimizer._index_update_count,
            "num_update": optimizer.num_update,
            "settings": _numbers(optimizer) if dump_optimizer else {},
            "schedule": _numbers(optimizer.lr_scheduler) if dump_optimizer else {},
        }
        text = json.dumps([type(optimizer).__name__, _packed(saved, arrays)])
        header = make_array(np.frombuffer(text.encode(), np.uint8), CPU, np.uint8)
        file = io.BytesIO()
        params_format.write(file, [header, *(x.as_in_context(CPU) for x in arrays)], [])
        return file.getvalue()

    def set_states(self, states: bytes) -> None:
        """Go on from what `get_states` gave, with an optimizer of the same class."""
        if states.startswith(_PICKLE):
            raise FileFormatError(
                "these optimizer states are a pickle, as MXNet writes them, and loading one can "
                "run code. Load the checkpoint without them."
            )
        optimizer, contents = self.optimizer, files.load_frombuffer(states)
        try:
            name, layout = json.loads(contents[0].asnumpy().tobytes())
            saved = _unpacked(layout, contents[1:])
            loaded, settings, schedule = (
                dict(saved[k]) for k in ("states", "settings", "schedule")
            )
            counts = {index: int(count) for index, count in dict(saved["counts"]).items()}
            num_update = int(saved["num_update"])
        except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
            raise FileFormatError("these arrays are not an optimizer's states") from None
        if name != type(optimizer).__name__:
            raise FileFormatError(
                f"these are states of {name}, but the optimizer is {type(optimizer).__name__}"
            )
        self.states, self._loaded = loaded, set(loaded)
        optimizer._index_update_count, optimizer.num_update = counts, num_update
        for owner, numbers in ((optimizer, settings), (optimizer.lr_scheduler, schedule)):
            for key in numbers.keys() & _numbers(owner).keys():
                setattr(owner, key, numbers[key])


def get_updater(optimizer: Optimizer) -> Updater:
    return Updater(optimizer)


def _numbers(owner: object) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", {}).items()
    return {key: value for key, value in attributes if isinstance(value, int | float | np.number)}


def _packed(state: Any, arrays: list[NDArray]) -> Any:
    """The state as JSON can hold it. Its arrays are appended to `arrays`."""
    match state:
        case None | int() | float() | str():
            return state
        case np.generic():
            return state.item()
        case NDArray():
            arrays.append(state)
            return {"array": len(arrays) - 1}
        case np.ndarray():
            held = _packed(make_array(state, CPU, state.dtype), arrays)
            return {"numpy": held, "shape": state.shape}
        case tuple():
            return {"tuple": _packed(list(state), arrays)}
        case list():
            return [_packed(each, arrays) for each in state]
        case dict():
            return {"dict": _packed(list(state.items()), arrays)}
    raise ContractError(
        "to be saved, an optimizer's state should be made of arrays, numbers, text, tuples, lists "
        f"and dicts, but has a {type(state).__name__}"
    )


def _unpacked(layout: Any, arrays: list[NDArray]) -> Any:
    match layout:
        case {"array": position}:
            return arrays[position]
        case {"numpy": {"array": position}, "shape": shape}:
            return arrays[position].asnumpy().reshape(shape)
        case {"tuple": items}:
            return tuple(_unpacked(items, arrays))
        case {"dict": items}:
            return dict(_unpacked(items, arrays))
        case list():
            return [_unpacked(each, arrays) for each in layout]
    return layout
