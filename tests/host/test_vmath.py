import os
import re
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

from ophost import kernel, vmath

NAMES = ("exp", "log", "tanh", "erf", "expm1", "log1p")
REFERENCES = (np.exp, np.log, np.tanh, special.erf, np.expm1, np.log1p)
ULPS = (1.1, 1.3, 2.7, 2.7, 1.7, 1.7)
EXTREMES = np.float32([0, 1, np.inf, np.nan, 1e-45, 1e-39, 1.1754944e-38, 200, 1e9, 3.4028235e38])


def evaluate(x, exp, log, tanh, erf, expm1, log1p):
    for i in range(x.size):
        exp[i] = vmath.exp(x[i])
    for i in range(x.size):
        log[i] = vmath.log(x[i])
    for i in range(x.size):
        tanh[i] = vmath.tanh(x[i])
    for i in range(x.size):
        erf[i] = vmath.erf(x[i])
    for i in range(x.size):
        expm1[i], log1p[i] = vmath.expm1(x[i]), vmath.log1p(x[i])


strict = kernel(evaluate)


@kernel(fastmath={"contract", "reassoc", "arcp", "nsz"})
def relaxed(x, exp, log, tanh, erf, expm1, log1p):
    for i in range(x.size):
        exp[i], log[i] = vmath.exp(x[i]), vmath.log(x[i])
        tanh[i], erf[i] = vmath.tanh(x[i]), vmath.erf(x[i])
        expm1[i], log1p[i] = vmath.expm1(x[i]), vmath.log1p(x[i])


def results(function, x):
    out = np.empty((len(NAMES), x.size), np.result_type(x, np.float32))
    function(x, *out)
    return out


def exact(x):
    with np.errstate(all="ignore"):
        return np.array([reference(x.astype(np.float64)) for reference in REFERENCES])


def ulp_errors(found, expected):
    with np.errstate(all="ignore"):
        rounded = expected.astype(np.float32)
        errors = np.abs(found - expected) / np.spacing(np.abs(rounded))
    special_matches = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    return np.where(np.isfinite(errors), errors, np.where(special_matches, 0, np.inf))


def spread_of_floats():
    every_exponent = np.arange(0, 2**32, 16411).astype(np.uint32).view(np.float32)
    ranges = [(-105, -86), (88, 89), (-11, 11), (0.5, 2)]
    dense = [np.linspace(*ends, 50_001, dtype=np.float32) for ends in ranges]
    return np.concatenate([every_exponent, *dense])


@pytest.mark.parametrize("function", [strict, relaxed], ids=["strict", "fastmath"])
def test_float32_errors_are_within_the_stated_bounds(function):
    x = spread_of_floats()
    worst = ulp_errors(results(function, x), exact(x)).max(axis=1)
    assert (worst <= ULPS).all(), dict(zip(NAMES, worst, strict=True))


@pytest.mark.parametrize("function", [strict, relaxed, evaluate], ids=["strict", "fast", "python"])
def test_extremes_are_as_in_c(function):
    x = np.tile(np.concatenate([EXTREMES, -EXTREMES]), 5)
    found = results(function, x)
    with np.errstate(over="ignore"):
        expected = exact(x).astype(np.float32)
    simple = ~np.isfinite(expected) | np.isin(expected, [-1, 0, 1])
    np.testing.assert_array_equal(found[simple], expected[simple])
    np.testing.assert_array_equal(*np.signbit([found[expected == 0], expected[expected == 0]]))
    assert (ulp_errors(found, exact(x)).max(axis=1) <= ULPS).all()


def test_tanh_and_erf_never_exceed_one():
    assert np.nanmax(np.abs(results(strict, np.linspace(-12, 12, 99_999, dtype="f"))[2:4])) == 1


def test_a_value_gives_the_same_bits_in_a_vector_and_alone():
    x = np.linspace(0.01, 9, 256, dtype=np.float32)
    alone = np.hstack([results(strict, x[i : i + 1]) for i in range(x.size)])
    np.testing.assert_array_equal(results(strict, x), alone)


@pytest.mark.parametrize("x", [np.linspace(-30, 30, 241), np.arange(-3, 4)], ids=["float64", "int"])
def test_other_numbers_are_computed_in_float64(x):
    np.testing.assert_allclose(results(strict, x), exact(x), rtol=1e-15)


KERNEL_SCRIPT = """
import sys
import numpy as np
from ophost import kernel, vmath
from ophost.runtime.vmath import log

assert "numba" not in sys.modules

def make(function):
    @kernel
    def apply(x):
        for i in range(x.size):
            x[i] = function(vmath.tanh(log(vmath.exp(x[i]))))
    return apply

apply = make(vmath.erf)
apply(np.ones(3, np.float32))
dispatcher = apply.dispatcher
print("cached" if dispatcher.stats.cache_hits else dispatcher.inspect_llvm(*dispatcher.signatures))
"""


def test_a_kernel_vectorises_and_is_cached(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(KERNEL_SCRIPT)
    settings = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_BOUNDSCHECK": "0"}
    first, second = (
        subprocess.check_output([sys.executable, script], env=settings, text=True) for _ in range(2)
    )
    assert re.search(r"fdiv contract <(vscale x )?\d+ x float>", first)
    assert second.strip() == "cached"
