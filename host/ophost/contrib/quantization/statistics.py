"""Choose an activation's range from its values, seen a batch at a time in fixed memory."""

import math

import numpy as np

from ophost.runtime.dtypes import Array

_BINS = 8192
_LEVELS = 128
_CANDIDATES = 128
_PIECE = 1 << 18  # elements binned at a time, which bounds the temporary arrays
# Values that repeat, such as a bias on a blank background, make any finer grid look better.
_LEAST_KEPT = 0.999


class Extremes:
    """The least and the greatest value. If `ignores_negatives`, those count as 0."""

    def __init__(self, ignores_negatives: bool) -> None:
        self._floor = 0.0 if ignores_negatives else -math.inf
        self._low, self._high = math.inf, -math.inf

    def add(self, values: Array) -> bool:
        """Returns whether the values were finite."""
        if values.size:
            low, high = (max(float(end), self._floor) for end in (values.min(), values.max()))
            if not math.isfinite(low + high):
                return False
            self._low, self._high = min(self._low, low), max(self._high, high)
        return True

    def range(self) -> tuple[float, float]:
        return (self._low, self._high) if self._low <= self._high else (0.0, 0.0)


class Histogram(Extremes):
    """Clips the range where the levels' distribution diverges least from that of the values."""

    def __init__(self, ignores_negatives: bool) -> None:
        super().__init__(ignores_negatives)
        self._counts = np.zeros(_BINS, np.int64)  # of magnitudes, without 0, which is always exact
        self._limit = 0.0  # a power of two, so that bins merge whole as it grows

    def add(self, values: Array) -> bool:
        if not super().add(values):
            return False
        reach = max(map(abs, super().range()))
        if reach == 0:
            return True
        limit = math.ldexp(1, math.frexp(reach)[1])
        if 0 < self._limit < limit:
            merged = self._counts.reshape(-1, int(min(limit / self._limit, _BINS))).sum(axis=1)
            self._counts = np.pad(merged, (0, _BINS - len(merged)))
        self._limit, flat = limit, values.reshape(-1)
        for first in range(0, flat.size, _PIECE):
            piece = flat[first : first + _PIECE]
            piece = piece[piece > 0] if self._floor == 0 else np.abs(piece[piece != 0])
            bins = (piece * np.float64(_BINS / limit)).astype(np.intp)
            self._counts += np.bincount(bins, minlength=_BINS)
        return True

    def range(self) -> tuple[float, float]:
        low, high = super().range()
        if not self._counts.any():
            return low, high
        reach = _best_length(self._counts) * self._limit / _BINS
        return max(min(low, reach), -reach), min(max(high, -reach), reach)


def _best_length(counts: Array) -> int:
    """How many of the bins to keep. The last that is kept is never empty."""
    totals = np.cumsum(counts)
    lengths = 1 + np.flatnonzero((counts > 0) & (totals >= _LEAST_KEPT * totals[-1]))
    longest_first = lengths[:: -math.ceil(len(lengths) / _CANDIDATES)].tolist()
    best: int = min(longest_first, key=lambda length: _divergence(counts, length))
    return best


def _divergence(counts: Array, length: int) -> float:
    """Kullback-Leibler's, times the count: of the clipped values from what the levels keep."""
    used = np.flatnonzero(counts[:length])
    clipped, levels = counts[used].astype(float), used * _LEVELS // length
    # Each level's count is spread evenly over those of its bins that hold anything.
    spread = np.bincount(levels, clipped)[levels] / np.bincount(levels)[levels]
    clipped[-1] += counts[length:].sum()
    return float(np.sum(clipped * np.log(clipped / spread)))
