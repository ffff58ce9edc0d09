"""A bounded pool of aligned memory for large arrays.

Fresh memory from the system costs a page fault for every 4 KiB, which for most operators is more
than their arithmetic. Small arrays come straight from NumPy, whose own allocator is quicker.
"""

import contextlib
import functools
import itertools
import math
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ophost.errors import AllocationError
from ophost.runtime.dtypes import Array, DType, Shape

ALIGNMENT = 64
SMALLEST_POOLED = 64 * 1024
_MOST_SLACK = 32 << 20  # bytes lent beyond what was asked for, which long-lived arrays may pin
PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def allocating(what: str) -> Iterator[None]:
    """Turn NumPy's refusals of a size into an `AllocationError`."""
    try:
        yield
    except (MemoryError, OverflowError, ValueError) as error:
        raise AllocationError(f"there is not enough memory for {what:.200}") from error


@functools.lru_cache(maxsize=4096)
def _block_size(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes share blocks."""
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step


class MemoryUse(NamedTuple):
    """The bytes that a device's pool holds."""

    in_use: int  # lent to arrays
    idle: int  # kept for later ones
    peak: int  # the most that has been in use at once


class MemoryPool:
    """Lends blocks as arrays, and takes one back when the last view of it has died."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.idle_bytes = self._lent_bytes = self._peak_bytes = 0
        self._slack = 0
        self._idle: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._leases: dict[int, weakref.ref[Array]] = {}
        self._offsets = itertools.cycle(range(0, 4096, 11 * ALIGNMENT))
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        # Re-entrant, as the garbage collector may return a block while this thread holds it.
        self._lock = threading.RLock()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        count = math.prod(shape)
        size = _block_size(count * dtype.itemsize)
        with self._lock:
            block = self._idle[size].pop() if self._idle[size] else self._larger_block(size)
            if block is not None:
                self.idle_bytes -= block.nbytes
                self._slack += block.nbytes - size
            else:
                block = self._new_block(size)
            self._lent_bytes += block.nbytes
            if self._lent_bytes > self._peak_bytes:
                self._peak_bytes = self._lent_bytes
        # NumPy makes this array the base of every view, however derived, as its own base is not
        # an array. So it lives exactly as long as anyone can reach the memory.
        lease = np.frombuffer(block, dtype, count)
        take_back = functools.partial(self._take_back, block, size)
        self._leases[id(block)] = weakref.ref(lease, take_back)
        return lease.reshape(shape)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        array.base.view(np.uint8).fill(0)  # type: ignore[union-attr]  # as bytes, this is memset
        return array

    def use(self, reset_peak: bool = False) -> MemoryUse:
        with self._lock:
            use = MemoryUse(self._lent_bytes, self.idle_bytes, self._peak_bytes)
            if reset_peak:
                self._peak_bytes = self._lent_bytes
        return use

    def release(self) -> None:
        """Give all idle memory back to the system."""
        with self._lock:
            self._idle, self.idle_bytes = defaultdict(list), 0

    def _larger_block(self, size: int) -> memoryview | None:
        """An idle block of up to 4 times the size, or blocks would pile up in every size."""
        larger, largest = size, min(4 * size, size + _MOST_SLACK - self._slack)
        while (larger := _block_size(larger + 1)) <= largest:
            if blocks := self._idle.get(larger):
                return blocks.pop()
        return None

    def _new_block(self, size: int) -> memoryview:
        # Blocks start at different places in a page, or a loop's loads would wait for its stores.
        offset = next(self._offsets)
        with allocating(f"an array of {size >> 20} MiB"):
            raw = np.empty(size + offset + ALIGNMENT, np.uint8)
        start = offset + -raw.ctypes.data % ALIGNMENT
        return raw[start : start + size].data

    def _take_back(self, block: memoryview, asked: int, _lease: object) -> None:
        del self._leases[id(block)]
        size = block.nbytes
        with self._lock:
            self._slack -= size - asked
            self._lent_bytes -= size
            if size > self.limit:
                return
            if self.idle_bytes + size > self.limit:
                self.release()  # what has piled up is mostly of sizes no longer asked for
            self._idle[size].append(block)
            self.idle_bytes += size
