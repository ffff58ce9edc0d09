"""The dense layer on 8-bit data."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ophost import (
    Array,
    Call,
    CLibrary,
    DType,
    DTypeError,
    Param,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.common.window import Window
from ophost_ops.quantization.layer import Layer
from ophost_ops.quantization.levels import INT8, UINT8
from ophost_ops.quantization.product import QuantizedProduct, check_depth, sample_inputs

_library = CLibrary(Path(__file__).with_suffix(".c"))


@register("_contrib_quantized_fully_connected")
class QuantizedFullyConnected(QuantizedProduct):
    """`data @ weight.T + bias` on 8-bit levels. Returns exact int32 sums and their range.

    A level is worth R / 127, or R / 255 for uint8 data, where R is the larger magnitude of its
    range: there is no zero point. A level of the output is worth one of the data times one of the
    weight, and the bias is rounded to such levels. If the bias is too large for those, as beside
    data that are all 0, the output gets coarser levels. Sums that could overflow int32 are refused:
    those of more than 65,793 terms (131,071 for int8 data). The weight and the bias may have a
    range for each output. The sums are then rounded to common levels.

    >>> x, w = nd.array([[255, 255]], dtype="uint8"), nd.array([[127, 127]], dtype="int8")
    >>> ends = [nd.array([end]) for end in (0, 1, -1, 1)]
    >>> out = nd.contrib.quantized_fully_connected(x, w, *ends, num_hidden=1, no_bias=True)
    >>> out[0].asnumpy().tolist()
    [[64770]]
    """

    num_hidden: Annotated[int, Param("The number of outputs for each row.", min=1)]
    no_bias: Annotated[bool, Param("Leave out the bias and its range.")] = False
    flatten: Annotated[bool, Param("Sum over all axes but the first, or else the last.")] = True

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        kept = 1 if self.flatten else len(data) - 1
        weight = (self.num_hidden, math.prod(data[kept:]))
        return self.product_shapes(in_shape, weight, (*data[:kept], self.num_hidden))

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Layer:
        depth = in_shapes[1][1]
        check_depth(depth, in_dtypes[0])
        rows, pixel = math.prod(in_shapes[0]) // depth, Window.over((1, 1), (1, 1))
        return Layer(pixel, rows, 1, depth, self.num_hidden, in_dtypes[0])

    def multiply(
        self, data: Array, weight: Array, bias: Array | None, out: Array, call: Call
    ) -> None:
        # Weights are packed on their second use, so never if they are new to each call.
        if next(call.derived(1, QuantizedFullyConnected, itertools.count)):
            call.prepared.run(call, data, weight, bias, out)
            return
        units, depth = weight.shape
        rows = data.size // depth
        scratch = call.scratch((_library.scratch_words(rows, depth),), np.uint32)
        _library.multiply(data, data.dtype == INT8, weight, bias, out, scratch, rows, units, depth)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        seven = {"num_hidden": 7}
        yield Sample("flattened", sample_inputs(rng, UINT8, (3, 5, 9), (7, 45)), seven)
        inputs = sample_inputs(rng, INT8, (3, 5, 9), (7, 9), has_bias=False)
        yield Sample("last axis", inputs, seven | {"flatten": False, "no_bias": True})
        inputs, reaches = sample_inputs(rng, INT8, (3, 5), (7, 5)), np.arange(7, dtype=np.float32)
        inputs[5:7] = -reaches, reaches
        yield Sample("a range for each output", inputs, seven)
        inputs = sample_inputs(rng, UINT8, (1, 70_000), (7, 70_000))
        yield Sample("could overflow", inputs, seven, raises=ShapeError)
        data, weight, *rest = sample_inputs(rng, INT8, (3, 5), (7, 5))
        yield Sample("uint8 weight", [data, weight.view(UINT8), *rest], seven, raises=DTypeError)
