"""A parallel batched transpose, for going between channels first and channels last."""

from pathlib import Path

from ophost import Array, CLibrary, ContractError

_LIBRARY = CLibrary(Path(__file__).with_name("transpose.c"))


def transpose_matrices(source: Array, out: Array) -> Array:
    """Copy `source`, shaped (N, rows, columns), to `out` as (N, columns, rows), and return `out`.

    Both are contiguous, of one 4-byte or 8-byte dtype, and do not overlap. `out` may have any
    shape of the same size.

    >>> transpose_matrices(np.arange(6.0).reshape(1, 2, 3), np.empty((3, 2))).tolist()
    [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]
    """
    if out.size != source.size or out.dtype != source.dtype or source.itemsize not in (4, 8):
        raise ContractError(
            "a transpose needs two arrays of one size and one 4-byte or 8-byte dtype, but got "
            f"{source.dtype} {source.shape} and {out.dtype} {out.shape}"
        )
    _LIBRARY.transpose_matrices(source, out, source.itemsize, *source.shape)
    return out
