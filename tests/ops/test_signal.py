import numpy as np
import pytest

import ophost
from ophost import autograd, nd

FLOATS = [np.float32, np.float64]
# Every short length, each radix alone and mixed, blocks beyond L1, and lengths left to SciPy.
LENGTHS = [*range(1, 41), 49, 64, 121, 127, 128, 131, 254, 262, 360, 1000, 1023, 1024, 2048, 16384]
LENGTHS += [127 * 127, 16385, 20000]


def spectrum_of(signal):
    return np.fft.fft(signal.astype(np.float64)).view(np.float64)


def signal_of(spectrum):
    return np.fft.ifft(spectrum.astype(np.float64).view(np.complex128), norm="forward").real


def assert_close(found, expected):
    bound = 12 * np.finfo(found.dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound)


def with_gradient(operator, data, head, *others, **params):
    x = nd.array(data, dtype=data.dtype)
    x.attach_grad()
    with autograd.record():
        out = operator(x, *(nd.array(other, dtype=other.dtype) for other in others), **params)
    out.backward(nd.array(head, dtype=data.dtype))
    return out.asnumpy(), x.grad.asnumpy()


@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize("dtype", FLOATS)
def test_transforms_match_numpy(dtype, variant):
    rng = np.random.default_rng(0)
    with ophost.instruction_set(variant):
        for length in LENGTHS:
            rows = 19 if length < 2000 else 3
            signal = rng.normal(size=(rows, length)).astype(dtype)
            spectrum = rng.normal(size=(rows, 2 * length)).astype(dtype)
            assert_close(nd.contrib.fft(signal), spectrum_of(signal))
            assert_close(nd.contrib.ifft(spectrum), signal_of(spectrum))


@pytest.mark.parametrize("length", [12, 15, 131])
def test_each_transform_is_the_gradient_of_the_other(length):
    rng = np.random.default_rng(1)
    signal, spectrum = rng.normal(size=(2, 3, 4, length)), rng.normal(size=(2, 3, 4, 2 * length))
    assert_close(with_gradient(nd.contrib.fft, signal, spectrum)[1], signal_of(spectrum))
    assert_close(with_gradient(nd.contrib.ifft, spectrum, signal)[1], spectrum_of(signal))


@pytest.mark.parametrize("operator", ["fft", "ifft"])
@pytest.mark.parametrize("width", [30, 64, 262])
def test_a_row_is_transformed_the_same_whatever_its_neighbours(operator, width):
    transform = getattr(nd.contrib, operator)
    data = np.random.default_rng(2).normal(size=(21, width)).astype(np.float32)
    data[4], data[6] = np.nan, 1e30
    np.testing.assert_array_equal(transform(data)[5:6], transform(data[5:6]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("index_type", [np.float16, np.float32, np.uint8, np.int64])
def test_count_sketch_is_a_product_with_a_sparse_matrix(dtype, index_type):
    rng = np.random.default_rng(3)
    data, head = rng.normal(size=(2, 3, 5, 37)).astype(dtype), rng.normal(size=(2, 3, 5, 11))
    h, s = rng.integers(11, size=(1, 37)), rng.choice([-1, 1], size=(1, 37))
    matrix = np.eye(11)[h[0]] * s.T
    out, grad = with_gradient(
        nd.contrib.count_sketch, data, head, h.astype(index_type), s, out_dim=11
    )
    assert_close(out, data @ matrix)
    assert_close(grad, head @ matrix.T)


@pytest.mark.parametrize("bucket", [-1, 3, 2.0**40, np.nan, np.inf])
def test_count_sketch_names_a_bucket_out_of_range(bucket):
    with pytest.raises(ophost.BoundsError, match=r"h\[0, 1\] is"):
        nd.contrib.count_sketch(
            np.ones((4, 2)), np.array([[0, bucket]]), np.ones((1, 2)), out_dim=3
        )


def test_the_sketch_of_empty_rows_is_zero():
    out = nd.contrib.count_sketch(np.ones((2, 0)), np.ones((1, 0)), np.ones((1, 0)), out_dim=3)
    assert out.tolist() == [[0, 0, 0]] * 2


def test_div_sqrt_dim_and_its_gradient():
    data = np.arange(3 * 9000 * 4, dtype=np.float32).reshape(3, 9000, 4)
    out, grad = with_gradient(nd.contrib.div_sqrt_dim, data, 3 * data)
    np.testing.assert_array_equal(out, data / 2)
    np.testing.assert_array_equal(grad, data * 1.5)


def test_div_sqrt_dim_truncates_integers():
    assert nd.contrib.div_sqrt_dim(np.int32([[4, 8, 9, -7]])).tolist() == [[2, 4, 4, -3]]


def test_results_do_not_depend_on_the_number_of_threads():
    rng = np.random.default_rng(4)
    data, head = (rng.normal(size=(301, width)).astype(np.float32) for width in (240, 480))
    h, s = rng.integers(480, size=(1, 240)), rng.normal(size=(1, 240))
    before, results = ophost.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            arrays = [
                *with_gradient(nd.contrib.fft, data, head),
                *with_gradient(nd.contrib.count_sketch, data, head, h, s, out_dim=480),
                *with_gradient(nd.contrib.div_sqrt_dim, data, data),
            ]
            results.append(np.hstack(arrays).tobytes())
    finally:
        ophost.set_num_threads(before)
    assert len(set(results)) == 1
