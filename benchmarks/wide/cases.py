"""What a row of an operator is: plain data, from which every library makes the same inputs."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

# Elements in a call's largest array. A tiny call is the sample as it stands.
SIZES = {"tiny": None, "medium": 30_000, "large": 1_000_000}
TENFOLD = {"tenfold": 10 * SIZES["large"]}


@dataclass(frozen=True)
class Input:
    """An array: `fill(shape, seed, *details)`. Without a dtype it takes its row's."""

    shape: tuple
    fill: object
    details: tuple = ()
    dtype: str | None = None


@dataclass(frozen=True)
class Case:
    op: str
    variant: str
    size: str
    dtype: str
    inputs: list
    params: dict = field(default_factory=dict)
    wrt: tuple = ()  # the inputs whose gradients are wanted

    @property
    def key(self):
        mode = "train" if self.wrt else "forward"
        return " ".join(filter(None, (self.op, self.variant, self.size, self.dtype, mode)))

    @property
    def work(self):
        shapes = [x.shape for x in self.inputs[:3]] or [self.params.get("shape", ())]
        return ", ".join("x".join(map(str, shape)) for shape in shapes)

    @property
    def is_random(self):
        is_sampler = self.op.startswith(("_random_", "_sample_", "_shuffle"))
        return is_sampler or (self.op == "Dropout" and bool(self.wrt))

    def arrays(self):
        return [
            np.ascontiguousarray(x.fill(x.shape, seed, *x.details), x.dtype or self.dtype)
            for seed, x in enumerate(self.inputs)
        ]


@functools.lru_cache(maxsize=6)
def _draws(count, seed):
    return np.random.default_rng(seed).random(count)


def uniform(shape, seed, low=0, high=1):
    return low + (high - low) * _draws(math.prod(shape), seed).reshape(shape)


def whole(shape, seed, low, high):
    return np.floor(uniform(shape, seed, low, high))


def tiled(shape, seed, values, their_shape):
    """The values repeated along each axis, which keeps indices in range."""
    if len(shape) != len(their_shape):
        return np.resize(values, shape)
    places = (np.arange(new) % old for new, old in zip(shape, their_shape, strict=True))
    return np.reshape(values, their_shape)[np.ix_(*places)]


def probabilities(shape, seed):
    weights = uniform(shape, seed)
    return weights / weights.sum(-1, keepdims=True)


def boxes(shape, seed, extent):
    """Corners within a square, in the last four columns. Any before those are 0, then a score."""
    rows = uniform(shape, seed)
    rows[..., -4:-2] *= 0.7 * extent
    rows[..., -2:] = rows[..., -4:-2] + (0.05 + 0.2 * rows[..., -2:]) * extent
    if shape[-1] > 4:
        rows[..., 0] = 0
    return rows


def head_gradient(shape, dtype):
    # With an input's seed, a normalisation's gradient would be nothing but rounding.
    return np.array(uniform(shape, 100, 0.5, 1.5), dtype)
