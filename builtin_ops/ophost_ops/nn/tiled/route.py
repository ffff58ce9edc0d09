"""All that the C code needs to know to run one layer."""

from collections.abc import Sequence

import numpy as np

from ophost import Array, Call, get_num_threads
from ophost_ops.nn.tiled.library import LIBRARY, SPARE, Epilogue, buffer, room_stride

_PARTS = ("mapped_pixels", "depthwise", "tiling", "padding")


class Route:
    """`Route` of convolve.c, followed by its parts. Subclasses that have weights pack them."""

    packing = ""  # equal for routes that pack a weight alike

    def __init__(
        self,
        out_channels: int,
        padded_size: int = 0,
        room_size: int = 0,
        sweeps: Sequence[Array] = (),
        **named: Array | None,
    ) -> None:
        parts = [part for part in (*map(named.get, _PARTS), *sweeps) if part is not None]
        places = iter(np.cumsum([4 + len(_PARTS) + len(sweeps), *map(len, parts)]).tolist())
        head = [0 if named.get(name) is None else next(places) for name in _PARTS]
        head += [len(sweeps), *(next(places) for _ in sweeps)]
        self._padded_size, self._room_size = padded_size, room_size and room_stride(room_size)
        self.table = np.concatenate([[out_channels, padded_size, self._room_size], head, *parts])

    def scratch_size(self, threads: int) -> int:
        return (self._room_size * threads or self._padded_size) + SPARE

    def packed(self, weight: Array, index: int, call: Call) -> Array:
        """The form in which the C code reads `weight`, which is the call's input at `index`."""
        raise NotImplementedError

    def run(
        self, source: Array, packed: Array | None, epilogue: Epilogue, out: Array, call: Call
    ) -> None:
        threads = get_num_threads()
        scratch = buffer(self.scratch_size(threads), call)
        LIBRARY.run_layer(self.table, source, packed, *epilogue, out, scratch, threads)
