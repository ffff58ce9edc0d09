"""Checkpoints: `PREFIX-symbol.json`, and `PREFIX-0007.params` for epoch 7."""

import contextlib
import importlib
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ophost.array import files
from ophost.array.atomic import atomic_write
from ophost.array.ndarray import NDArray
from ophost.errors import FileFormatError
from ophost.graph.symbol import Symbol, load

__all__ = [
    "BatchEndParam",
    "load_checkpoint",
    "load_params",
    "read_weights",
    "save_checkpoint",
    "write_weights",
]

Weights = dict[str, NDArray]
PathLike = str | os.PathLike[str]


class BatchEndParam(NamedTuple):
    """What a callback is given after a batch."""

    epoch: int
    nbatch: int
    eval_metric: Any
    locals: dict[str, Any] | None


def _symbol_path(prefix: PathLike) -> str:
    return f"{os.fspath(prefix)}-symbol.json"


def _params_path(prefix: PathLike, epoch: int) -> str:
    return f"{os.fspath(prefix)}-{epoch:04d}.params"


def save_checkpoint(
    prefix: PathLike,
    epoch: int,
    symbol: Symbol | None,
    arg_params: Mapping[str, NDArray],
    aux_params: Mapping[str, NDArray],
    remove_amp_cast: bool = True,
) -> None:
    """Write the weights and, unless it is None, the symbol."""
    with contextlib.ExitStack() as drafts:
        # Neither file is replaced until both have been written.
        if symbol is not None:
            file = drafts.enter_context(atomic_write(_symbol_path(prefix)))
            file.write(symbol.tojson().encode())
            file.flush()
        write_weights(_params_path(prefix, epoch), arg_params, aux_params)


def write_weights(
    path: PathLike, arg_params: Mapping[str, NDArray], aux_params: Mapping[str, NDArray]
) -> None:
    """Write one file, with `arg:` or `aux:` before each name."""
    groups = {"arg": arg_params, "aux": aux_params}
    named = {f"{kind}:{name}": x for kind, group in groups.items() for name, x in group.items()}
    files.save(path, named)


def read_weights(path: PathLike, states: Collection[str] = ()) -> tuple[Weights, Weights]:
    """The arguments and auxiliary states in a file of named arrays.

    Gluon wrote names without `arg:` or `aux:`. Of those, the ones in `states` are auxiliary.
    """
    arrays = files.load(path) or {}
    if not isinstance(arrays, dict):
        raise FileFormatError(f"{os.fspath(path)} holds a list of arrays, not named weights")
    arguments: Weights = {}
    auxiliary: Weights = {}
    for key, array in arrays.items():
        name = key[4:] if key.startswith(("arg:", "aux:")) else key
        group = auxiliary if key.startswith("aux:") or key in states else arguments
        if group.setdefault(name, array) is not array:
            raise FileFormatError(f"{os.fspath(path)} has {name!r} both with and without a prefix")
    return arguments, auxiliary


def load_params(prefix: PathLike, epoch: int) -> tuple[Weights, Weights]:
    """A checkpoint's arguments and auxiliary states."""
    return read_weights(_params_path(prefix, epoch))


def load_checkpoint(prefix: PathLike, epoch: int) -> tuple[Symbol, Weights, Weights]:
    """A checkpoint's symbol, arguments and auxiliary states."""
    symbol = load(_symbol_path(prefix))
    return symbol, *read_weights(_params_path(prefix, epoch), set(symbol.list_auxiliary_states()))


def __getattr__(name: str) -> Any:
    if name == "FeedForward":  # imported on demand, with all the rest of training
        return importlib.import_module("ophost.training.feed_forward").FeedForward
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
