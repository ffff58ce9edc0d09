"""BatchNorm of data seen as (outer, channel, inner). Its sums are in float64, in a fixed order."""

import math
from typing import Any

import numpy as np
from numba import cuda

from ophost import Array, Call, DType, Shape
from ophost_cuda.launching import launch
from ophost_ops.nn.batch_norm import BatchNorm

_SUMMING_THREADS = 1 << 17
_WARP = 32


@cuda.jit
def _partial_sums(data: Array, grad: Array, has_grad: bool, centres: Array, sums: Array) -> None:
    """With `d = data - centre`, the sums of `d` and `d * d`, or those of `grad` and `grad * d`.

    `sums` is (2, part, channel, lane). Parts share out the outer axis and lanes the inner one, so
    a warp reads neighbouring words whether or not the channels come last.
    """
    _, parts, channels, lanes = sums.shape
    for index in range(cuda.grid(1), parts * channels * lanes, cuda.gridsize(1)):
        rest, lane = divmod(index, lanes)
        part, channel = divmod(rest, channels)
        first = second = np.float64(0)
        for outer in range(part, data.shape[0], parts):
            for inner in range(lane, data.shape[2], lanes):
                deviation = np.float64(data[outer, channel, inner]) - centres[channel]
                factor = np.float64(grad[outer, channel, inner]) if has_grad else deviation
                first, second = first + factor, second + factor * deviation
        sums[0, part, channel, lane], sums[1, part, channel, lane] = first, second


def _sums(data: Array, grad: Array | None, centres: Array, call: Call) -> Any:
    outer, channels, inner = data.shape
    lanes = min(max(_SUMMING_THREADS // (outer * channels) // _WARP, 1) * _WARP, inner)
    parts = min(max(_SUMMING_THREADS // (channels * lanes), 1), outer)
    sums = call.scratch((2, parts, channels, lanes), np.float64)
    given = (data, False) if grad is None else (grad, True)
    launch(_partial_sums, sums.size // 2, data, *given, centres, sums)
    return sums.sum((1, 3))


@cuda.jit
def _learn(
    sums: Array, count: int, momentum: float, statistics: Array, mean: Array, variance: Array
) -> None:
    """Finish the statistics, whose mean is the centre of `sums`, and move the states."""
    for c in range(cuda.grid(1), mean.size, cuda.gridsize(1)):
        offset = sums[0, c] / count
        spread = sums[1, c] / count - offset * offset
        statistics[0, c] += offset
        statistics[1, c] = 0.0 if spread < 0 else spread
        mean[c] = momentum * mean[c] + (1 - momentum) * statistics[0, c]
        variance[c] = momentum * variance[c] + (1 - momentum) * statistics[1, c]


@cuda.jit(device=True)
def _set_terms(terms: Array, c: int, centre: float, slope: float, shift: float) -> None:
    """`slope * (x - centre) + shift`, with what rounding the centre loses moved to the shift."""
    terms[0, c] = centre
    terms[1, c], terms[2, c] = slope, shift + slope * (np.float64(terms[0, c]) - centre)


@cuda.jit
def _output_terms(
    statistics: Array, gamma: Array, beta: Array, is_fixed: bool, eps: float, terms: Array
) -> None:
    for c in range(cuda.grid(1), gamma.size, cuda.gridsize(1)):
        gain = (1.0 if is_fixed else np.float64(gamma[c])) / np.float64(
            math.sqrt(statistics[1, c] + eps)
        )
        _set_terms(terms, c, statistics[0, c], gain, np.float64(beta[c]))


@cuda.jit
def _gradient_terms(
    sums: Array,
    statistics: Array,
    d_shown: Array,
    gamma: Array,
    is_fixed: bool,
    eps: float,
    count: int,
    terms: Array,
    d_gamma: Array,
    d_beta: Array,
) -> None:
    """`d_shown` has the gradients of the outputs `mean` and `var`."""
    for c in range(cuda.grid(1), gamma.size, cuda.gridsize(1)):
        inverse = 1 / np.float64(math.sqrt(statistics[1, c] + eps))
        gain = inverse if is_fixed else gamma[c] * inverse
        d_gamma[c], d_beta[c] = 0.0 if is_fixed else sums[1, c] * inverse, sums[0, c]
        slope = -(d_shown[1, c] * inverse + gain * sums[1, c]) * inverse * inverse / count
        _set_terms(terms, c, statistics[0, c], slope, (d_shown[0, c] - gain * sums[0, c]) / count)
        terms[3, c] = gain


@cuda.jit
def _apply(data: Array, grad: Array, has_grad: bool, terms: Array, inner: int, out: Array) -> None:
    for index in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        c = index // inner % terms.shape[1]
        value = terms[1, c] * (data[index] - terms[0, c]) + terms[2, c]
        out[index] = value + terms[3, c] * grad[index] if has_grad else value


class GpuBatchNorm(BatchNorm):
    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Any:
        shape, axis = in_shapes[0], self.axis % len(in_shapes[0])
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def _uses_batch(self, call: Call) -> bool:
        return call.is_train and not self.use_global_stats

    def forward(
        self, data: Array, gamma: Array, beta: Array, mean: Array, variance: Array, *, call: Call
    ) -> Any:
        (outer, channels, inner), flat = call.prepared, data.ravel()
        out, statistics = call.output(), call.output(len(self.outputs))
        if data.size and self._uses_batch(call):
            data = data.reshape(call.prepared)
            statistics[0] = data[0, :, 0]  # near enough to the mean to keep the variance's digits
            sums = _sums(data, None, statistics[0], call)
            launch(_learn, channels, sums, outer * inner, self.momentum, statistics, mean, variance)
        else:
            statistics[0], statistics[1] = mean, variance
        terms = call.scratch((4, channels), out.dtype)
        launch(_output_terms, channels, statistics, gamma, beta, self.fix_gamma, self.eps, terms)
        launch(_apply, out.size, flat, flat, False, terms, inner, out.ravel())
        if not self.output_mean_var:
            return out, statistics
        shown = statistics[0], 1 / np.sqrt(statistics[1] + self.eps)
        return out, *(row.astype(gamma.dtype) for row in shown), statistics

    def backward(self, grad: Array, *arrays: Array, call: Call) -> Any:
        *shown_grads, data, gamma, statistics = arrays
        outer, channels, inner = shape = call.prepared
        d_data, d_gamma, d_beta = (call.gradient(index) for index in range(3))
        if not data.size:
            d_gamma.fill(0)
            d_beta.fill(0)
            return d_data, d_gamma, d_beta
        sums = _sums(data.reshape(shape), grad.reshape(shape), statistics[0], call)
        d_shown, terms = call.xp.zeros((2, channels)), call.scratch((4, channels), data.dtype)
        for row, shown in enumerate(shown_grads):
            d_shown[row] = shown
        given = sums, statistics, d_shown, gamma, self.fix_gamma, self.eps, outer * inner
        launch(_gradient_terms, channels, *given, terms, d_gamma, d_beta)
        if call.wants(0) and self._uses_batch(call):
            launch(
                _apply, data.size, data.ravel(), grad.ravel(), True, terms, inner, d_data.ravel()
            )
        elif call.wants(0):
            np.multiply(grad.reshape(shape), terms[3][:, None], out=d_data.reshape(shape))
        return d_data, d_gamma, d_beta
