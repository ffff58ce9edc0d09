"""Kernels that other kernels call are compiled more lightly, and must lose nothing by it."""

import re

import numpy as np
import pytest

from ophost import kernel, parallel_for


def test_a_callee_is_vectorised_in_its_caller_and_can_still_be_called_from_python():
    @kernel
    def doubled(x, i):
        return 2 * x[i]

    @kernel
    def double_row(row, x, out):
        source, target = x[row], out[row]
        for i in range(len(target)):
            target[i] = doubled(source, i)

    @kernel
    def double(x, out):
        parallel_for(double_row, len(x), (x, out))

    x, out = np.arange(80.0).reshape(2, 40), np.empty((2, 40))
    double.dispatcher._cache.disable()  # cached code cannot be inspected
    double(x, out)
    assert np.array_equal(out, 2 * x)
    (code,) = double.dispatcher.inspect_llvm().values()
    assert "vector.body" in code
    assert len(re.findall(r"define .*@_ZN7cpython", code)) == 1
    assert doubled(x[0], 3) == 6


def test_a_callee_can_print_and_raise(capsys):
    @kernel
    def complain(x):
        print("found", x)
        raise ValueError("too large", x[0])

    @kernel
    def check(x):
        complain(x)

    with pytest.raises(ValueError, match="too large"):
        check(np.array([7]))
    assert capsys.readouterr().out == "found [7]\n"


@kernel
def _is_even(n):
    if n == 0:
        return True
    return _is_odd(n - 1)


@kernel
def _is_odd(n):
    if n == 0:
        return False
    return _is_even(n - 1)


@kernel
def _factorial(n):
    if n < 2:
        return 1
    return n * _factorial(n - 1)


def test_a_callee_can_recurse():
    assert _factorial(5) == 120
    assert [_is_even(7), _is_even(10)] == [False, True]
