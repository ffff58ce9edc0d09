"""The softmax family, against its definition in float64."""

import numpy as np
import pytest

from ophost import ParameterError, instruction_set, instruction_sets, nd
from training_pass import assert_all_close, assert_same_bits_on_any_threads, noise, train

LAYOUTS = [
    ((1,), 0),
    ((700, 7), -1),
    ((9, 1001), 1),
    ((2, 4099), 1),
    ((3, 37, 1), 1),
    ((300, 5, 3), 1),
    ((2, 21, 13, 33), 1),
    ((130, 67), 0),
]


def definition(data, head, axis, scale=1.0, log=False):
    x, g = data.astype(float) * scale, head.astype(float)
    logs = x - np.log(np.exp(x).sum(axis, keepdims=True))
    y = np.exp(logs)
    if log:
        return logs, (g - y * g.sum(axis, keepdims=True)) * scale
    return y, y * (g - (g * y).sum(axis, keepdims=True)) * scale


@pytest.mark.parametrize("shape, axis", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize(
    "name, temperature, scale",
    [("softmax", None, 1), ("log_softmax", 2, 0.5), ("softmin", 1, -1), ("log_softmax", -1, -1)],
)
def test_values_and_gradients(shape, axis, dtype, tolerance, name, temperature, scale):
    data, head = noise(shape, dtype) * 3, noise(shape, dtype, seed=1)
    found = train(getattr(nd, name), [data], head, axis=axis, temperature=temperature)
    assert_all_close(found, definition(data, head, axis, scale, name == "log_softmax"), tolerance)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_extreme_values(dtype, axis):
    inf, nan = np.inf, np.nan
    rows = [[6e4, -6e4], [-6e4, -5e4], [-inf, 0], [0, -0.0], [-inf, -inf], [inf, 0], [0, nan]]
    expected = np.array([[1, 0], [0, 1], [0, 1], [0.5, 0.5], *[[nan, nan]] * 3])
    data = np.moveaxis(np.array(rows, dtype), 1, axis)
    for found in (nd.softmax(data, axis=axis), nd.softmin(-data, axis=axis)):
        np.testing.assert_array_equal(np.moveaxis(found, axis, 1), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_what_lies_beyond_the_length_has_no_effect(axis):
    lengths, data, head = np.array([0, 1, 33, 40, 99, -1]), noise((6, 40)), noise((6, 40), seed=1)
    expected = np.zeros((2, 6, 40))
    for row, count in enumerate(lengths.clip(0)):
        data[row, count:], head[row, count:] = np.nan, np.inf
        if count:
            expected[:, row, :count] = definition(data[row, :count], head[row, :count], 0)
    data, head = np.moveaxis(data, 1, axis), np.moveaxis(head, 1, axis)
    found = train(nd.softmax, [data, lengths], head, axis=axis, use_length=True)[:2]
    assert_all_close(found, np.moveaxis(expected, 2, axis + 1), 1e-13)


@pytest.mark.parametrize("given", ["float16", "float32", "float64"])
@pytest.mark.parametrize("wanted", ["float16", "float32", "float64"])
def test_dtype_sets_the_output_alone(given, wanted):
    data, head = noise((3, 5), given), noise((3, 5), np.float16, seed=1)
    out, grad = train(nd.softmax, [data], head, dtype=wanted)
    assert (out.dtype, grad.dtype) == (wanted, given)
    tolerance = 4 * max(np.finfo(given).eps, np.finfo(wanted).eps)
    assert_all_close([out, grad], definition(data, head, 1), tolerance)


@pytest.mark.parametrize(
    "params", [{"use_length": True}, {"dtype": "int32"}, {"temperature": "nan"}]
)
def test_log_softmax_refuses(params):
    with pytest.raises(ParameterError):
        nd.log_softmax(nd.ones(3), **params)


def test_softmax_activation_modes():
    data, head = noise((2, 3, 4)), noise((2, 3, 4), seed=1)
    by_channel = train(nd.SoftmaxActivation, [data], head, mode="channel")
    assert_all_close(by_channel, definition(data, head, 1), 1e-13)
    by_instance = train(nd.SoftmaxActivation, [data], head)
    assert_all_close(by_instance, definition(data, head, (1, 2)), 1e-13)


@pytest.mark.parametrize("axis", [0, 1])
def test_threads_do_not_change_the_bits(axis):
    data = noise((150, 333), np.float32)
    assert_same_bits_on_any_threads(lambda: train(nd.softmax, [data], axis=axis))


@pytest.mark.parametrize("variant", instruction_sets())
def test_every_count_of_classes_on_each_instruction_set(variant):
    shapes = [(37, classes) for classes in (*range(1, 23), 65, 95, 96, 97, 127, 2049, 2056)]
    for shape in [*shapes, (2, 1100, 3), (3, 70, 41)]:
        data, head = noise(shape, np.float32) * 3, noise(shape, np.float32, seed=1)
        with instruction_set(variant):
            found = train(nd.softmax, [data], head, axis=1)
        assert_all_close(found, definition(data, head, 1), 2e-6)


@pytest.mark.parametrize("classes", [2, 101])
def test_small_probabilities_keep_their_digits_down_to_subnormals(classes):
    data = np.full((4000, classes), -np.inf, np.float32)
    data[:, 0], data[:, -1] = 0, np.linspace(-110, -20, 4000)
    for rows in (data, np.maximum(data, data[:, -1:])):
        expected = np.exp(rows[:, -1].astype(float))
        expected /= np.exp(rows.astype(float)).sum(1)
        np.testing.assert_allclose(nd.softmax(rows)[:, -1], expected, rtol=3e-7, atol=2e-45)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_number_anywhere_in_a_long_row_spoils_that_row_alone(bad):
    data = noise((102, 101), np.float32)
    np.fill_diagonal(data, bad)
    found = nd.softmax(data)
    assert np.isnan(found[:101]).all() and np.isfinite(found[101]).all()
