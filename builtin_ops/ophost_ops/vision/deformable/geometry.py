"""How a deformable convolution is cut up. All of it follows from the shapes, not the threads.

point: one tap of one deformable group at one output position.
band: the images and positions whose points are tabulated at once.
chunk: the channels that are sampled and multiplied at once.
block: the channels that lie together at each pixel. It never spans deformable groups, nor splits
    what a chunk has of one.
part: a private copy of a gradient, which lets tasks share out the positions of a chunk.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ophost import Array, DType, Shape
from ophost_ops.common.counts import ceil_div
from ophost_ops.common.window import Window

_STRIP = 96  # the most positions in a block of columns: a multiple of every panel's width
_CHUNKS = (256, 128, 64, 32, 16)  # the first is WIDEST_CHUNK in deformable.c
_CHUNK_ROWS = 288  # channels times taps, of which a panel about fills the first-level cache
_BAND_POINTS = 1 << 17
_DATA_TASKS, _WEIGHT_TASKS = 4, 8  # a part of the data's gradient takes far more memory
_PART_SAMPLES = 1 << 14  # the least work that repays clearing and adding a part


@dataclass(frozen=True)
class Bands:
    """Runs of whole images, or else single images in runs of positions."""

    images: list[slice]
    positions: list[tuple[int, int]]  # start and count

    @classmethod
    def over(cls, images: int, positions: int, points_per_position: int) -> "Bands":
        if images == 0:  # an empty batch may claim any number of positions
            return cls([], [])
        most = max(_BAND_POINTS // points_per_position, 4 * _STRIP)
        run = max(most // positions, 1)
        count = ceil_div(positions, ceil_div(positions, most) * _STRIP) * _STRIP
        return cls(
            [slice(first, min(first + run, images)) for first in range(0, images, run)],
            [(start, min(count, positions - start)) for start in range(0, positions, count)],
        )


class Geometry:
    def __init__(
        self,
        data: Shape,
        dtype: DType,
        window: Window,
        filters: int,
        groups: int,
        deformable_groups: int,
    ) -> None:
        images, channels, height, width = data
        taps, positions, per_group = window.taps, window.positions, channels // deformable_groups
        self.taps, self.pixels, self.deformable_groups = taps, height * width, deformable_groups

        chunk = next((size for size in _CHUNKS if size * taps <= _CHUNK_ROWS), _CHUNKS[-1])
        chunks = ceil_div(channels, chunk)
        self._window, self.per_group, self.chunk = window, per_group, chunk
        self.block = per_group if per_group % chunk else chunk
        self.slots = chunks + deformable_groups - 1

        # The data's parts disregard the batch, so an image's gradient is the same in any batch.
        samples = positions * taps * min(chunk, channels + 8)  # a point costs about 8 channels
        worthwhile = min(samples // _PART_SAMPLES, positions * taps // self.pixels)
        self.data_parts = max(min(ceil_div(_DATA_TASKS, chunks), worthwhile), 1)
        worthwhile = images * samples // _PART_SAMPLES
        self.weight_parts = max(min(ceil_div(_WEIGHT_TASKS, chunks), worthwhile), 1)

        self.forward_bands = Bands.over(images, positions, deformable_groups * taps)
        self.backward_bands = Bands.over(images, positions, self.slots * taps)

        shapes = (channels, self.pixels, filters, positions, taps, groups, deformable_groups)
        cuts = (self.block, chunk, _STRIP, self.data_parts, self.weight_parts)
        #: The struct `Sizes` of deformable.c.
        self.sizes: Array = np.array([dtype.itemsize, *shapes, *cuts], np.int64)

    @functools.cached_property
    def grid(self) -> Array:
        """(y or x, taps then positions): a point lies, unmoved, at its tap plus its position.

        A table of floats, because converting and counting integers keeps a loop from vectorising.
        """
        window = self._window
        dilate, stride, pad = np.array([window.dilate, window.stride, window.pad])[:, :, None]
        taps = np.indices(window.kernel, np.float64).reshape(2, -1) * dilate - pad
        positions = np.indices(window.out, np.float64).reshape(2, -1) * stride
        return np.concatenate([taps, positions], axis=1)
