"""Turn traced steps into a program for blocks.h, and run it."""

import math
import struct
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ophost import Array, CLibrary, Shape
from ophost_ops.bulk import MOST_ARRAYS
from ophost_ops.bulk.tracing import COSTLY, PRIMITIVES, Trace

_LIBRARIES = {
    size: CLibrary(Path(__file__).with_name(f"blocks_float{8 * size}.c")) for size in (4, 8)
}
_NUMBERS = ("constant", "field")
_COSTLY_STEP = 8  # additions. By this the pool judges whether a job is worth sharing
_STEP_WORDS = 5 + MOST_ARRAYS


def _layout(shapes: Sequence[Shape], result: Shape) -> tuple[list[int], list[int]]:
    """The result's extents, merged where all arrays allow, and then each array's strides."""
    padded = [(1,) * (len(result) - len(shape)) + shape for shape in shapes]
    axes = [axis for axis, extent in enumerate(result) if extent != 1]
    merged = [([False] * len(shapes), 1)] * 2  # `gather` wants two axes at least
    for spans, group in groupby(axes, lambda axis: [shape[axis] != 1 for shape in padded]):
        merged.append((spans, math.prod(result[axis] for axis in group)))
    strides = []
    for index, shape in enumerate(shapes):
        own = [extent if spans[index] else 1 for spans, extent in merged]
        steps = [math.prod(own[axis + 1 :]) * (extent > 1) for axis, extent in enumerate(own)]
        strides += [-1] * len(own) if math.prod(shape) == math.prod(result) else steps
    return [extent for _, extent in merged], strides


class Program:
    """Computes one value of a trace. `shapes` are those of its arrays, by their numbers."""

    def __init__(self, trace: Trace, value: Any, shapes: Sequence[Shape], result: Shape) -> None:
        if not trace.steps[trace.place_of(value)].operands:
            value = trace.add("copy", [value])
        steps = {place: trace.steps[place] for place in trace.needed_for(value)}
        arrays = [place for place, step in steps.items() if step.primitive == "array"]
        numbers = [place for place, step in steps.items() if step.primitive in _NUMBERS]
        work = [place for place, step in steps.items() if step.operands]
        #: The numbers of the arrays that it reads.
        self.reads: list[int] = [steps[place].detail for place in arrays]
        self._unused = [None] * (MOST_ARRAYS - len(arrays))
        self._run = _LIBRARIES[trace.dtype.itemsize].run

        slots = {place: slot for slot, place in enumerate(arrays + numbers)}
        last_reader = {operand: place for place in work for operand in steps[place].operands}
        count, free = len(slots), list[int]()
        for place in work:
            ended = {each for each in steps[place].operands if last_reader[each] == place}
            free += [slots[each] for each in ended if steps[each].operands]
            slots[place], count = (free.pop(), count) if free else (count, count + 1)

        extents, strides = _layout([shapes[number] for number in self.reads], result)
        words = [math.prod(result), len(extents), len(arrays), count, len(numbers), len(work)]
        cost = sum(_COSTLY_STEP if steps[place].primitive in COSTLY else 1 for place in work)
        words += [cost, *extents, *strides]
        end, parameters = len(words) + _STEP_WORDS * len(numbers + work), list[int]()
        for place in numbers + work:
            primitive, operands, detail = steps[place]
            offset = end + len(parameters)
            if primitive == "constant":
                (detail,) = struct.unpack("q", struct.pack("d", float.fromhex(detail)))
            elif primitive == "call":
                prop, derivative = detail
                loop = prop.compiled_loop(trace.dtype, derivative)
                detail, parameters = loop.address, parameters + loop.parameters
            # Spare operands name a slot that is filled already.
            padded = [slots[each] for each in operands * MOST_ARRAYS] or [0] * MOST_ARRAYS
            words += [PRIMITIVES.index(primitive), slots[place], detail or 0, offset, len(operands)]
            words += padded[:MOST_ARRAYS]
        self._words = np.array(words + parameters, np.int64)

    def __call__(self, arrays: Any, out: Array, fields: Sequence[float] = (0, 0)) -> Array:
        """Fill `out`. `arrays` gives each by its number, and those not read may be missing."""
        self._run(self._words, *fields, out, *[arrays[n] for n in self.reads], *self._unused)
        return out
