"""Unnormalised Fourier transforms between real rows and rows of interleaved complex numbers."""

import functools
import math
from pathlib import Path
from typing import Protocol

import numpy as np

from ophost import Array, CLibrary, DType

_LIBRARIES = {
    np.dtype(name): CLibrary(Path(__file__).with_name(f"fourier_{name}.c"))
    for name in ("float32", "float64")
}
_LARGEST_RADIX = 127  # as in fourier_passes.h
# The C kernel works on a vector's worth of rows at once. Longer ones would not stay in cache.
_LONGEST_IN_LANES = 16384


class Transform(Protocol):
    """Each method fills `out`, along the last axis of contiguous arrays."""

    def forward(self, signal: Array, out: Array) -> None: ...
    def inverse(self, spectrum: Array, out: Array) -> None: ...


@functools.lru_cache(maxsize=64)
def transform_for(length: int, dtype: DType) -> Transform:
    """The transform of rows of this length. It is the same however many rows there are."""
    if length <= _LONGEST_IN_LANES:
        radices = _radices(length if length % 2 else length // 2)
        if max(radices, default=1) <= _LARGEST_RADIX:
            return _InLanes(length, dtype, radices)
    return _WithSciPy(length, dtype)


def _radices(points: int) -> list[int]:
    """The odd prime factors, and then the power of two in as few passes as fit the registers."""
    radices = []
    for factor in range(3, points + 1, 2):
        while points % factor == 0:
            radices.append(factor)
            points //= factor
    while points > 1:
        radices.append(points if points <= 8 else 4)
        points //= radices[-1]
    return radices


class _InLanes:
    """The C kernel, with the tables that fourier_rows.h describes."""

    def __init__(self, length: int, dtype: DType, radices: list[int]) -> None:
        roots = np.exp(-2j * np.pi * np.arange(length) / length).view(np.float64).astype(dtype)
        points = math.prod(radices)
        places = np.append(np.arange(points).reshape(radices).T, points).astype(np.int32)
        self._tables = roots, np.array(radices, np.int32), places
        self._length, self._transform = length, _LIBRARIES[dtype].transform

    def forward(self, signal: Array, out: Array) -> None:
        rows = signal.size // self._length
        self._transform(signal, out, rows, self._length, False, *self._tables)

    def inverse(self, spectrum: Array, out: Array) -> None:
        rows = out.size // self._length
        self._transform(spectrum, out, rows, self._length, True, *self._tables)


class _WithSciPy:
    """Any length, through SciPy's transforms of the lower half of the spectrum."""

    def __init__(self, length: int, dtype: DType) -> None:
        self._length, self._half = length, length // 2 + 1
        self._complex = np.result_type(dtype, np.complex64)

    def forward(self, signal: Array, out: Array) -> None:
        from scipy.fft import rfft

        spectrum, lower = out.view(self._complex), rfft(signal)
        spectrum[..., : self._half] = lower
        np.conjugate(lower[..., self._length - self._half : 0 : -1], spectrum[..., self._half :])

    def inverse(self, spectrum: Array, out: Array) -> None:
        from scipy.fft import irfft

        # The real part of the result comes from the conjugate-symmetric part of the spectrum.
        numbers = spectrum.view(self._complex)
        lower = numbers[..., : self._half].copy()
        with np.errstate(all="ignore"):
            lower[..., 0] += numbers[..., 0].real
            lower[..., 1:] += numbers[..., : -self._half : -1].conj()
            np.multiply(irfft(lower, self._length, norm="forward"), 0.5, out)
