"""Elementwise operators and reductions, against answers worked by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ophost
from ophost import autograd, nd
from support import gradient_of, listed, variable

NAN, INF = math.nan, math.inf
INTEGERS = ["uint8", "int8", "int32", "int64"]


def gradients_of(function, *values):
    arrays = [variable(each) for each in values]
    with autograd.record():
        result = function(*arrays)
    result.backward()
    return [listed(array.grad) for array in arrays]


@pytest.mark.parametrize(
    "name, x, y",
    [
        ("rsqrt", 4, 0.5),
        ("rcbrt", -8, -0.5),
        ("softsign", -3, -0.75),
        ("sigmoid", math.log(3), 0.75),
        ("sigmoid", -1000, 0),
        ("sigmoid", 1000, 1),
        ("erf", 0.5, math.erf(0.5)),
        ("erfinv", math.erf(0.5), 0.5),
        ("gamma", 5, 24),
        ("gammaln", -0.5, math.lgamma(-0.5)),
        ("log", 0, -INF),
        ("sqrt", -1, NAN),
        ("relu", NAN, NAN),
        ("sign", NAN, 0),
        ("logical_not", NAN, 0),
    ],
)
@pytest.mark.parametrize("dtype, tolerance", [("f2", 2e-3), ("f4", 1e-6), ("f8", 1e-14)])
def test_unary_values(name, x, y, dtype, tolerance):
    result = getattr(nd, name)(np.array([x], dtype))
    assert result.dtype == dtype
    assert_allclose(result, [y], rtol=tolerance)


@pytest.mark.parametrize("dtype", ophost.FLOATS)
def test_rounding_at_halves_and_just_short_of_them(dtype):
    short = np.nextafter(dtype.type(0.5), dtype.type(0))
    odd = 2 ** np.finfo(dtype).nmant + 1
    x = np.array([-2.5, -0.5, -short, short, 0.5, 1.5, 2.5, odd, INF], dtype)
    assert nd.round(x).tolist() == [-3, -1, 0, 0, 1, 2, 3, odd, INF]
    assert nd.rint(x).tolist() == [-3, -1, 0, 0, 0, 1, 2, odd, INF]


def test_large_integers_stay_exact():
    big = 2**62 + 1
    x = nd.array([big], dtype="int64")
    for same in (x + 0, x * 1.0, x / 1, abs(-x), x.round(), x.relu(), x.sum(), x.mean(), x**1):
        assert listed(same) == [big]
    assert listed(x - (big - 1)) == [1]
    assert listed(x == big - 1) == [0]
    assert listed(x.clip(0, big - 1)) == [big - 1]
    assert listed(nd.Custom(x, op_type="_minus_scalar", scalar=str(big))) == [0]


@pytest.mark.parametrize("dtype", INTEGERS[1:])
def test_integer_division_truncates_and_survives_zero(dtype):
    lowest = np.iinfo(dtype).min
    a = nd.array([7, -7, 7, -7, 7, lowest], dtype=dtype)
    b = nd.array([2, 2, -2, -2, 0, -1], dtype=dtype)
    assert listed(a / b) == [3, -3, -3, 3, 0, lowest]
    assert listed(a % b) == [1, 1, -1, -1, 0, 0]
    assert listed(-7 / b) == [-3, -3, 3, 3, 0, 7]
    assert listed(a / 0) == [0] * 6


def test_integers_to_negative_powers():
    x = nd.array([-2, -1, 0, 1, 2], dtype="int32")
    assert listed(x**-3) == [0, -1, 0, 1, 0]
    assert listed(x**-2) == [0, 1, 0, 1, 0]
    assert listed(2**x) == [0, 0, 1, 2, 4]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_with_a_fraction_are_truncated_afterwards(dtype):
    x = nd.array([1, 2, 9], dtype=dtype)
    assert (x * 0.5).dtype == np.dtype(dtype)
    assert listed(x * 0.5) == [0, 1, 4]
    assert listed(x / 0.5) == [2, 4, 18]
    assert listed(x**0.5) == [1, 1, 3]
    assert listed(x >= 1.5) == [0, 1, 1]
    assert listed(x.clip(1.5, 7.5)) == [1, 2, 7]


def test_a_number_that_the_dtype_cannot_hold():
    x = nd.array([0, 44, 200], dtype="uint8")
    assert listed(x == 300) == [0, 0, 0]
    assert listed(x > -1) == [1, 1, 1]
    assert listed(x + -1) == [255, 43, 199]
    assert listed(x / 300) == [0, 0, 0]
    assert listed(nd.minimum(x, 256)) == listed(x.clip(-5, 1e30)) == [0, 44, 200]


def test_float16_with_numbers():
    x = nd.array([0.1, 50000], dtype="float16")
    assert listed(x == 0.1) == [1, 0]
    assert listed(x / 1e5)[1] == pytest.approx(0.5, rel=1e-3)


def test_modulo_has_the_sign_of_the_divisor_and_is_zero_by_zero():
    assert listed(nd.array([5, -5, 5, 5]) % nd.array([3, 3, -3, 0])) == [2, 1, -1, 0]


def test_in_place_arithmetic_writes_through_views():
    x = nd.array([[4, 6], [8, 10]])
    row = x[1]
    row -= x[0]
    row **= 2
    x %= nd.array([3, 0])
    assert listed(x) == [[1, 0], [1, 0]]


def test_gradients_at_ties_and_corners():
    assert gradients_of(nd.maximum, [1, 2, NAN], [1, 3, 0]) == [[1, 0, 0], [0, 1, 0]]
    assert gradients_of(nd.minimum, [1, 4, NAN], [1, 3, 0]) == [[1, 0, 0], [0, 1, 0]]
    assert gradient_of(lambda x: nd.maximum(0, x), [-1, 0, 1]) == [0, 1, 1]
    assert gradient_of(abs, [-2, 0, NAN]) == [-1, 0, 0]
    assert_array_equal(gradient_of(nd.relu, [-1, 0, 2, NAN]), [0, 0, 1, NAN])
    assert gradient_of(lambda x: x.clip(0, 1), [-1, 0, 1, 2, NAN]) == [0, 1, 1, 0, 1]
    assert gradient_of(lambda x: nd.hard_sigmoid(x, 0.25), [-2, 0, 2]) == [0, 0.25, 0]
    assert gradient_of(nd.max, [3, 1, 3]) == [1, 0, 1]
    assert gradient_of(lambda x: x * (x > 1) + x.floor(), [0.5, 2.5]) == [0, 1]


def test_the_gradient_of_a_product_with_zeros():
    rows = [[2, 3, 4], [2, 0, 4], [0, 3, 0]]
    assert gradient_of(lambda x: x.prod(1), rows) == [[12, 8, 6], [0, 8, 0], [0, 0, 0]]


def test_nan_is_left_out_of_nansum_and_nanprod():
    assert gradient_of(nd.nansum, [2, NAN, 3]) == [1, 0, 1]
    assert gradient_of(nd.nanprod, [2, NAN, 3]) == [3, 0, 2]
    assert np.isnan(listed(nd.max(nd.array([2, NAN, 3]))))


@pytest.mark.parametrize("shape, axis", [((2**21, 2), 0), ((2, 2**21), 1), ((2**20, 2, 2), (0, 2))])
def test_float32_sums_stay_accurate_on_long_axes(shape, axis):
    x, tenth = nd.full(shape, 0.1), float(np.float32(0.1))
    assert_allclose(listed(x.sum(axis)), tenth * 2**21, rtol=1e-6)
    assert_allclose(listed(x.mean(axis)), tenth, rtol=1e-6)
    assert_allclose(listed(x.norm(axis=axis)), tenth * 2**10.5, rtol=1e-6)
    weight = np.ones(x.sum(axis, keepdims=True).shape)
    for stretch in (lambda w: w * x, lambda w: w.broadcast_like(x) * x):
        assert_allclose(gradient_of(stretch, weight), weight * tenth * 2**21, rtol=1e-6)


def test_narrow_dtypes_are_reduced_wide():
    assert listed(nd.ones((5000, 2), dtype="float16").sum(0)) == [5000, 5000]
    assert listed(nd.full(5000, 1000, dtype="float16").mean()) == [1000]
    assert listed(nd.array([200, 251], dtype="uint8").mean()) == [225]
    assert listed(nd.array([-3, -4], dtype="int8").mean()) == [-3]


@pytest.mark.parametrize("dtype, scale", [("f2", 100), ("f4", 1e30), ("f8", 1e300), ("f8", 1e-300)])
def test_norm_is_right_where_squares_are_out_of_range(dtype, scale):
    assert_allclose(nd.norm(np.array([3 * scale, -4 * scale], dtype)), [5 * scale], rtol=1e-6)


@pytest.mark.parametrize(
    "params, shape",
    [
        ({}, (1,)),
        ({"axis": ()}, (1,)),
        ({"exclude": True}, (1,)),
        ({"axis": "(0, -1)", "keepdims": "True"}, (1, 3, 1)),
        ({"axis": 1, "exclude": True}, (3,)),
        ({"axis": (0, 1, 2), "exclude": True}, (2, 3, 4)),
    ],
)
def test_shapes_of_reductions(params, shape):
    for reduce in (nd.sum, nd.mean, nd.prod, nd.max):
        assert reduce(nd.ones((2, 3, 4)), **params).shape == shape


def test_the_gradient_of_a_norm_does_not_depend_on_its_dtype():
    slopes = gradient_of(lambda x: x.norm(out_dtype="float16"), [6e4, 8e4])
    assert slopes == pytest.approx([0.6, 0.8])


def test_reductions_of_nothing():
    x = nd.zeros((0, 2))
    assert (listed(x.sum(0)), listed(x.prod(0)), listed(x.norm())) == ([0, 0], [1, 1], [0])
    assert np.isnan(listed(x.mean()))
    assert x.max(1).shape == (0,)
    with pytest.raises(ophost.ShapeError, match="should not be empty"):
        x.max(0)


def test_mixed_dtypes_are_refused():
    with pytest.raises(ophost.DTypeError, match="rhs should be float32"):
        nd.ones(2) + nd.ones(2, dtype="int32")


@pytest.mark.parametrize(
    "name, expected",
    [
        *((name, 7) for name in ("_Plus", "broadcast_plus", "ElementWiseSum", "_PlusScalar")),
        *((name, -1) for name in ("_sub", "_Minus", "broadcast_minus", "_MinusScalar")),
        *((name, 1) for name in ("_RMinusScalar", "_RModScalar", "_Not_Equal", "_LesserScalar")),
        *((name, 0) for name in ("_Greater_Equal", "_GreaterEqualScalar", "_Logical_Xor")),
        *((name, 5) for name in ("_Hypot", "_HypotScalar")),
        ("_Mul", 12),
        ("_Maximum", 4),
        ("_Power", 81),
        ("_RPowerScalar", 64),
    ],
)
def test_old_names_on_three_and_four(name, expected):
    function, three = getattr(nd, name), nd.array([3])
    result = function(three, scalar="4.0") if "Scalar" in name else function(three, three + 1)
    assert listed(result) == [expected]
