"""Several fused layers as one operator, which runs them all in one native call."""

import functools
import json
import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from ophost import (
    Array,
    ArrayOp,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    current_instruction_set,
    get_num_threads,
    register,
)
from ophost_ops.nn.inference.fused import (
    FusedConvolution,
    FusedDeconvolution,
    FusedLayer,
    FusedScale,
)
from ophost_ops.nn.inference.terms import NO_GRADIENT
from ophost_ops.nn.tiled.library import LIBRARY, SPARE, buffer, rounded_up
from ophost_ops.nn.tiled.route import Route

KINDS: dict[str, type[FusedLayer]] = {
    "_fused_convolution": FusedConvolution,
    "_fused_deconvolution": FusedDeconvolution,
    "_fused_scale": FusedScale,
}
_STEP_SIZE = 14  # of `Step` in convolve.c, in int64


class _Layer(NamedTuple):
    op: FusedLayer
    #: For each argument, the number of one of the group's inputs, or `~n` for layer n's output.
    sources: dict[str, int]


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> list[_Layer]:
    layers: list[_Layer] = []
    inputs = 0
    try:
        for entry in json.loads(text):
            op = KINDS[entry["op"]](**entry["params"])
            sources = dict(zip(op.list_arguments(), entry["inputs"], strict=True))
            for name, source in sources.items():
                is_inner = name in ("data", "residual") and -len(layers) <= source < 0
                if type(source) is not int or not (source >= 0 or is_inner):
                    raise ValueError(f"{name} cannot come from {source}")
                inputs += source >= 0
            layers.append(_Layer(op, sources))
        read = sorted(s for layer in layers for s in layer.sources.values() if s >= 0)
        if not layers or read != list(range(inputs)):
            raise ValueError("each input should be read once")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ParameterError(f"layers is not a list of fused layers: {error}") from None
    return layers


def _shapes(layers: list[_Layer], given: list[Any]) -> tuple[list[Any], list[Shape]]:
    """The shapes that the inputs should have, and those of the layers' outputs."""
    inputs, outputs = list(given), list[Shape]()
    for op, sources in layers:
        found = [inputs[s] if s >= 0 else outputs[~s] for s in sources.values()]
        if found[0] is None:
            return given, []
        wanted, (out,), _ = op.infer_shape(found)
        for source, shape in zip(sources.values(), wanted, strict=True):
            if source >= 0:
                inputs[source] = shape
            elif outputs[~source] != shape:
                raise ShapeError(f"a residual should be {shape}, but is {outputs[~source]}")
        outputs.append(out)
    return inputs, outputs


class _Script:
    """The steps for inputs of one shape. Their addresses are the inputs', then these four."""

    def __init__(self, layers: list[_Layer], in_shapes: list[Shape]) -> None:
        outputs = _shapes(layers, in_shapes)[1]
        nothing, out, arena, scratch = range(len(in_shapes), len(in_shapes) + 4)
        offsets, self.arena_size = _laid_out(layers, [math.prod(shape) for shape in outputs])
        places = [(arena, offset) for offset in offsets] + [(out, 0)]
        self.routes: list[Route] = []
        self.weights: dict[int, Route] = {}
        steps, route_at = [], _STEP_SIZE * len(layers)
        for (op, sources), place in zip(layers, places, strict=True):
            shapes = [in_shapes[s] if s >= 0 else outputs[~s] for s in sources.values()]
            self.routes.append(route := op.prepare(shapes, []))
            if "weight" in sources:
                self.weights[sources["weight"]] = route
            steps += [route_at, op.has_slope]
            for name in ("data", "weight", "terms", "residual"):
                source = sources.get(name, nothing)
                steps += (source, 0) if source >= 0 else places[~source]
            steps += [*place, scratch, 0]
            route_at += len(route.table)
        self.table = np.concatenate([steps, *(route.table for route in self.routes)])
        with np.errstate(over="ignore"):
            self.limits = np.array([(op.low, op.high) for op, _ in layers], np.float32)
        self.terms = [layer.sources["terms"] for layer in layers]
        self.images = sorted(set(range(len(in_shapes))) - {*self.weights, *self.terms})
        self.scratch_sizes: dict[int, int] = {}  # by the number of threads


def _laid_out(layers: list[_Layer], sizes: list[int]) -> tuple[list[int], int]:
    """Where each output but the last is in the arena, and the arena's size.

    Outputs that are never needed together share a slot. Each lies in the middle of its slot, so
    with two threads no memory passes from one core's cache to the other's as the layers shrink.
    """
    last_reads = {~s: n for n, layer in enumerate(layers) for s in layer.sources.values() if s < 0}
    slots: list[list[int]] = []
    for value in range(len(layers) - 1):
        free = (slot for slot in slots if last_reads.get(slot[-1], 0) < value)
        if (slot := next(free, None)) is None:
            slots.append(slot := [])
        slot.append(value)
    offsets, total = [0] * (len(layers) - 1), 0
    for slot in slots:
        size = rounded_up(max(sizes[value] for value in slot))
        for value in slot:
            offsets[value] = total + (size - sizes[value]) // (2 * SPARE) * SPARE
        total += size + 11 * SPARE  # or a layer's loads would wait for its stores a page away
    return offsets, total


def _located(array: Array) -> tuple[int, Array]:
    return array.ctypes.data, array


@register("_fused_layers")
class FusedLayers(ArrayOp):
    """The output of the last of some `_fused_convolution`s, `_fused_scale`s and their like.

    `layers` is a JSON list of objects with `op`, `params` and `inputs`. An input is the number of
    one of this operator's, or `-1 - n` for the output of layer `n`.

    >>> layers = [{"op": "_fused_scale", "params": {}, "inputs": x} for x in ([0, 1], [-1, 2])]
    >>> terms = nd._internal._channel_terms(steps="multiply=3", channels=1)
    >>> ones = nd.ones((1, 1, 1, 1))
    >>> nd._internal._fused_layers(ones, terms, terms, layers=json.dumps(layers)).asscalar()
    np.float32(9.0)
    """

    layers: Annotated[str, Param("The layers, in the order in which they run.")]
    arguments = ("*inputs",)
    dtypes = (np.float32,)
    writes_everything = True
    derives = True

    def list_arguments(self) -> list[str]:
        count = sum(s >= 0 for layer in _parsed(self.layers) for s in layer.sources.values())
        return [f"arg{index}" for index in range(count)]

    def infer_shape(self, in_shape: Any) -> Any:
        inputs, outputs = _shapes(_parsed(self.layers), in_shape)
        return inputs, [outputs[-1] if outputs else None], []

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> _Script:
        return _Script(_parsed(self.layers), in_shapes)

    def forward(self, *inputs: Array, call: Call) -> Array:
        script: _Script = call.prepared
        threads, variant = get_num_threads(), current_instruction_set()
        # Asking NumPy for an address is slow, so those of weights and terms are kept with them.
        located: list[Any] = [None] * len(inputs)
        for index in script.images:
            located[index] = _located(inputs[index])
        for index in script.terms:
            located[index] = call.derived(index, "address", lambda i=index: _located(inputs[i]))  # type: ignore[misc]
        for index, route in script.weights.items():
            located[index] = call.derived(
                index,
                (route.packing, variant, "address"),
                lambda i=index, r=route: _located(r.packed(inputs[i], i, call)),  # type: ignore[misc]
            )
        if threads not in script.scratch_sizes:
            script.scratch_sizes[threads] = max(r.scratch_size(threads) for r in script.routes)
        out, arena = call.output(), buffer(script.arena_size + script.scratch_sizes[threads], call)
        start = -(-arena.ctypes.data // 64) * 64
        rest = 0, out.ctypes.data, start, start + 4 * script.arena_size
        addresses = np.array([*(address for address, _ in located), *rest], np.uint64)
        LIBRARY.run_layers(script.table, len(script.routes), script.limits, addresses, threads)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        three = {"kernel": "(3, 3)", "pad": "(1, 1)", "num_filter": "4", "low": "0"}
        layers = [
            {"op": "_fused_convolution", "params": three, "inputs": [0, 1, 2]},
            {
                "op": "_fused_convolution",
                "params": three | {"num_group": "4"},
                "inputs": [-1, 3, 4],
            },
            {"op": "_fused_scale", "params": {"has_residual": "True"}, "inputs": [-2, 5, -1]},
        ]
        params = {"layers": json.dumps(layers)}
        shapes = cls(**params).infer_shape([(2, 5, 7, 3), *[None] * 5])[0]
        inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
        yield Sample("a block", inputs, params, skip_gradient=NO_GRADIENT)
        yield Sample(
            "out of order", inputs, {"layers": json.dumps(layers[::-1])}, raises=ParameterError
        )
