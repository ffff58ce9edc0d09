"""Sums and broadcasts of NDArrays over a job's ranks. Each takes its arrays by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ophost import engine, nd
from ophost.array.ndarray import NDArray
from ophost.collective import Job
from ophost.runtime.context import CPU

# Background exchanges all write this, so they run in the order of the program on every rank.
_TURN = engine.new_variable()


def broadcast(job: Job, name: Any, array: NDArray) -> NDArray:
    """A new array on the CPU with rank 0's values."""
    purpose = _purpose("the initial value of", {name: array})
    if array.stype != "default":
        return _sum_rows(job, purpose, array, is_included=job.rank == 0)
    copy: NDArray = array.detach().copyto(CPU)
    job.begin(purpose).broadcast(copy._for_writing())
    return copy


def start_sums(job: Job, arrays: Mapping[Any, NDArray], in_place: bool) -> dict[Any, NDArray]:
    """Each array's sum over the ranks. Dense ones travel together, and make their readers wait."""
    totals = {}
    for name, array in arrays.items():
        if array.stype != "default":
            totals[name] = _sum_rows(job, _purpose("the sum of", {name: array}), array)
            if in_place:
                totals[name].copyto(array)
    dense = {name: x.as_in_context(CPU) for name, x in arrays.items() if name not in totals}
    for name, array in dense.items():
        totals[name] = array if in_place else nd.empty(array.shape, CPU, array.dtype)
    if dense:
        _start_dense_sums(job, dense, [totals[name] for name in dense])
    for name, array in dense.items():
        if in_place and array is not arrays[name]:
            start_copy(array, arrays[name])
    return totals


def start_copy(source: NDArray, destination: NDArray, priority: int = 0) -> None:
    engine.push(lambda: source.copyto(destination), source, destination, priority, "copy")


def _start_dense_sums(job: Job, arrays: Mapping[Any, NDArray], totals: list[NDArray]) -> None:
    # The engine skips a function whose arrays carry a failure, but an exchange that has been
    # announced must take place. So it gets plain memory, and a second function holds the arrays.
    sources = [array._data for array in arrays.values()]
    destinations = [total._for_writing() for total in totals]
    exchange = job.begin(_purpose("the sum of", arrays), background=True)
    errors = []

    def carry_out() -> None:
        try:
            exchange.sum(sources, destinations)
        except Exception as error:
            errors.append(error)

    def release() -> None:
        if errors:
            raise errors.pop()

    engine.push(carry_out, write=_TURN, prop="prioritized")
    engine.push(release, read=[_TURN, *arrays.values()], write=totals, prop="prioritized")


def _sum_rows(job: Job, purpose: str, array: NDArray, is_included: bool = True) -> NDArray:
    """Only the rows that a rank has are sent. They are added in the order of the ranks."""
    sent = slice(None if is_included else 0)
    own_rows, own_values = array.indices.asnumpy()[sent], array.data.asnumpy()[sent]
    exchange = job.begin(purpose)
    rows, values = exchange.gather(own_rows.astype(np.int64)), exchange.gather(own_values)
    union = np.unique(np.concatenate(rows))
    total = np.zeros((len(union), *array.shape[1:]), array.dtype)
    with np.errstate(all="ignore"):
        for its_rows, its_values in zip(rows, values, strict=True):
            total[np.searchsorted(union, its_rows)] += its_values
    return rows_of(array, union, total)


def rows_of(like: NDArray, rows: Any, values: Any) -> NDArray:
    """A row-sparse array on the CPU, of the shape and dtype of `like`."""
    array: NDArray = nd.sparse.row_sparse_array(
        (values, rows), shape=like.shape, ctx=CPU, dtype=like.dtype
    )
    return array


def _purpose(verb: str, arrays: Mapping[Any, NDArray]) -> str:
    described = (
        f"{name!r} as {'' if x.stype == 'default' else x.stype + ' '}{x._spec.dtype} {x.shape}"
        for name, x in arrays.items()
    )
    return f"{verb} {', '.join(described)}"
