"""Wrapping a function of a library that knows nothing of ophost."""

import functools
import os
import subprocess
import sysconfig

import numpy as np
import pytest

import ophost
from ophost import CFunction, ContractError, DataError, PluginError

SOURCE = """
#include <stddef.h>
#include <string.h>
int add(size_t n, const float *a, const float *b, float *out) {
    for (size_t i = 0; i < n; i++) out[i] = a[i] + (b ? b[i] : 0);
    return n && a[0] < 0;
}
long first_byte(const unsigned char *bytes) { return bytes[0]; }
int length(const char *text) { return strlen(text); }
"""
ADD = "int add(size_t n, const float a[restrict n], const float *b, float *__restrict out);"


@pytest.fixture(scope="module")
def wrap(tmp_path_factory):
    source = tmp_path_factory.mktemp("c") / "theirs.c"
    source.write_text(SOURCE)
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC")).split()
    library = source.with_suffix(".so")
    subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", library], check=True)
    return functools.partial(CFunction, library)


def test_a_call_fills_its_output_and_inputs_may_overlap(wrap):
    data, out = np.float32([1, 2, 3]), np.zeros(3, np.float32)
    data.setflags(write=False)
    assert wrap(ADD)(3, data, data, out) is None
    assert out.tolist() == [2, 4, 6]
    wrap(ADD, nullable=["b"])(np.int64(3), data, None, out)
    assert out.tolist() == [1, 2, 3]


def test_each_bad_argument_is_refused_before_anything_is_written(wrap):
    add, good, out = wrap(ADD), np.ones(4, np.float32), np.zeros(8, np.float32)
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
    refusals = {
        "dtype is float64": (4, np.ones(4), good, out),
        "dtype is >f4": (4, good.astype(">f4"), good, out),
        "contiguous": (2, good, good[::2], out),
        "read-only": (4, good, good, np.frombuffer(bytes(16), np.float32)),
        "overlaps b": (4, good, out[3:7], out[:4]),
        "overlaps out": (4, out, good, out),
        "has 4 elements, but needs 5": (5, good, good, out),
        "from 0 up": (-1, good, good, out),
        "aligned": (4, unaligned, good, out),
        "nullable": (4, good, None, out),
        "not a NumPy array": (4, good, ophost.nd.ones(4), out),
        "takes 4 arguments": (4, good, good),
    }
    for message, arguments in refusals.items():
        with pytest.raises(ContractError, match=message):
            add(*arguments)
    with pytest.raises(ContractError, match="cannot take these"):
        wrap("int add(size_t, float *, float *, float *)")(-1, good, good, out)
    assert not out.any()


@pytest.mark.parametrize(
    ("parameter", "dtype"),
    [
        ("const unsigned char *x", np.uint8),
        ("signed char const x[]", np.int8),
        ("unsigned char[]", np.uint8),
        ("unsigned x[]", np.uintc),
        ("long *x /* a, b */", np.long),
        ("const unsigned long long[static 2]", np.ulonglong),
        ("size_t *const x", np.uintp),
        ("short x[][2]", np.short),
        ("_Bool *x", np.bool_),
        ("double _Complex *x", np.complex128),
        ("real x[1 * 2]", np.float64),
    ],
)
def test_each_spelling_of_an_element_type_takes_its_dtype_only(wrap, parameter, dtype):
    first_byte = wrap(f"typedef double real;\nextern long first_byte({parameter})")
    assert first_byte(np.full(32, 1, np.uint8).view(dtype)) == 1
    with pytest.raises(ContractError, match="dtype is float16"):
        first_byte(np.ones(16, np.float16))


def test_the_status_follows_the_librarys_convention(wrap):
    negative = np.float32([-1])
    with pytest.raises(DataError, match="add failed with status 1"):
        wrap(ADD)(1, negative, negative, np.empty_like(negative))
    assert wrap("int length(const char *text)", status=False)(b"four") == 4
    length = wrap("int length(const char *text)", success=range(1, 5))
    assert length(b"abc") == 3
    with pytest.raises(DataError, match="status 0"):
        length(b"")
    with pytest.raises(DataError, match="status 7"):
        wrap("long first_byte(const void *x)", status=True)(np.uint8([7]))


@pytest.mark.parametrize(
    ("prototype", "error", "message"),
    [
        ("length", ContractError, "expected the prototype"),
        ("int length(const char *, ...)", ContractError, "fixed parameters"),
        ("int length(text_t *x)", ContractError, "typedef"),
        ("int length(float **x)", ContractError, "does not point to numbers"),
        ("int length(float x[m + 1])", ContractError, "a bound"),
        ("int absent(float *x)", PluginError, "cannot load absent"),
    ],
)
def test_a_bad_prototype_is_named(wrap, prototype, error, message):
    with pytest.raises(error, match=message):
        wrap(prototype)(np.ones(1, np.float32))


def test_a_missing_library_is_named_when_first_called(tmp_path):
    function = CFunction(tmp_path / "nothing.so", "void f(void)")
    with pytest.raises(PluginError, match=r"nothing\.so"):
        function()
