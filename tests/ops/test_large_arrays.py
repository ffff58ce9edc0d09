"""The kernels for large arrays, against the operators' own NumPy code and against NumPy."""

import itertools

import numpy as np
import pytest

import ophost
from ophost import autograd, instruction_set, instruction_sets, nd
from ophost_ops import bulk
from training_pass import assert_same_bits_on_any_threads, noise, train

EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, 2.0, 1e-42, -1e-42, 1e-20, 95.0, -95.0]
SIZE = bulk.LARGE + 37
EXACT = """negative abs relu softsign square reciprocal sqrt rsqrt broadcast_add elemwise_sub
    elemwise_mul broadcast_div _maximum broadcast_minimum add_n degrees radians sign rint
    logical_not _logical_and _logical_or _logical_xor _equal _not_equal _greater _lesser_equal
    _mod"""
ROUNDED = """log2 log10 cbrt rcbrt sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh
    arctanh erfinv gammaln _hypot _power"""
CALLS = [
    *((name, {}, 0) for name in EXACT.split()),
    *((name, {}, 6e-7) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid")),
    *((f"_{name}_scalar", {"scalar": 0.5}, 0) for name in ("plus", "rminus", "mul", "rdiv")),
    *((name, {}, 6e-7) for name in ROUNDED.split()),
    *(("_power_scalar", {"scalar": each}, 6e-7) for each in (-1, 0, 0.5, 1, 1.5, 2, 3)),
    ("_rpower_scalar", {"scalar": 2}, 6e-7),
    ("_rmod_scalar", {"scalar": -2}, 0),
    ("_logical_and_scalar", {"scalar": np.nan}, 0),
    ("_maximum_scalar", {"scalar": -0.0}, 0),
    ("_div_scalar", {"scalar": 0}, 0),
    ("clip", {"a_min": 0, "a_max": 2}, 0),
    ("clip", {"a_min": 1, "a_max": -1}, 0),
    ("hard_sigmoid", {"alpha": 0.25}, 0),
    ("smooth_l1", {"scalar": 2}, 0),
    ("Activation", {"act_type": "relu"}, 0),
    ("Activation", {"act_type": "softsign"}, 0),
    ("Activation", {"act_type": "softrelu"}, 6e-7),
]


@pytest.fixture(params=instruction_sets())
def variant(request):
    with instruction_set(request.param):
        yield


def operator(name):
    return lambda *inputs, **params: nd.Custom(*inputs, op_type=name, **params)


def by_own_code(monkeypatch, run):
    with monkeypatch.context() as patch, ophost.Host():
        patch.setattr(bulk, "LARGE", 2**62)
        return run()


def assert_identical(found, expected):
    for actual, desired in zip(found, expected, strict=True):
        np.testing.assert_array_equal(actual, desired, strict=True)
        if actual.dtype.kind == "f":
            assert (np.signbit(actual) == np.signbit(desired))[~np.isnan(actual)].all()


def with_edges(count, dtype):
    """Arrays that start with every combination of awkward numbers."""
    arrays = noise((count, SIZE), dtype) * 3
    corner = np.array([*itertools.product(EDGES, repeat=count)]).T
    arrays[:, : corner.shape[1]] = corner
    return arrays


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name, params, tolerance", CALLS, ids=str)
def test_elementwise_edges(name, params, tolerance, dtype, monkeypatch):
    *inputs, head = with_edges(len(ophost.current_host().describe(name).arguments) + 1, dtype)
    inputs *= 3 if name == "add_n" else 1
    expected = by_own_code(monkeypatch, lambda: train(operator(name), inputs, head, **params))
    for each in instruction_sets():
        with instruction_set(each):
            found = train(operator(name), inputs, head, **params)
        if not tolerance:
            assert_identical(found, expected)
            continue
        np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=3e-45)
        # 1 - y * y and the like cancel, so a gradient is as good as y is, not as its own size.
        np.testing.assert_allclose(found[1], expected[1], rtol=4 * tolerance, atol=8 * tolerance)
        assert (np.signbit(found[0]) == np.signbit(expected[0]))[expected[0] == 0].all()


def test_every_declared_elementwise_operator_has_programs():
    from ophost_ops.bulk.formula import Formula, Tree

    for kernel in bulk.tensor_kernels():
        if kernel.target.endswith("InBlocks"):
            found = ophost.current_host().describe(kernel.operator)
            prop = found.cls(**({"a_min": 0, "a_max": 1} if found.name == "clip" else {}))
            count = len(prop.list_arguments())
            fields = [name for name, field in prop.fields().items() if field.param.runtime]
            tree = Tree(prop, tuple(range(count)))
            formula = Formula(tree, [(3,)] * count, np.dtype(np.float64), fields)
            assert formula.program, found.name
            # The slope of gammaln is SciPy's digamma.
            assert formula.slopes or prop.non_differentiable or found.name == "gammaln", found.name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["Linear", "Logistic", "MAE"])
def test_regression_outputs(name, dtype, monkeypatch):
    data, label = with_edges(2, dtype).reshape(2, 5, -1)

    def run():
        return train(operator(f"{name}RegressionOutput"), [data, label], grad_scale=3)

    for found, expected in zip(run(), by_own_code(monkeypatch, run), strict=True):
        np.testing.assert_allclose(found, expected, rtol=6e-7, atol=1e-10)


@pytest.mark.parametrize("axis", [0, 1])
def test_sequence_mask(axis, monkeypatch):
    data = with_edges(1, np.float32).reshape(9, 15, 243)
    lengths = np.resize(np.float32([0, 3, 99, np.nan, 1]), data.shape[1 - axis])

    def run():
        return train(
            nd.SequenceMask, [data, lengths], use_sequence_length=True, value=-2, axis=axis
        )

    assert_identical(run(), by_own_code(monkeypatch, run))


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 17, 29, 31), (1, 17, 1, 1)],
        [(3, 67, 61, 3), (3,)],
        [(2, 33, 31, 21), (2, 1, 1, 21)],
        [(20001, 2), (20001, 1)],
        [(301, 1), (1, 129)],
        [(5, 1, 7, 1, 3), (1, 41, 1, 13, 3)],
        [(1,), (SIZE,)],
        [(9, 4096), (4096,)],
        [(1, SIZE), (SIZE,)],
    ],
    ids=str,
)
def test_broadcasts(shapes, variant):
    a, b = (np.round(noise(shape, np.float32) * 4) for shape in shapes)
    head = np.round(noise((a * b).shape, np.float32, seed=1))
    out, *grads = train(nd.broadcast_mul, [a, b], head)
    assert_identical([out], [a * b])
    for grad, own, other in zip(grads, (a, b), (b, a), strict=True):
        padded = (1,) * (out.ndim - own.ndim) + own.shape
        axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
        np.testing.assert_array_equal(grad, (head * other).sum(axes).reshape(own.shape))


def test_in_place_and_new_scalars():
    data = noise((SIZE,), np.float32)
    array = nd.array(data)
    for number in (2, -0.5, 3):
        array *= number
        array += array
        data = data * np.float32(number) * 2
    assert_identical([array.asnumpy()], [data])


def test_the_gradients_of_a_sum_do_not_share_writable_memory():
    a, b = nd.ones(SIZE), nd.ones(SIZE)
    a.attach_grad(), b.attach_grad()
    with autograd.record():
        out = (a + b) * 3
    out.backward()
    a.grad[:] = 0
    assert (b.grad.asnumpy() == 3).all()


REDUCED = [(5, 7, 31, 37), (2, 20011, 3), (11003, 4), (3, 70001), (130, 49, 9), (70, 3, 1100)]


@pytest.mark.parametrize("shape", REDUCED, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reductions_over_every_set_of_axes(shape, dtype, variant):
    data = np.round(noise(shape, dtype) * 99)
    data.flat[[5, -1, data.size // 2]] = np.inf, np.nan, -np.inf
    for count in range(1, len(shape) + 1):
        for axes, name in itertools.product(
            itertools.combinations(range(len(shape)), count), ("sum", "max", "min")
        ):
            with np.errstate(invalid="ignore"):
                expected = getattr(data, name)(axes, keepdims=True)
            np.testing.assert_array_equal(getattr(nd, name)(data, axes, keepdims=True), expected)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axis", [(), (0, 2), (1,), (3,)])
def test_gradients_of_reductions(name, axis, monkeypatch):
    data = np.round(noise((41, 30, 29, 1), np.float32) * 2)

    def run():
        return train(getattr(nd, name), [data], axis=axis)

    assert_identical(run(), by_own_code(monkeypatch, run))


def test_long_sums_keep_their_digits():
    data = np.full((2**20, 2), 0.1, np.float32)
    assert nd.mean(data, axis=0).tolist() == [data[0, 0]] * 2
    assert nd.sum(data)[0] == data[0, 0] * 2**21


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize("shape", [(2, 3, 83, 67), (5, 2, 1031, 4), (33, 1, 65, 19)], ids=str)
def test_every_permutation(shape, dtype, variant):
    data = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    for order in itertools.permutations(range(4)):
        moved = nd.transpose(data, order)
        assert np.array_equal(moved, data.transpose(order))
        assert np.array_equal(nd.transpose(moved, tuple(np.argsort(order))), data)


MOVES = [
    ("Concat", [(3, 700, n) for n in (1, 2, 0, 3, 5, 9, 17, 40, 4, 1)], {"dim": 2}),
    ("Concat", [(2, n, 1001) for n in (5, 1, 14)], {}),
    ("Concat", [(n, 301) for n in (70, 0, 51)], {"dim": 0}),
    ("stack", [(101, 131)] * 3, {"axis": -1}),
    ("stack", [(101, 131)] * 3, {"axis": 0}),
    ("depth_to_space", [(2, 12, 41, 43)], {"block_size": 2}),
    ("space_to_depth", [(2, 3, 84, 90)], {"block_size": 3}),
    ("broadcast_to", [(3, 1, 201, 1)], {"shape": (3, 29, 201, 2)}),
    ("tile", [(7, 3)], {"reps": (41, 43)}),
    ("repeat", [(101, 131)], {"repeats": 3, "axis": 1}),
    ("repeat", [(101, 131)], {"repeats": 9}),
    ("slice", [(9, 201, 203)], {"begin": (7, 1, None), "end": (0, 199, None), "step": (-1, 2, -3)}),
    ("slice_axis", [(20000, 5)], {"axis": 1, "begin": 1, "end": 4}),
    ("reverse", [(201, 203)], {"axis": (0, 1)}),
    ("Reshape", [(201, 203)], {"shape": (-1, 67)}),
    ("_copy", [(SIZE,)], {}),
]


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
@pytest.mark.parametrize("name, shapes, params", MOVES, ids=str)
def test_movements(name, shapes, params, dtype, monkeypatch):
    inputs = [np.round(noise(each, seed=i) * 9).astype(dtype) for i, each in enumerate(shapes)]
    head = np.round(noise(operator(name)(*inputs, **params).shape) * 2) + 0

    def run():
        return train(operator(name), inputs, head, **params)

    assert_identical(run(), by_own_code(monkeypatch, run))


@pytest.mark.parametrize("axis, count", [(0, 2), (1, 11), (2, 3), (2, 12)])
def test_split_and_its_gradient(axis, count):
    data = noise((2, 1397, 12), np.float32)
    assert_identical(nd.split(data, count, axis), np.split(data, count, axis))
    found = train(lambda x: nd.concat(*nd.split(x, count, axis), dim=axis), [data], data * 2)
    assert_identical(found, [data, data * 2])


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int8", "int32", "int64", "bool"])
def test_casts(dtype, variant):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = (exact.view(np.uint32) + np.uint32([[0], [0xFFF], [0x1000], [0x1001]])).view("f4")
        data = np.concatenate([*ties, exact / 2, exact * 1.5, exact * 99])
        data = data if dtype.startswith("float") else data[np.isfinite(data)]
        expected = data.astype(np.int32 if dtype.endswith("int8") else dtype).astype(dtype)
        found = [nd.cast(data, dtype), nd.cast(expected, "float32")]
        assert_identical(found, [expected, expected.astype(np.float32)])


def test_threads_do_not_change_the_bits():
    data, bias = noise((9, 17, 41, 43), np.float32), noise((17, 1, 1), np.float32)

    def layers(x, b):
        return nd.mean(nd.tanh(nd.broadcast_mul(x, b)), axis=(0, 2)) + nd.sum(x)

    assert_same_bits_on_any_threads(lambda: train(layers, [data, bias]))


def test_another_kernel_of_the_same_priority_wins():
    with ophost.Host() as host:
        host.register(ophost.Kernel("relu", lambda op, data: data * 0 + 7))
        assert (nd.relu(np.ones(SIZE, np.float32)) == 7).all()
