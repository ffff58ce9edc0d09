"""Enlarging images by a whole factor."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    CLibrary,
    Param,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.nn.convolution import Deconvolution

_LIBRARY = CLibrary(Path(__file__).with_name("upsampling.c"))


@functools.lru_cache(maxsize=256)
def _deconvolution(scale: int, channels: int) -> Deconvolution:
    window = {"kernel": 2 * scale - scale % 2, "stride": scale, "pad": scale // 2}
    square = {name: (extent, extent) for name, extent in window.items()}
    return Deconvolution(**square, num_filter=channels, num_group=channels)


@register("UpSampling")
class UpSampling(ArrayOp):
    """Make (batch, channels, height, width) data `scale` times as high and wide.

    `nearest` repeats each pixel. Further inputs are each enlarged to the same size, by a whole
    factor, and then all are concatenated along the channels or summed.

    `bilinear` is a `Deconvolution` of each channel with its own filter from the input `weight`,
    `(channels, 1, k, k)` with `k = 2 * scale - scale % 2`. It interpolates only if the filters do.

    >>> nd.UpSampling(nd.array([[[[1, 2]]]]), scale=2, sample_type="nearest").asnumpy().tolist()
    [[[[1.0, 1.0, 2.0, 2.0], [1.0, 1.0, 2.0, 2.0]]]]
    """

    scale: Annotated[int, Param("The factor for the first input.", min=1)]
    num_filter: Annotated[int, Param("For bilinear, the number of channels, or 0.", min=0)] = 0
    sample_type: Annotated[Literal["bilinear", "nearest"], Param("The method.")]
    multi_input_mode: Annotated[
        Literal["concat", "sum"], Param("How nearest combines several inputs.")
    ] = "concat"
    workspace: Annotated[int, Param("Ignored.")] = 512
    num_args: Annotated[int | None, Param("Ignored: the inputs are counted.")] = None
    arguments = ("*data",)
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    @property
    def _is_bilinear(self) -> bool:
        return self.sample_type == "bilinear"

    @property
    def backward_needs(self) -> tuple[str, ...]:
        return ("data",) if self._is_bilinear else ()

    def list_arguments(self) -> list[str]:
        if self._is_bilinear:
            return ["data", "weight"]
        names = super().list_arguments()
        return ["data"] if len(names) == 1 else names

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        if len(data) != 4 or 0 in data[2:]:
            raise ShapeError(f"data should be (batch, channels, height, width), but is {data}")
        if self._is_bilinear:
            if data[1] == 0 or self.num_filter not in (0, data[1]):
                raise ShapeError(f"data {data} should have channels, as many as num_filter says")
            return _deconvolution(self.scale, data[1]).infer_shape(in_shape)
        size = data[2] * self.scale, data[3] * self.scale
        for other in in_shape[1:]:
            self._check_companion(other, data, size)
        is_sum = self.multi_input_mode == "sum"
        channels = data[1] if is_sum else sum(shape[1] for shape in in_shape)
        return in_shape, [(data[0], channels, *size)], []

    def _check_companion(self, other: Shape, data: Shape, size: Shape) -> None:
        factor = size[0] // other[2] if len(other) == 4 and other[2] else 0
        if tuple(extent * factor for extent in other[2:]) != size:
            raise ShapeError(f"each input should reach {size} by a whole factor, unlike {other}")
        shared = 2 if self.multi_input_mode == "sum" else 1
        if other[:shared] != data[:shared]:
            raise ShapeError(f"each input's shape should start with {data[:shared]}, not {other}")

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        """The deconvolution's own preparation, or each input's layout for upsampling.c."""
        if self._is_bilinear:
            return _deconvolution(self.scale, in_shapes[0][1]).prepare(in_shapes, in_dtypes)
        widths = [0 if self.multi_input_mode == "sum" else shape[1] for shape in in_shapes]
        _, channels, height, _ = self.infer_shape(in_shapes)[1][0]
        return [
            np.array([in_dtypes[0].itemsize, *shape, height // shape[2], channels, sum(widths[:i])])
            for i, shape in enumerate(in_shapes)
        ]

    def forward(self, *inputs: Array, call: Call) -> Array:
        if self._is_bilinear:
            data, weight = inputs
            return _deconvolution(self.scale, len(weight)).forward(data, weight, None, call=call)
        out = call.output()
        for index, (small, layout) in enumerate(zip(inputs, call.prepared, strict=True)):
            _LIBRARY.repeat(small, out, layout, index > 0 and self.multi_input_mode == "sum")
        return out

    def backward(self, grad: Array, *needs: list[Array], call: Call) -> Any:
        if self._is_bilinear:
            data, weight = needs[0]
            layer = _deconvolution(self.scale, len(weight))
            return layer.backward(grad, data, weight, call=call)[:2]
        grads = [call.gradient(i) if call.wants(i) else None for i in range(len(call.prepared))]
        for small, layout in zip(grads, call.prepared, strict=True):
            if small is not None:
                _LIBRARY.sum_blocks(grad, small, layout)
        return grads

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, finer = rng.normal(size=(2, 3, 4, 5)), rng.normal(size=(2, 3, 8, 10))
        nearest = {"sample_type": "nearest", "scale": 4}
        yield Sample("nearest", [data], nearest | {"scale": 3})
        yield Sample("concatenated", [data, finer[:, :1]], nearest)
        yield Sample("summed", [data, finer], nearest | {"multi_input_mode": "sum"})
        yield Sample("no whole factor", [data, finer[..., :5]], nearest, raises=ShapeError)
        for scale, size in ((2, 4), (3, 5)):
            inputs = [data, rng.normal(size=(3, 1, size, size))]
            bilinear = {"sample_type": "bilinear", "scale": scale, "num_filter": 3}
            yield Sample(f"bilinear by {scale}", inputs, bilinear)
        yield Sample("wrong filters", inputs, bilinear | {"scale": 2}, raises=ShapeError)
