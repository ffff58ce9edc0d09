"""Small cases, with answers worked by hand, that other hosts and libraries get wrong."""

from pathlib import Path

import numpy as np
import pytest

import ophost
from ophost import autograd, nd
from support import classic, listed, run_python, square_backward, square_forward, variable

floats = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])


@pytest.mark.parametrize("number", [2**24 + 1, -(2**24) - 1, 2**53 + 1])
def test_an_integer_that_float32_would_change_is_refused(number):
    for source in ([number], np.array([number])):
        with pytest.raises(ophost.OphostError, match="float32"):
            nd.array(source)
        assert nd.array(source, dtype="int64").asscalar() == number
    assert nd.array(np.array([0.1])).dtype is np.float32


@floats
@pytest.mark.parametrize("grad_req, expected", [("write", 6), ("add", 12)])
def test_each_request_holds_for_each_dtype(host, dtype, grad_req, expected):
    classic("sq", square_forward, square_backward)
    x = variable([3], grad_req, dtype)
    for _ in range(2):
        with autograd.record():
            y = nd.sq(x)
        y.backward()
    assert listed(x.grad) == [expected] and x.grad.dtype == x.dtype


@floats
@pytest.mark.parametrize("background, expected", [(0, [0, 0.625]), (1, [1, 0.25]), (2, [1, 0.625])])
def test_any_class_may_be_the_background(dtype, background, expected):
    scores = np.array([[[0.125], [0.625], [0.25]]], dtype)
    anchors = np.array([[[0, 0, 1, 1]]], dtype)
    found = nd.contrib.MultiBoxDetection(
        scores, np.zeros((1, 4), dtype), anchors, background_id=background
    )
    assert found[0, 0, :2].tolist() == expected


@floats
@pytest.mark.parametrize("name", ["im2col", "Pooling"])
@pytest.mark.parametrize("kernel", [(5, 1), (1, 5)])
def test_a_window_larger_than_the_input_is_refused(dtype, name, kernel):
    with pytest.raises(ophost.ShapeError, match="does not fit"):
        getattr(nd, name)(np.ones((1, 1, 4, 4), dtype), kernel=kernel)


@pytest.mark.parametrize("match", [2, 2**31, 1e30, np.inf, np.nan])
def test_encoding_never_reads_past_the_references(match):
    boxes = np.float32([[[0, 0, 1, 1]] * 2])
    with pytest.raises(ophost.OphostError):
        nd.contrib.box_encode(
            np.float32([[1, 1]]), np.float32([[0, match]]), boxes, boxes, *np.ones((2, 4), "f4")
        )


def test_a_script_that_ends_just_after_a_slow_operator_exits():
    script = """
        import time
        from ophost import nd
        from support import classic

        classic("slow", lambda *args: time.sleep(0.3))
        nd.slow(nd.ones(1))
        print("called")
    """
    assert run_python(script, cwd=Path(__file__).parent.parent) == "called"
