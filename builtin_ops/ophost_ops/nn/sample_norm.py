"""The normalisations whose statistics come from one sample: by layer, instance and group."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    Param,
    Sample,
    Shape,
    ShapeError,
    kernel,
    parallel_for,
    register,
)

# Data is (samples, groups, length), and each row is normalised by itself. gamma and beta are
# (groups, channels): a row is that many equal runs. A task takes one group of `step` samples.
_BLOCK = 8192
_MOST_CHUNKS = 64  # each chunk of samples has its own partial gradients of gamma and beta


@kernel(fastmath={"reassoc", "contract"})
def _moments(x: Array) -> tuple[float, float]:
    # In float64 and relative to the first element, so that one pass does not cancel.
    origin, total, squares = np.float64(x[0]), 0.0, 0.0
    for i in range(len(x)):
        offset = _difference(x[i], origin)
        total += offset
        squares += offset * offset
    shift = total / len(x)
    return origin + shift, squares / len(x) - shift * shift


@kernel(inline=True)
def _difference(value: Any, centre: Any) -> Any:
    """A subtraction that a caller's "reassoc" cannot move."""
    return value - centre


@kernel(fastmath={"contract"})
def _normalise_chunk(task: int, step: int, arrays: Any, eps: float) -> None:
    data, gamma, beta, out, means, stds = arrays
    chunk, group = divmod(task, len(gamma))
    number, scales, shifts = data.dtype.type, gamma[group], beta[group]
    run = data.shape[2] // len(scales)
    for sample in range(chunk * step, min((chunk + 1) * step, len(data))):
        x, y = data[sample, group], out[sample, group]
        centre, variance = _moments(x)
        std = math.sqrt(variance + eps)
        means[sample, group], stds[sample, group] = centre, std
        mean, inverse = number(centre), number(1 / std)
        if run == 1:
            for i in range(len(x)):
                y[i] = (x[i] - mean) * inverse * scales[i] + shifts[i]
            continue
        for channel in range(len(scales)):
            part, result = x[channel * run :], y[channel * run :]
            scale, shift = inverse * scales[channel], shifts[channel]
            for i in range(run):
                result[i] = (part[i] - mean) * scale + shift


@kernel
def _normalise(step: int, arrays: Any, eps: float) -> None:
    data = arrays[0]
    tasks = -(-len(data) // step) * data.shape[1]
    parallel_for(_normalise_chunk, tasks, (step, arrays, eps), work=2 * data.size)


@kernel(fastmath={"reassoc", "contract"})
def _row_sums(g: Array, x: Array, mean: Any, inverse: Any, scales: Array, partial: Array) -> Any:
    """Add to the gradients of gamma and beta. Sum `g * gamma`, plain and times the unit row."""
    d_scales, d_shifts, run = partial[0], partial[1], len(x) // len(scales)
    plain, along = 0.0, 0.0
    if run == 1:
        for i in range(len(x)):
            own, scale = g[i], scales[i]
            product = own * (_difference(x[i], mean) * inverse)
            d_scales[i] += product
            d_shifts[i] += own
            plain += own * scale
            along += product * scale
        return plain, along
    for channel in range(len(scales)):
        grads, part, total, products = g[channel * run :], x[channel * run :], 0.0, 0.0
        for i in range(run):
            total += grads[i]
            products += grads[i] * _difference(part[i], mean)
        d_scales[channel] += products * inverse
        d_shifts[channel] += total
        plain += total * scales[channel]
        along += products * inverse * scales[channel]
    return plain, along


@kernel(fastmath={"contract"})
def _gradient_chunk(task: int, step: int, arrays: Any, d_stats: Array, partials: Array) -> None:
    grad, data, gamma, means, stds, out = arrays
    chunk, group = divmod(task, len(gamma))
    number, scales, length = data.dtype.type, gamma[group], data.shape[2]
    run = length // len(scales)
    for sample in range(chunk * step, min((chunk + 1) * step, len(data))):
        g, x, d_x = grad[sample, group], data[sample, group], out[sample, group]
        mean, inverse = means[sample, group], number(1 / stds[sample, group])
        plain, along = _row_sums(g, x, mean, inverse, scales, partials[chunk, group])
        level = number((d_stats[0, sample, group] - plain * inverse) / length)
        tilt = number((d_stats[1, sample, group] - along * inverse) * inverse / length)
        if run == 1:
            for i in range(length):
                d_x[i] = g[i] * scales[i] * inverse + (x[i] - mean) * tilt + level
            continue
        for channel in range(len(scales)):
            start, scale = channel * run, inverse * scales[channel]
            grads, part, result = g[start:], x[start:], d_x[start:]
            for i in range(run):
                result[i] = grads[i] * scale + (part[i] - mean) * tilt + level


@kernel
def _gradient(step: int, arrays: Any, d_stats: Array, partials: Array) -> None:
    tasks, arguments = len(partials) * partials.shape[1], (step, arrays, d_stats, partials)
    parallel_for(_gradient_chunk, tasks, arguments, work=4 * arrays[0].size)


class _SampleNorm(ArrayOp):
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, over the rows that a subclass defines."""

    if TYPE_CHECKING:  # a field of each subclass, which has its own default and order
        eps: float
    arguments = ("data", "gamma", "beta")
    backward_needs = ("data", "gamma", "mean", "std")
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    @property
    def outputs(self) -> Sequence[str]:
        return ("output", "mean", "std") if getattr(self, "output_mean_var", 0) else ("output",)

    @property
    def hidden_outputs(self) -> Sequence[str]:
        return ("mean", "std") if len(self.outputs) == 1 else ()

    def _geometry(self, data: Shape, gamma: Shape | None) -> tuple[Shape, Shape, Shape]:
        """(samples, groups, length), the shape of gamma, and that of the statistics."""
        raise NotImplementedError

    def _as_rows(self, array: Array, rows: Shape) -> Array:
        return array.reshape(rows)

    def _from_rows(self, array: Array) -> Array:
        """The result, from a buffer of its shape that was filled row by row."""
        return array

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        rows, gamma, stats = self._geometry(data, in_shape[1])
        if 0 in rows[1:]:
            raise ShapeError(f"data {data} has no elements to take a mean of")
        return [data, gamma, gamma], [data, stats, stats], []

    def prepare(self, in_shapes: Any, in_dtypes: Any) -> Any:
        rows = self._geometry(*in_shapes[:2])[0]
        return rows, max(1 + _BLOCK // rows[2], -(-rows[0] // _MOST_CHUNKS))

    def forward(self, data: Array, gamma: Array, beta: Array, *, call: Call) -> Any:
        rows, step = call.prepared
        out, mean, std = call.output(), call.output(1), call.output(2)
        weights = gamma.reshape(rows[1], -1), beta.reshape(rows[1], -1)
        results = out.reshape(rows), mean.reshape(rows[:2]), std.reshape(rows[:2])
        _normalise(step, (self._as_rows(data, rows), *weights, *results), self.eps)
        return self._from_rows(out), mean, std

    def backward(self, grad: Array, *arrays: Array, call: Call) -> Any:
        *incoming, data, gamma, mean, std = arrays
        (rows, step), d_data = call.prepared, call.gradient()
        scales = gamma.reshape(rows[1], -1)
        d_stats = np.stack(incoming) if incoming else np.zeros((2, mean.size), data.dtype)
        partials = np.zeros((-(-rows[0] // step), rows[1], 2, scales.shape[1]), data.dtype)
        given = self._as_rows(grad, rows), self._as_rows(data, rows), scales
        stats = mean.reshape(rows[:2]), std.reshape(rows[:2])
        d_rows = d_data.reshape(rows)
        _gradient(step, (*given, *stats, d_rows), d_stats.reshape(2, *rows[:2]), partials)
        with np.errstate(all="ignore"):
            totals = partials.sum(axis=0)
        return self._from_rows(d_data), totals[:, 0].ravel(), totals[:, 1].ravel()


def _check_spatial(data: Shape) -> None:
    if len(data) < 3:
        raise ShapeError(f"data should be (batch, channels, positions...), but is {data}")


@register("LayerNorm")
class LayerNorm(_SampleNorm):
    """Give the data zero mean and unit variance along one axis, then apply `gamma` and `beta`.

    `output_mean_var` adds the mean and `sqrt(variance + eps)`, which keep the axis. Unlike in
    MXNet, their gradients reach the data.

    >>> nd.LayerNorm(nd.array([[1, 5]]), nd.array([2, 3]), nd.ones(2), eps=0).asnumpy().tolist()
    [[-1.0, 4.0]]
    """

    axis: Annotated[int, Param("The axis that is normalised. The last is the fastest.")] = -1
    eps: Annotated[float, Param("Added to the variance.", min=0)] = 1e-5
    output_mean_var: Annotated[bool, Param("Also return the mean and the deviation.")] = False

    def _geometry(self, data: Shape, gamma: Shape | None) -> tuple[Shape, Shape, Shape]:
        if not -len(data) <= self.axis < len(data):
            raise ShapeError(f"axis should be an axis of data {data}, but is {self.axis}")
        axis = self.axis % len(data)
        stats = (*data[:axis], 1, *data[axis + 1 :])
        return (math.prod(stats), 1, data[axis]), (data[axis],), stats

    def _as_rows(self, array: Array, rows: Shape) -> Array:
        if self.axis not in (-1, array.ndim - 1):
            array = np.ascontiguousarray(np.moveaxis(array, self.axis, -1))
            array.setflags(write=False)  # or the kernels would be compiled for both kinds
        return array.reshape(rows)

    def _from_rows(self, array: Array) -> Array:
        if self.axis in (-1, array.ndim - 1):
            return array
        filled = array.reshape(np.moveaxis(array, self.axis, -1).shape)
        return np.moveaxis(filled, -1, self.axis).copy()

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data = rng.normal(size=(3, 4, 5))
        yield Sample("last axis", [data, *rng.normal(size=(2, 5))])
        weights = list(rng.normal(size=(2, 4)))
        yield Sample("statistics", [data, *weights], {"axis": 1, "output_mean_var": True})
        yield Sample("wrong gamma", [data, *weights], raises=ShapeError)
        yield Sample("no such axis", [data, *weights], {"axis": 3}, raises=ShapeError)


@register("InstanceNorm")
class InstanceNorm(_SampleNorm):
    """Give each channel of each sample zero mean and unit variance, then apply `gamma` and `beta`.

    >>> nd.InstanceNorm(nd.array([[[1, 5]]]), nd.array([3]), nd.ones(1), eps=0).asnumpy().tolist()
    [[[-2.0, 4.0]]]
    """

    eps: Annotated[float, Param("Added to the variance.", min=0)] = 1e-3

    def _geometry(self, data: Shape, gamma: Shape | None) -> tuple[Shape, Shape, Shape]:
        _check_spatial(data)
        return (*data[:2], math.prod(data[2:])), data[1:2], data[:2]

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, weights = rng.normal(size=(2, 3, 4, 5)), list(rng.normal(size=(2, 3)))
        yield Sample("images", [data, *weights])
        yield Sample("no positions", [data[:, :, 0, 0], *weights], raises=ShapeError)


@register("GroupNorm")
class GroupNorm(_SampleNorm):
    """Normalise each group of channels of each sample, then apply `gamma` and `beta`.

    These have one entry for each group, as in MXNet 1.x, or one for each channel, as elsewhere.
    `output_mean_var` adds the mean and `sqrt(variance + eps)`, as (batch, groups). Unlike in
    MXNet, their gradients reach the data.

    >>> data = nd.array([[[1], [5]]])
    >>> nd.GroupNorm(data, nd.array([3]), nd.ones(1), eps=0).asnumpy().tolist()
    [[[-2.0], [4.0]]]
    """

    num_groups: Annotated[int, Param("How many groups the channels form.", min=1)] = 1
    eps: Annotated[float, Param("Added to the variance.", min=0)] = 1e-5
    output_mean_var: Annotated[bool, Param("Also return the mean and the deviation.")] = False

    def _geometry(self, data: Shape, gamma: Shape | None) -> tuple[Shape, Shape, Shape]:
        _check_spatial(data)
        groups = self.num_groups
        if data[1] % groups:
            raise ShapeError(f"the channels of data {data} should be a multiple of {groups} groups")
        weights = data[1:2] if gamma == data[1:2] else (groups,)
        return (data[0], groups, math.prod(data[1:]) // groups), weights, (data[0], groups)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, groups = rng.normal(size=(4, 6, 5)), {"num_groups": 2}
        yield Sample("weights by group", [data, *rng.normal(size=(2, 2))], groups)
        by_channel = [data, *rng.normal(size=(2, 6))]
        yield Sample("weights by channel", by_channel, groups | {"output_mean_var": True})
        yield Sample("uneven groups", by_channel, {"num_groups": 4}, raises=ShapeError)
