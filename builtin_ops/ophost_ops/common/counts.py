"""Arithmetic on counts, for Python that lays out a C kernel's work. `loops.h` is C's own."""


def ceil_div(count: int, size: int) -> int:
    """How many blocks of `size` hold `count`."""
    return -(-count // size)
