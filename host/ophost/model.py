"""Checkpoints: `PREFIX-symbol.json`, and `PREFIX-0007.params` for epoch 7."""

import os
from collections.abc import Collection, Mapping

from ophost.array import files
from ophost.array.ndarray import NDArray
from ophost.errors import FileFormatError
from ophost.graph.symbol import Symbol, load

__all__ = ["load_checkpoint", "load_params", "read_weights", "save_checkpoint"]

Weights = dict[str, NDArray]
PathLike = str | os.PathLike[str]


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
    groups = {"arg": arg_params, "aux": aux_params}
    named = {f"{kind}:{name}": x for kind, group in groups.items() for name, x in group.items()}
    files.save(_params_path(prefix, epoch), named)
    if symbol is not None:
        symbol.save(f"{os.fspath(prefix)}-symbol.json")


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
        (auxiliary if key.startswith("aux:") or key in states else arguments)[name] = array
    return arguments, auxiliary


def load_params(prefix: PathLike, epoch: int) -> tuple[Weights, Weights]:
    """A checkpoint's arguments and auxiliary states."""
    return read_weights(_params_path(prefix, epoch))


def load_checkpoint(prefix: PathLike, epoch: int) -> tuple[Symbol, Weights, Weights]:
    """A checkpoint's symbol, arguments and auxiliary states."""
    symbol = load(f"{os.fspath(prefix)}-symbol.json")
    return symbol, *read_weights(_params_path(prefix, epoch), set(symbol.list_auxiliary_states()))
