"""Max, average, sum and Lp pooling. The loops are in pooling.c."""

import math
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
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    register,
)
from ophost_ops.common.window import Convention, KernelSize, Padding, Stride, Window

_library = CLibrary(Path(__file__).with_name("pooling.c"))
_MOST_OVERHANG = 1 << 16  # the kernel pads each line in memory
Layout = Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"]


class PoolingWindow(ArrayOp):
    """The parameters and geometry that float and quantized pooling share."""

    kernel: KernelSize = ()
    pool_type: Annotated[Literal["max", "avg", "sum", "lp"], Param("The reduction.")] = "max"
    global_pool: Annotated[bool, Param("One window over all spatial axes.")] = False
    cudnn_off: Annotated[bool, Param("Has no effect.")] = False
    pooling_convention: Annotated[
        Convention,
        Param("valid rounds the number of windows down, full up; same gives ceil(n / stride)."),
    ] = "valid"
    stride: Stride = ()
    pad: Padding = ()
    p_value: Annotated[int | None, Param("The exponent of lp.", min=1, max=3)] = None
    count_include_pad: Annotated[bool | None, Param("avg counts padding, unless false.")] = None
    layout: Annotated[Layout | None, Param("Channels come first by default.")] = None

    def validate(self) -> None:
        if self.pool_type == "lp" and self.p_value is None:
            raise ParameterError("pool_type='lp' needs p_value")
        if self.global_pool:
            return
        if self.pooling_convention == "same" and (len(self.kernel) != 1 or any(self.pad)):
            raise ParameterError("pooling_convention='same' is for one spatial axis, without pad")
        if any(pad >= size for pad, size in zip(self.pad, self.kernel, strict=False)):
            raise ParameterError(f"pad {self.pad} should be smaller than kernel {self.kernel}")

    @property
    def channels_last(self) -> bool:
        return self.layout is not None and self.layout.endswith("C")

    def window(self, shape: Shape) -> Window:
        if not 3 <= len(shape) <= 5 or (self.layout and len(self.layout) != len(shape)):
            wanted = self.layout or "NCW, NCHW or NCDHW"
            raise ShapeError(f"data should be laid out as {wanted}, but is {shape}")
        extents = shape[1:-1] if self.channels_last else shape[2:]
        if self.global_pool:
            return Window.over(extents, extents)
        window = Window.over(
            extents, self.kernel, self.stride, (), self.pad, self.pooling_convention
        )
        if (
            max(*window.pad, *(k - n for k, n in zip(window.kernel, extents, strict=True)))
            > _MOST_OVERHANG
        ):
            raise ParameterError(
                f"a window may overhang the data by at most {_MOST_OVERHANG} cells"
            )
        return window

    def out_shape(self, shape: Shape) -> Shape:
        out = self.window(shape).out
        return (shape[0], *out, shape[-1]) if self.channels_last else (*shape[:2], *out)


class Pooler:
    """The C kernels, set up for one shape and a dtype of float32 or float64."""

    def __init__(self, op: PoolingWindow, shape: Shape, dtype: DType) -> None:
        w = op.window(shape).as_3d()
        if op.global_pool:  # as one axis, along which the kernel's vectors can run
            cells = math.prod(w.extents)
            extents = (1, cells, 1) if op.channels_last else (1, 1, cells)
            w = Window.over(extents, extents, stride=extents)
        planes, inner = (shape[0], shape[-1]) if op.channels_last else (shape[0] * shape[1], 1)
        axes = list(zip(w.extents, w.kernel, w.stride, w.pad, w.out, strict=True))
        self._geometry = np.array([planes, inner, *(n for axis in axes for n in axis)], np.int64)
        counts = [_counts(*axis, op.count_include_pad is not False) for axis in axes]
        self._divisors = np.concatenate([*counts, np.ones(16)]).astype(dtype)
        if op.pool_type != "avg":
            self._divisors[:] = 1
        self.plane_size = math.prod(w.extents) * inner
        bits = 8 * dtype.itemsize
        self._max_pool, self._sum_pool, self._unpool = (
            getattr(_library, f"{name}_f{bits}") for name in ("max_pool", "sum_pool", "unpool")
        )

    def max(self, data: Array, out: Array, argmax: Array | None = None) -> Array:
        self._max_pool(self._geometry, data, out, argmax)
        return out

    def sum(self, data: Array, out: Array) -> Array:
        """The sums, or for avg the means."""
        self._sum_pool(self._geometry, data, out, self._divisors)
        return out

    def unpool(self, grad: Array, in_grad: Array, argmax: Array | None = None) -> Array:
        divisors = self._divisors if argmax is None else None
        self._unpool(self._geometry, grad, in_grad, argmax, divisors)
        return in_grad


def _counts(extent: int, kernel: int, stride: int, pad: int, out: int, with_pad: bool) -> Array:
    """How many cells each window of an axis averages over. The overhang of `full` never counts."""
    margin = pad if with_pad else 0
    begin = np.arange(out) * stride - pad
    counts: Array = np.minimum(begin + kernel, extent + margin) - np.maximum(begin, -margin)
    return counts.clip(min=1)


@register("Pooling", aliases=["Pooling_v1"])
class Pooling(PoolingWindow):
    """Reduce each window of data with 1 to 3 spatial axes.

    Padding never wins a max, NaN always does, and the first of equal maxima takes the gradient.
    lp is `sum(x**p) ** (1/p)`, with no absolute value. A window of `full` that lies wholly outside
    the data gives 0. `global_pool` disregards kernel, stride and pad.

    >>> nd.Pooling(nd.array([[[1, 5, 2, 3]]]), kernel=(2,), stride=(2,)).asnumpy().tolist()
    [[[5.0, 3.0]]]
    """

    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    @property
    def hidden_outputs(self) -> tuple[str, ...]:
        return ("argmax",) if self.pool_type == "max" else ()

    @property
    def backward_needs(self) -> tuple[str, ...]:
        return ("data", "output") if self.pool_type == "lp" else self.hidden_outputs

    def infer_shape(self, in_shape: Any) -> Any:
        return in_shape, [self.out_shape(in_shape[0])] * len(self.list_outputs()), []

    def infer_type(self, in_type: Any) -> Any:
        inputs, outputs, _ = super().infer_type(in_type)
        # An index is as wide as a value, so that both fit the same vector lanes.
        index = np.int64 if outputs[0] == np.float64 else np.int32
        return inputs, [outputs[0], index][: len(outputs)], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Pooler:
        return Pooler(self, in_shapes[0], in_dtypes[0])

    def forward(self, data: Array, *, call: Call) -> Any:
        pooler: Pooler = call.prepared
        if self.pool_type == "max":
            argmax = call.output(1) if call.will_backward else None
            if argmax is not None and pooler.plane_size >= 1 << (8 * argmax.itemsize - 1):
                raise ShapeError("the gradient needs planes of under 2**31 cells. Use float64.")
            return pooler.max(data, call.output(), argmax), argmax
        if self.pool_type != "lp" or self.p_value == 1:
            return pooler.sum(data, call.output())
        with np.errstate(all="ignore"):
            powers = data * data if self.p_value == 2 else data * data * data
            sums = pooler.sum(powers, call.output())
            return (np.sqrt if self.p_value == 2 else np.cbrt)(sums, out=sums)

    def backward(self, grad: Array, *needs: Array, call: Call) -> Array:
        pooler: Pooler = call.prepared
        if self.pool_type == "max":
            return pooler.unpool(grad, call.gradient(), *needs)
        if self.pool_type != "lp" or self.p_value == 1:
            return pooler.unpool(grad, call.gradient())
        with np.errstate(all="ignore"):
            data, output = needs if self.p_value == 2 else (need * need for need in needs)
            # The slope is (x / y) ** (p - 1), taken as 0 where a window's result is 0.
            shares = np.divide(grad, output, out=np.zeros_like(grad), where=output != 0)
            in_grad = pooler.unpool(shares, call.gradient())
            in_grad *= data
        return in_grad

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        # Distinct values that float16 holds, so that rounding makes no ties.
        image = (rng.permutation(2 * 3 * 7 * 19) / 256 + 0.125).reshape(2, 3, 7, 19)
        window = {"kernel": (3, 2), "stride": (2, 3), "pad": (1, 0)}
        for kind in ("max", "avg", "sum"):
            yield Sample(kind, [image], {**window, "pool_type": kind})
            yield Sample(f"global {kind}", [image], {"global_pool": True, "pool_type": kind})
        for p in (1, 2, 3):
            yield Sample(f"l{p}", [image], {**window, "pool_type": "lp", "p_value": p})
        full = {"pool_type": "avg", "pooling_convention": "full", "count_include_pad": False}
        yield Sample("full", [image], {**window, **full})
        yield Sample("same", [image[0]], {"kernel": 3, "stride": 2, "pooling_convention": "same"})
        yield Sample("channels last", [image], {"kernel": (2, 3), "layout": "NHWC"})
        yield Sample("3-D", [image[None]], {"kernel": (2, 2, 3), "stride": (1, 2, 2)})
        yield Sample("kernel too large", [image], {"kernel": (8, 2)}, raises=ShapeError)
        yield Sample(
            "pad too wide", [image], {"kernel": (2, 2), "pad": (2, 0)}, raises=ParameterError
        )
