"""Run the float model on sample batches, to find the ranges of its activations."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from ophost.array.ndarray import NDArray
from ophost.contrib.quantization.statistics import Extremes
from ophost.errors import DataError, InputError
from ophost.graph import binding
from ophost.graph.executor import Executor
from ophost.graph.node import Edge
from ophost.graph.symbol import Symbol
from ophost.runtime.context import Context

Ranges = dict[Edge, tuple[float, float]]
Batch = dict[str, NDArray]


def batches(
    source: Any, data_names: Sequence[str], label_names: Sequence[str], examples: int | None
) -> Iterator[Batch]:
    """The batches by name, up to the one that reaches `examples`, with a progress bar."""
    if isinstance(source, NDArray | np.ndarray | Mapping | str) or not isinstance(source, Iterable):
        raise InputError(
            "calib_data should be a DataIter or an iterable of batches, but is a "
            f"{type(source).__name__}. Put a single batch in a list."
        )
    if hasattr(source, "provide_data"):
        data_names = [each[0] for each in source.provide_data]
    if hasattr(source, "reset"):
        source.reset()
    length = len(source) if isinstance(source, Sequence) else None
    seen, console = 0, Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("Calibrating", total=examples or length)
        for batch in source:
            named = _by_name(batch, data_names, label_names)
            yield named
            size = next((array.shape[0] for array in named.values()), 0)
            seen += size
            progress.advance(task, size if examples else 1)
            if examples and seen >= examples:
                return


def _by_name(batch: Any, data_names: Sequence[str], label_names: Sequence[str]) -> Batch:
    if isinstance(batch, NDArray | np.ndarray):
        batch = [batch]
    elif hasattr(batch, "label"):
        batch = [*batch.data, *(batch.label or ())]
    if isinstance(batch, list | tuple):
        batch = dict(zip([*data_names, *label_names], batch, strict=False))
    if not isinstance(batch, Mapping):
        raise InputError(
            "a batch should be a DataBatch, an array, or a dict or list of arrays, but is a "
            f"{type(batch).__name__}"
        )
    return {name: binding.as_array(value, name) for name, value in batch.items()}


def calibrated(
    wanted: Mapping[Edge, Extremes],
    weights: Mapping[str, NDArray],
    source: Iterator[Batch],
    ctx: Context,
) -> Ranges:
    """Each wanted value's range. Only one batch's activations exist at a time."""
    if not wanted:
        return {}
    probe = Symbol(wanted)
    first = next(source, None)
    if first is None:
        raise DataError("calib_data holds no batch")
    executor = _bound(probe, weights, first, ctx)
    for batch in itertools.chain([first], source):
        outputs = executor.forward(
            False, **{n: x for n, x in batch.items() if n in executor.arg_dict}
        )
        for name, each, output in zip(probe.list_outputs(), wanted.values(), outputs, strict=True):
            if not each.add(np.asarray(output)):
                raise DataError(f"{name} holds NaN or an infinity on the calibration data")
    return {edge: statistic.range() for edge, statistic in wanted.items()}


def _bound(probe: Symbol, weights: Mapping[str, NDArray], batch: Batch, ctx: Context) -> Executor:
    graph = probe._graph
    known = {name: x for name, x in {**weights, **batch}.items() if name in graph.variables}
    missing = [n for n in graph.variables if n not in known and not graph.follows_batch(n)]
    if missing:
        raise InputError(
            f"neither the weights nor the batches, which hold {', '.join(batch) or 'nothing'}, "
            f"have {', '.join(missing[:20])}. data_names names the arrays of a batch."
        )
    shapes: dict[str, Any] = {name: x.shape for name, x in known.items()}
    dtypes = {name: x.dtype for name, x in known.items() if name not in batch}
    executor = probe.simple_bind(ctx, "null", dtypes, **shapes)
    executor.copy_params_from(weights, weights, allow_extra_params=True)
    return executor
