"""Batch normalisation.

Each direction has two steps: one reduces the batch to a few numbers for each channel, and one
applies them. Only those numbers have to be exchanged for a batch that spans several processes.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    DType,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    collective,
    register,
)
from ophost_ops.nn.channelwise import LIBRARIES, Tiling, tiling_of
from ophost_ops.tensor.base import axis_of

_MEAN, _VARIANCE = 0, 1  # the rows of `statistics`

Ignored = Param("Accepted, and changes nothing.")


class _BatchNorm(ArrayOp):
    eps: Annotated[float, Param("Added to the variance.", min=0)] = 1e-3
    momentum: Annotated[
        float, Param("The share of the moving averages that each batch leaves.", runtime=True)
    ] = 0.9
    fix_gamma: Annotated[bool, Param("Treat `gamma` as 1. Its gradient is then 0.")] = True
    use_global_stats: Annotated[
        bool, Param("Use the moving averages in training too, and leave them as they are.")
    ] = False
    output_mean_var: Annotated[bool, Param("Also return the statistics that were used.")] = False

    arguments = ("data", "gamma", "beta")
    auxiliary_states = ("moving_mean", "moving_var")
    hidden_outputs = ("statistics",)
    backward_needs = ("data", "gamma", "statistics")
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True
    _required: ClassVar[dict[str, Any]] = {}

    @property
    def outputs(self) -> Sequence[str]:
        return ("output", "mean", "var") if self.output_mean_var else ("output",)

    def _channel_axis(self, data: Shape) -> int:
        raise NotImplementedError

    def _shown_variance(self, variance: Array) -> tuple[Array, Array | float]:
        """The output `var`, and its derivative by the variance."""
        return variance, 1.0

    def infer_shape(self, in_shape: Any) -> Any:
        data = in_shape[0]
        vector = (data[self._channel_axis(data)],)
        outputs = [data, vector, vector][: len(self.outputs)]
        return [data, vector, vector], [*outputs, (2, *vector)], [vector, vector]

    def infer_type(self, in_type: Any) -> Any:
        data = vector = super().infer_type(in_type)[0][0]
        if data == np.float16 and in_type[1] != np.float16:
            vector = np.float32
        outputs = [data, vector, vector][: len(self.outputs)]
        return [data, vector, vector], [*outputs, np.float64], [vector, vector]

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Tiling:
        return tiling_of(in_shapes[0], self._channel_axis(in_shapes[0]))

    def _measure_batch(self, data: Array, statistics: Array, tiling: Tiling) -> bool:
        """Fill in the statistics, and return whether there was anything to measure."""
        if data.size:
            LIBRARIES[data.itemsize].measure(tiling, data, statistics)
        return data.size > 0

    def _over_batch(
        self, sums: Array, d_statistics: Array | None, count: int
    ) -> tuple[Array, Array | None, int]:
        """Backward's sums and the number of values in a channel, for the whole of the batch."""
        return sums, d_statistics, count

    def _is_learning(self, call: Call) -> bool:
        return call.is_train and not self.use_global_stats

    def forward(
        self, data: Array, gamma: Array, beta: Array, mean: Array, variance: Array, *, call: Call
    ) -> Any:
        tiling, scale = call.prepared, None if self.fix_gamma else gamma
        out, statistics = call.output(), call.output(len(self.outputs))
        is_measured = self._is_learning(call) and self._measure_batch(data, statistics, tiling)
        arrays = data, scale, beta, mean, variance, statistics, out
        LIBRARIES[data.itemsize].normalise(tiling, *arrays, is_measured, self.momentum, self.eps)
        if not self.output_mean_var:
            return out, statistics
        with np.errstate(all="ignore"):
            shown = statistics[_MEAN], self._shown_variance(statistics[_VARIANCE])[0]
            return out, *(row.astype(gamma.dtype) for row in shown), statistics

    def backward(self, grad: Array, *arrays: Array, call: Call) -> Any:
        *shown_grads, data, gamma, statistics = arrays
        library, tiling, uses_batch = (
            LIBRARIES[data.itemsize],
            call.prepared,
            self._is_learning(call),
        )
        d_data = d_gamma = d_beta = None
        sums = np.empty(statistics.shape)
        if uses_batch or call.wants(1) or call.wants(2):
            d_gamma, d_beta = call.gradient(1), call.gradient(2)
            library.parameter_gradients(
                tiling, data, grad, statistics, sums, d_gamma, d_beta, self.fix_gamma, self.eps
            )
        if call.wants(0):
            d_data, scale = call.gradient(0), None if self.fix_gamma else gamma
            totals, d_shown, count = None, None, data.size // max(gamma.size, 1)
            if uses_batch:
                d_shown = self._d_statistics(shown_grads, statistics) if shown_grads else None
                totals, d_shown, count = self._over_batch(sums, d_shown, count)
            library.data_gradient(
                tiling, data, grad, scale, statistics, totals, d_shown, d_data, count, self.eps
            )
        return d_data, d_gamma, d_beta

    def _d_statistics(self, shown_grads: list[Array], statistics: Array) -> Array:
        """The gradients of the outputs `mean` and `var`, as those of the mean and the variance."""
        with np.errstate(all="ignore"):
            slope = self._shown_variance(statistics[_VARIANCE])[1]
            return np.array([shown_grads[0], shown_grads[1] * slope], np.float64)

    @classmethod
    def _sample(cls, rng: np.random.Generator, name: str, shape: Shape, **params: Any) -> Sample:
        vectors = rng.uniform(0.5, 1.5, size=(4, shape[params.get("axis", 1)]))
        params = {"fix_gamma": False} | cls._required | params
        return Sample(name, [rng.normal(size=shape), *vectors], params)

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield cls._sample(rng, "images", (2, 3, 5, 7))
        yield cls._sample(rng, "matrix, fixed gamma", (5, 3), fix_gamma=True)
        yield cls._sample(rng, "moving averages", (2, 3, 4), use_global_stats=True)
        yield cls._sample(rng, "with statistics", (2, 3, 4), output_mean_var=True)
        wrong = [np.ones((2, 3)), *np.ones((4, 2))]
        yield Sample("gamma too short", wrong, cls._required, raises=ShapeError)


@register("BatchNorm", aliases=("BatchNorm_v1", "CuDNNBatchNorm"))
class BatchNorm(_BatchNorm):
    """`(data - mean) / sqrt(var + eps) * gamma + beta`, for each channel.

    Training uses the batch's mean and biased variance, and moves `moving_mean` and `moving_var`
    towards them during the forward pass (MXNet waits for backward). Inference, and an empty batch,
    use the moving averages. `fix_gamma` is on by default, and never overwrites `gamma`.
    With `output_mean_var`, the third output is `1 / sqrt(var + eps)`; gradients flow through all
    three. For float16 data, the other inputs are all float32 or all float16.

    >>> one, zero, mean = nd.ones(1), nd.zeros(1), nd.zeros(1)
    >>> with autograd.train_mode():
    ...     out = nd.BatchNorm(nd.array([[1], [5]]), one, zero, mean, nd.ones(1), 0, momentum=0.5)
    >>> out.asnumpy().tolist(), mean.asnumpy().tolist()
    ([[-1.0], [1.0]], [1.5])
    """

    axis: Annotated[int, Param("The axis of the channels.")] = 1
    cudnn_off: Annotated[bool, Ignored] = False
    min_calib_range: Annotated[float | None, Ignored] = None
    max_calib_range: Annotated[float | None, Ignored] = None

    def _channel_axis(self, data: Shape) -> int:
        return axis_of(self.axis, len(data))

    def _shown_variance(self, variance: Array) -> tuple[Array, Array]:
        inverse = 1 / np.sqrt(variance + self.eps)
        return inverse, -0.5 * inverse**3

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield from super().samples(rng)
        yield cls._sample(rng, "channels last", (2, 4, 5, 3), axis=-1)
        inputs = [np.ones((2, 3)), *np.ones((4, 3))]
        yield Sample("no such axis", inputs, {"axis": 2}, raises=ParameterError)


@register("_contrib_SyncBatchNorm")
class SyncBatchNorm(_BatchNorm):
    """`BatchNorm` over axis 1, for a batch that is shared out among the ranks of a job.

    Once a distributed KVStore exists, training takes the statistics over all ranks, whose batches
    may be unequal or empty. The gradients of `gamma` and `beta` are this rank's share, for the
    KVStore to add up. Inference sends nothing. One call sees the whole of its process's batch, so
    `ndev` changes nothing. With `output_mean_var`, the third output is the variance itself, unlike
    `BatchNorm`'s.

    >>> vectors = nd.ones(1), nd.zeros(1), nd.zeros(1), nd.ones(1)
    >>> with autograd.train_mode():
    ...     outputs = nd.contrib.SyncBatchNorm(
    ...         nd.array([[1], [5]]), *vectors, eps=0, output_mean_var=True, key="norm"
    ...     )
    >>> [each.asnumpy().tolist() for each in outputs]
    [[[-1.0], [1.0]], [3.0], [4.0]]
    """

    ndev: Annotated[int, Param("The number of devices that share the batch.", min=1)] = 1
    key: Annotated[str, Param("A name that this layer has on every device, and no other has.")]
    _required: ClassVar[dict[str, Any]] = {"key": "norm"}

    def _channel_axis(self, data: Shape) -> int:
        if len(data) < 2:
            raise ShapeError(f"data should be (batch, channels, ...), but is {data}")
        return 1

    def _measure_batch(self, data: Array, statistics: Array, tiling: Tiling) -> bool:
        has_values = super()._measure_batch(data, statistics, tiling)
        if collective.num_ranks() == 1:
            return has_values
        count = data.size // statistics.shape[1] if has_values else 0
        mean, variance = statistics if has_values else np.zeros(statistics.shape)
        with np.errstate(all="ignore"):
            totals = self._over_ranks(np.append(mean * count, count), "means")
            if not totals[-1]:
                return False
            # A second round, about the common mean: plain sums of squares would cancel.
            common = totals[:-1] / totals[-1]
            squares = self._over_ranks((variance + (mean - common) ** 2) * count, "variances")
            statistics[_MEAN], statistics[_VARIANCE] = common, squares / totals[-1]
        return True

    def _over_batch(
        self, sums: Array, d_statistics: Array | None, count: int
    ) -> tuple[Array, Array | None, int]:
        if collective.num_ranks() == 1:
            return sums, d_statistics, count
        if d_statistics is None:
            d_statistics = np.zeros(sums.shape)
        totals = self._over_ranks(np.append([sums, d_statistics], count), "gradients")
        sums, d_statistics = totals[:-1].reshape(2, *sums.shape)
        return sums, d_statistics, int(totals[-1])

    def _over_ranks(self, values: Array, what: str) -> Array:
        return collective.all_reduce(values, f"the {what} of SyncBatchNorm {self.key!r}")

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        yield from super().samples(rng)
        yield Sample("no key", [np.ones((2, 3)), *np.ones((4, 3))], raises=ParameterError)
