"""The distributions: their parameters, and how to draw from them."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from ophost import Array, CLibrary, DType, Shape

COUNTS = CLibrary(Path(__file__).with_name("counts.c"))
LARGEST = sys.float_info.max
_POSITIVE = sys.float_info.min


class Parameter(NamedTuple):
    name: str
    default: float
    doc: str
    least: float = -LARGEST
    most: float = LARGEST
    input: str | None = None  # its name as an array, if that is another


class Distribution(NamedTuple):
    name: str
    #: From a stream, the shape, the result's dtype and the parameters, to float64 values.
    draw: Callable[..., Array]
    parameters: tuple[Parameter, ...]
    doc: str
    #: Parameters with which every value rounds to `certain`, for the examples.
    narrow: tuple[float, ...]
    certain: float
    is_ordered: bool = False  # the first parameter is at most the second


def _uniform(rng: Generator, shape: Shape, dtype: DType, low: Any, high: Any) -> Array:
    part = rng.random(shape)
    part *= high / 2 - low / 2  # halves, as the whole width may overflow
    values: Array = low + part + part
    # Or rounding to the dtype would reach `high`.
    below = np.nextafter(np.asarray(high, dtype), np.asarray(low, dtype))
    np.minimum(values, below, out=values)
    return values


# NumPy's standard forms are scaled here, as the general ones are slow to check their parameters.


def _normal(rng: Generator, shape: Shape, dtype: DType, loc: Any, scale: Any) -> Array:
    values = rng.standard_normal(shape)
    values *= scale
    values += loc
    return values


def _gamma(rng: Generator, shape: Shape, dtype: DType, alpha: Any, beta: Any) -> Array:
    values = rng.standard_gamma(alpha, shape)
    values *= beta
    return values


def _exponential(rng: Generator, shape: Shape, dtype: DType, lam: Any) -> Array:
    values = rng.standard_exponential(shape)
    values *= 1 / lam
    return values


def _poisson(rng: Generator, shape: Shape, dtype: DType, lam: Any) -> Array:
    """`lam` is a number, or has the leading extents of `shape`."""
    counts, rates = np.empty(shape), np.ascontiguousarray(lam, np.float64)
    each = counts.size // max(rates.size, 1)
    COUNTS.poisson(counts, rates, counts.size, each, rng.bit_generator.random_raw())
    return counts


def _negative_binomial(rng: Generator, shape: Shape, dtype: DType, k: Any, p: Any) -> Array:
    rates = _gamma(rng, shape, dtype, abs(k), (1 - p) / p)  # NumPy refuses -0.0
    return _poisson(rng, shape, dtype, rates)


def _generalized(rng: Generator, shape: Shape, dtype: DType, mu: Any, alpha: Any) -> Array:
    alpha = alpha + 1e-100  # at 0 the gamma distribution has shrunk to its mean
    return _poisson(rng, shape, dtype, _gamma(rng, shape, dtype, 1 / alpha, alpha) * mu)


UNIFORM = Distribution(
    "uniform",
    _uniform,
    (Parameter("low", 0.0, "The lower end."), Parameter("high", 1.0, "The upper end, left out.")),
    "Numbers spread evenly from `low` up to `high`",
    narrow=(2, 2.25),
    certain=2.0,
    is_ordered=True,
)
NORMAL = Distribution(
    "normal",
    _normal,
    (
        Parameter("loc", 0.0, "The mean.", input="mu"),
        Parameter("scale", 1.0, "The standard deviation.", least=0, input="sigma"),
    ),
    "Numbers from a normal distribution",
    narrow=(5, 0),
    certain=5.0,
)
DISTRIBUTIONS = (
    UNIFORM,
    NORMAL,
    Distribution(
        "gamma",
        _gamma,
        (
            Parameter("alpha", 1.0, "The shape.", least=_POSITIVE),
            Parameter("beta", 1.0, "The scale.", least=_POSITIVE),
        ),
        "Numbers from a gamma distribution, whose mean is `alpha * beta`",
        narrow=(30000, 0.0001),
        certain=3.0,
    ),
    Distribution(
        "exponential",
        _exponential,
        (Parameter("lam", 1.0, "The rate. `random.exponential` takes its inverse.", _POSITIVE),),
        "Numbers from an exponential distribution, whose mean is `1 / lam`",
        narrow=(1000,),
        certain=0.0,
    ),
    Distribution(
        "poisson",
        _poisson,
        (Parameter("lam", 1.0, "The mean.", least=0),),
        "Counts from a Poisson distribution",
        narrow=(0,),
        certain=0.0,
    ),
    Distribution(
        "negative_binomial",
        _negative_binomial,
        (
            Parameter("k", 1, "The number of successes.", least=0),
            Parameter("p", 1.0, "The probability of a success.", least=_POSITIVE, most=1),
        ),
        "Counts of the failures before `k` successes",
        narrow=(3, 1),
        certain=0.0,
    ),
    Distribution(
        "generalized_negative_binomial",
        _generalized,
        (
            Parameter("mu", 1.0, "The mean.", least=0),
            Parameter("alpha", 1.0, "The dispersion. 0 gives a Poisson distribution.", least=0),
        ),
        "Negative binomial counts of mean `mu` and variance `mu + alpha * mu**2`",
        narrow=(0, 1),
        certain=0.0,
    ),
)


def fault_in(distribution: Distribution, values: list[Any]) -> str | None:
    """What is wrong with these parameters, which are numbers or arrays."""
    for parameter, value in zip(distribution.parameters, values, strict=True):
        is_valid = (value >= parameter.least) & (value <= parameter.most)
        if is_valid is not True and np.count_nonzero(is_valid) < np.size(is_valid):
            name = parameter.input if np.ndim(value) and parameter.input else parameter.name
            lower = {_POSITIVE: " and above 0", 0: " and at least 0"}.get(parameter.least, "")
            upper = "finite" if parameter.most == LARGEST else f"at most {parameter.most}"
            found = np.extract(np.logical_not(is_valid), value)[0]
            return f"{name} should be {upper}{lower}, but is {found}"
    if distribution.is_ordered and np.count_nonzero(values[0] > values[1]):
        return "low should be at most high"
    return None
