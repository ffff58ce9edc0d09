"""What all views of one buffer share: enough to know whether its contents have changed."""

import zlib
from typing import Any

import numpy as np

from ophost.runtime.dtypes import Array


class Storage:
    # Class-level defaults and no __init__, as one is made for every result.
    version = 0  # goes up with each write
    exposed = False  # code outside ophost can write to it unseen
    viewed = False  # it has been seen through more than one array
    saved = False  # a tape has relied on its contents
    is_busy = False  # the engine is using it, or has left a failure on it: see `waiting.py`
    variable: Any  # by which the engine knows it, once it has been pushed
    is_spare = False  # a gradient that nothing else holds, so that it can be taken over
    derived: tuple[int, dict[Any, Any]] | None = None  # a version, and what was made from it
    sparse: Any  # the contents of a sparse array: see `sparse.py`
    lent: dict[tuple[int, int], tuple[Array, int]] | None = None

    def wait(self, to_write: bool = False) -> None:
        """Wait for the engine, which has nothing to do with a storage that is not busy."""

    def expose(self, data: Array) -> None:
        """Note that `data`, a part of this storage, is being handed to another library."""
        self.exposed = True
        if self.saved:
            # Later tapes copy what they save, but an earlier one still points here. A checksum
            # lets it tell a borrower that only read from one that wrote.
            self.lent = self.lent or {}
            part = (data.ctypes.data, data.nbytes)
            if part not in self.lent:
                self.lent[part] = (data, _checksum(data))

    def changed_by_borrower(self) -> bool:
        parts = list((self.lent or {}).values())
        return any(_checksum(data) != checksum for data, checksum in parts)


def _checksum(data: Array) -> int:
    return zlib.crc32(np.asarray(data).data)
