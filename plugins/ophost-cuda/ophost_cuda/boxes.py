"""box_iou, and box_nms by a bitmask of overlaps."""

import math
from typing import Any

import numpy as np
from numba import cuda

from ophost import Array, Call, DType, Shape
from ophost_cuda.launching import THREADS, launch
from ophost_cuda.translation import Translator, on_gpu
from ophost_ops.vision.boxes import geometry
from ophost_ops.vision.boxes.base import at_most, threshold_of
from ophost_ops.vision.boxes.box_iou import BoxIou
from ophost_ops.vision.boxes.box_nms import BoxNms
from ophost_ops.vision.boxes.geometry import HALF, ZERO

_BITS = 64
_NONE, _ONE = np.uint64(0), np.uint64(1)
_CLASS = 5  # a candidate's fields are a `Box` and then this
_MOST_WORDS = 1 << 24  # of the mask at once, so that its memory does not grow with the square

larger, to_center, to_corners, area = map(
    on_gpu, (geometry.larger, geometry.to_center, geometry.to_corners, geometry.area)
)


@cuda.jit(device=True)
def _unfused_area(width: Any, height: Any) -> Any:
    # This changes no value, but keeps the compiler from fusing the product into the sum that
    # follows. The last bit of an overlap decides a tie with the threshold.
    return larger(ZERO, area(width, height))


box_from, iou = map(Translator(replaced={"area": _unfused_area}), (geometry.box_from, geometry.iou))


@cuda.jit(device=True)
def _box_at(rows: Array, row: int, at: int, is_center: bool) -> Any:
    return box_from(
        rows[row, at], rows[row, at + 1], rows[row, at + 2], rows[row, at + 3], is_center
    )


@cuda.jit
def _all_pairs(lhs: Array, rhs: Array, is_center: bool, out: Array) -> None:
    for index in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        row, column = divmod(index, rhs.shape[0])
        one, other = _box_at(lhs, row, 0, is_center), _box_at(rhs, column, 0, is_center)
        out[index] = larger(iou(one, other, ZERO), ZERO)


class GpuBoxIou(BoxIou):
    def forward(self, lhs: Array, rhs: Array, *, call: Call) -> Array:
        out = call.output()
        if out.size:
            lhs, rhs = (each.astype(out.dtype, copy=False).reshape(-1, 4) for each in (lhs, rhs))
            launch(_all_pairs, out.size, lhs, rhs, self.format == "center", out.ravel())
        return out


@cuda.jit
def _sort_keys(
    rows: Array, score_at: int, class_at: int, background: int, floor: Any, keys: Array
) -> None:
    """Keys that rise as the score falls, and are infinite for the rows that are dropped."""
    for row in range(cuda.grid(1), keys.size, cuda.gridsize(1)):
        score = rows[row, score_at]
        is_background = class_at >= 0 and rows[row, class_at] == background
        keys[row] = ZERO - score if score > floor and not is_background else np.float32(np.inf)


trunc = on_gpu(lambda x: np.trunc(x))


@cuda.jit
def _gather_candidates(
    rows: Array,
    keys: Array,
    order: Array,
    at: int,
    class_at: int,
    is_center: bool,
    table: Array,
    live: Array,
) -> None:
    """Fill `table` (image, field, rank), and count each image's candidates in `live`."""
    images, _, ranks = table.shape
    for index in range(cuda.grid(1), images * ranks, cuda.gridsize(1)):
        image, rank = divmod(index, ranks)
        first = image * order.shape[1]
        row = first + order[image, rank]
        if keys[row] < np.float32(np.inf):
            box = _box_at(rows, row, at, is_center)
            for field in range(5):
                table[image, field, rank] = box[field]
            table[image, _CLASS, rank] = trunc(rows[row, class_at]) if class_at >= 0 else ZERO
            if rank + 1 == ranks or not keys[first + order[image, rank + 1]] < np.float32(np.inf):
                live[image] = rank + 1


@cuda.jit(device=True)
def _candidate(table: Array, image: int, rank: int) -> Any:
    return (
        table[image, 0, rank],
        table[image, 1, rank],
        table[image, 2, rank],
        table[image, 3, rank],
        table[image, 4, rank],
    )


@cuda.jit(device=True)
def _has_bit(word: Any, bit: int) -> Any:
    return (word >> np.uint64(bit)) & _ONE != _NONE


@cuda.jit
def _mark_overlaps(
    table: Array, live: Array, fallen: Array, top: int, threshold: Any, mask: Array
) -> None:
    """For the ranks from `top` on, a bit in `mask` (image, rank, word) for each later victim.

    A warp has consecutive ranks and one word, so all its threads read the same other box.
    """
    _, ranks, words = mask.shape
    for index in range(cuda.grid(1), mask.size, cuda.gridsize(1)):
        rest, line = divmod(index, ranks)
        image, word = divmod(rest, words)
        rank, count = top + line, live[image]
        if rank >= count or word < rank // _BITS:
            continue  # the scan never reads these
        bits = _NONE
        if not _has_bit(fallen[image, rank // _BITS], rank % _BITS):
            box, class_id = _candidate(table, image, rank), table[image, _CLASS, rank]
            for bit in range(min(_BITS, count - word * _BITS)):
                other = word * _BITS + bit
                is_rival = other > rank and table[image, _CLASS, other] == class_id
                if is_rival and iou(box, _candidate(table, image, other), ZERO) > threshold:
                    bits |= _ONE << np.uint64(bit)
        mask[image, line, word] = bits


@cuda.jit
def _scan(
    mask: Array, live: Array, order: Array, top: int, fallen: Array, found: Array, sources: Array
) -> None:
    """Walk the mask's ranks in order, a word of them at a time, with a block for each image.

    `fallen` has a bit for each suppressed rank, and `found` counts the survivors in `sources`.
    """
    own = cuda.shared.array(_BITS, np.uint64)  # whom each of these ranks suppresses among them
    thread, threads = cuda.threadIdx.x, cuda.blockDim.x
    for image in range(cuda.blockIdx.x, mask.shape[0], cuda.gridDim.x):
        count, place = live[image], found[image]
        for first in range(top, min(top + mask.shape[1], count), _BITS):
            word, size = first // _BITS, min(_BITS, count - first)
            for bit in range(thread, size, threads):
                own[bit] = mask[image, first - top + bit, word]
            cuda.syncthreads()
            # Each thread settles the word for itself, which is quicker than waiting to be told.
            gone, kept = fallen[image, word], _NONE
            for bit in range(size):
                if not _has_bit(gone, bit):
                    gone |= own[bit]
                    kept |= _ONE << np.uint64(bit)
            for bit in range(thread, size, threads):
                if _has_bit(kept, bit):
                    before = np.int64(cuda.popc(kept & ((_ONE << np.uint64(bit)) - _ONE)))
                    sources[image, place + before] = order[image, first + bit]
            place += np.int64(cuda.popc(kept))
            for later in range(word + 1 + thread, (count + _BITS - 1) // _BITS, threads):
                victims = fallen[image, later]
                for bit in range(size):
                    if _has_bit(kept, bit):
                        victims |= mask[image, first - top + bit, later]
                fallen[image, later] = victims
            cuda.syncthreads()
        if thread == 0:
            found[image] = place


@cuda.jit
def _copy_survivors(
    data: Array, sources: Array, at: int, from_center: bool, to_centers: bool, out: Array
) -> None:
    _, count, width = data.shape
    for index in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        rest, column = divmod(index, width)
        image, place = divmod(rest, count)
        row = sources[image, place]
        if row < 0:
            out[index] = -1
        elif from_center != to_centers and at <= column < at + 4:
            half, axis = divmod(column - at, 2)
            a, b = data[image, row, at + axis], data[image, row, at + axis + 2]
            changed = to_corners(a, b) if from_center else to_center(a, b)
            out[index] = changed[half]
        else:
            out[index] = data[image, row, column]


@cuda.jit
def _return_gradients(
    grad: Array, sources: Array, at: int, from_center: bool, to_centers: bool, d_data: Array
) -> None:
    _, count, width = grad.shape
    for index in range(cuda.grid(1), grad.size, cuda.gridsize(1)):
        rest, column = divmod(index, width)
        image, place = divmod(rest, count)
        row = sources[image, place]
        if row < 0:
            continue
        value = grad[image, place, column]
        if from_center != to_centers and at <= column < at + 4:
            half, axis = divmod(column - at, 2)
            a, b = grad[image, place, at + axis], grad[image, place, at + axis + 2]
            changed = (a + b, (b - a) * HALF) if from_center else (a * HALF - b, a * HALF + b)
            value = changed[half]
        d_data[image, row, column] = value


class GpuBoxNms(BoxNms):
    """Nothing is read back, so the call never waits for the GPU, but for what sorting needs."""

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        *leading, count, width = in_shapes[0]
        limits = [threshold_of(x, in_dtypes[0]) for x in (self.overlap_thresh, self.valid_thresh)]
        return (math.prod(leading), count, width), at_most(self.topk, count), *limits

    @property
    def _formats(self) -> tuple[int, bool, bool]:
        return self.coord_start, self.in_format == "center", self.out_format == "center"

    def forward(self, data: Array, *, call: Call) -> Any:
        out, sources = call.output(), call.output(1)
        sources.fill(-1)
        if out.size:
            data = data.reshape(call.prepared[0])
            if self.topk:
                self._find_survivors(data, sources, call)
            launch(_copy_survivors, out.size, data, sources, *self._formats, out.ravel())
        return out, sources

    def _find_survivors(self, data: Array, sources: Array, call: Call) -> None:
        (images, count, width), ranks, threshold, floor = call.prepared
        xp, rows = call.xp, data.reshape(-1, width)
        keys = call.scratch((images * count,), data.dtype)
        columns = self.score_index, self.id_index
        launch(_sort_keys, keys.size, rows, *columns, self.background_id, floor, keys)
        order = xp.ascontiguousarray(keys.reshape(images, count).argsort(kind="stable"))

        table = call.scratch((images, _CLASS + 1, ranks), data.dtype)
        live, found = xp.zeros((2, images), np.int64)
        fields = self.coord_start, -1 if self.force_suppress else self.id_index, self._formats[1]
        launch(_gather_candidates, images * ranks, rows, keys, order, *fields, table, live)

        words = -(-ranks // _BITS)
        stripe = _BITS * min(max(_MOST_WORDS // (images * words * _BITS), 1), words)
        fallen = xp.zeros((images, words), np.uint64)
        mask = call.scratch((images, stripe, words), np.uint64)
        for top in range(0, ranks, stripe):
            launch(_mark_overlaps, mask.size, table, live, fallen, top, threshold, mask)
            launch(_scan, images * THREADS, mask, live, order, top, fallen, found, sources)

    def backward(self, grad: Array, sources: Array, *, call: Call) -> Array:
        shape, d_data = call.prepared[0], call.gradient()
        d_data.fill(0)
        arguments = grad.reshape(shape), sources, *self._formats, d_data.reshape(shape)
        launch(_return_gradients, grad.size, *arguments)
        return d_data
