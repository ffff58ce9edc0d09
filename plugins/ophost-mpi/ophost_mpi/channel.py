"""Moving arrays between ranks without keeping a core busy.

MPI's blocking calls spin, and between ranks on one machine its large messages move only while both
are running. Either would take the core from backward. So the ranks of a machine sum through one of
MPI's shared windows, each whenever it gets to run, and only one of them talks to other machines.
"""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ophost import Array, DType

_WINDOW_BYTES = 16 << 20  # a container's shared memory is often only 64 MiB
_LONGEST_NAP = 1e-3

# Part of an array, the same part of its total, and where it lies in a slot of the window.
_Piece = tuple[Array, Array, slice]


def wait(request: MPI.Request, eager_seconds: float = 0) -> None:
    """Sleep until the request is done, after `eager_seconds` of only yielding the core."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited < eager_seconds:
            os.sched_yield()
        else:
            time.sleep(min(waited / 2, _LONGEST_NAP))


class Channel:
    """Communicators for one thread at a time, so that its messages mix with no other's."""

    def __init__(self, machine: MPI.Intracomm, is_background: bool) -> None:
        self._world, self._machine = MPI.COMM_WORLD.Dup(), machine.Dup()
        is_first = machine.rank == 0
        self._firsts = self._world.Split(0 if is_first else MPI.UNDEFINED, self._world.rank)
        self._is_background = is_background
        # A slot for each rank of the machine and one for their sum, as long on every machine.
        slots = machine.size + 1
        self._slot_bytes = _WINDOW_BYTES // self._world.allreduce(slots, MPI.MAX) // 64 * 64
        own_bytes = slots * self._slot_bytes if is_first else 0
        self._window = MPI.Win.Allocate_shared(own_bytes, comm=self._machine)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        memory: Any = self._window.Shared_query(0)[0]
        self._slots = np.frombuffer(memory, np.uint8, slots * self._slot_bytes).reshape(slots, -1)

    def close(self) -> None:
        self._window.Unlock_all()
        self._window.Free()

    def wait(self, request: MPI.Request) -> None:
        # In the foreground there is nothing else to compute, and a nap would only add latency.
        wait(request, 0 if self._is_background else _LONGEST_NAP)

    def sum(self, arrays: Sequence[Array], totals: Sequence[Array]) -> None:
        for dtype in dict.fromkeys(array.dtype for array in arrays):
            pairs = [pair for pair in zip(arrays, totals, strict=True) if pair[0].dtype == dtype]
            slots = self._slots.view(_summed_as(dtype))
            with np.errstate(all="ignore"):
                for pieces in _slotfuls(pairs, slots.shape[1]):
                    self._sum_slotful(pieces, slots)

    def _sum_slotful(self, pieces: list[_Piece], slots: Array) -> None:
        rank, ranks, length = self._machine.rank, self._machine.size, pieces[-1][2].stop
        for array, _, place in pieces:
            slots[rank, place] = array
        self._meet_on_machine()
        share = slots[:, length * rank // ranks : length * (rank + 1) // ranks]
        np.add(share[0], share[1] if ranks > 1 else 0, out=share[-1])
        for addend in share[2:-1]:
            share[-1] += addend
        self._meet_on_machine()
        if ranks < self._world.size:
            if rank == 0:
                self.wait(self._firsts.Iallreduce(MPI.IN_PLACE, slots[-1, :length]))
            self._meet_on_machine()
        # The sum stays until all have met again, so nobody has to wait for these copies.
        for _, total, place in pieces:
            total[...] = slots[-1, place]

    def _meet_on_machine(self) -> None:
        self._window.Sync()
        self.wait(self._machine.Ibarrier())
        self._window.Sync()

    def broadcast(self, array: Array) -> None:
        self.wait(self._world.Ibarrier())  # so that the blocking call waits for nobody
        self._world.Bcast(_bytes_of(array))

    def gather(self, array: Array) -> list[Array]:
        lengths = np.empty(self._world.size, np.int64)
        own_length = np.array([len(array)], np.int64)
        self.wait(self._world.Iallgather(own_length, lengths))
        joined = np.empty((lengths.sum(), *array.shape[1:]), array.dtype)
        parts = np.split(joined, np.cumsum(lengths[:-1]))
        sizes = [part.nbytes for part in parts]
        self._world.Allgatherv(_bytes_of(array), (_bytes_of(joined), sizes))
        return parts


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _summed_as(dtype: DType) -> DType:
    """MPI has no float16, and it would lose most of a sum over many ranks."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype.newbyteorder("=")


def _slotfuls(pairs: list[tuple[Array, Array]], capacity: int) -> Iterator[list[_Piece]]:
    """Lay the arrays end to end, and cut them wherever a slot is full."""
    pieces: list[_Piece] = []
    filled = 0
    for array, total in pairs:
        array, total = array.reshape(-1), total.reshape(-1)
        while count := min(len(array), capacity - filled):
            pieces.append((array[:count], total[:count], slice(filled, filled + count)))
            array, total, filled = array[count:], total[count:], filled + count
            if filled == capacity:
                yield pieces
                pieces, filled = [], 0
    if pieces:
        yield pieces
