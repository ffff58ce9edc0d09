"""The pass that fuses elementwise operators changes no answer."""

import json
import math

import numpy as np
import pytest

import ophost
from ophost import nd, sym
from ophost_ops.bulk.fusion import fuse_elementwise
from ophost_ops.tensor.arithmetic import BINARY as BINARY_ROWS
from ophost_ops.tensor.unary import UNARY as UNARY_ROWS
from support import classic, run_python, square_backward, square_forward
from training_pass import assert_all_close, noise

SHAPE = (3, 5, 7, 11)
SHAPES = {"a": SHAPE, "b": SHAPE, "c": (5, 1, 1), "d": (3, 1, 1, 11), "e": (1,)}


def blend(x, y, *, share: float = 0.5, times: int = 1, negated: bool = False):
    return (-1 if negated else 1) * times * (share * x + math.tanh(y))


def by_x(share, times, negated):
    return (-1 if negated else 1) * times * share


def by_y(y, times, negated):
    return (-1 if negated else 1) * times * (1 - math.tanh(y) ** 2)


@pytest.fixture(scope="module")
def shared_host():
    with ophost.Host() as host:
        ophost.elementwise(derivative=(by_x, by_y))(blend)
        classic("classic_square", square_forward, square_backward)
    return host


@pytest.fixture
def host(shared_host):
    with shared_host:
        yield shared_host
    shared_host.passes = True


UNARY = [
    *(sym.relu, sym.sigmoid, sym.tanh, sym.abs, sym.negative, sym.softsign, sym.sin, sym.sign),
    lambda x: sym.Activation(x, act_type="softrelu"),
    lambda x: sym.clip(x, -1, 1.5),
    lambda x: sym.hard_sigmoid(x),
    lambda x: sym.tanh(x) ** 3,
    lambda x: x * 0.75,
    lambda x: 1 - x,
    lambda x: x / 3,
    lambda x: x > 0.3125,
    lambda x: x + x,
    lambda x: sym.add_n(x, sym.square(sym.softsign(x)), x),
    lambda x: sym.BlockGrad(x),
    lambda x: sym.Custom(sym.softsign(x), op_type="classic_square"),
]
BINARY = [
    *(sym.broadcast_add, sym.broadcast_sub, sym.broadcast_mul, sym.broadcast_maximum),
    lambda x, y: sym.broadcast_div(x, sym.abs(y) + 1),
    lambda x, y: sym.Custom(x, y, op_type="blend", share=0.25, times=2, negated=True),
]


def random_graph(rng, binary):
    values = [sym.Variable(name) for name in SHAPES]

    def pick():
        return values[-1] if rng.random() < 0.5 else values[rng.integers(len(values))]

    for _ in range(rng.integers(4, 40)):
        if rng.random() < 0.4:
            values.append(binary[rng.integers(len(binary))](pick(), pick()))
        else:
            values.append(UNARY[rng.integers(len(UNARY))](pick()))
    return sym.Group([values[-1], *(pick() for _ in range(rng.integers(3)))])


def results(symbol, arrays, requests):
    arrays = {name: nd.array(arrays[name], dtype=arrays[name].dtype) for name in requests}
    grads = {name: nd.ones_like(array) for name, array in arrays.items()}
    executor = symbol.bind(ophost.cpu(), arrays, grads, requests)
    found = [*executor.forward(), *executor.forward(is_train=True)]
    heads = [noise(each.shape, each.dtype, 7) for each in executor.outputs]
    executor.backward([nd.array(head, dtype=head.dtype) for head in heads])
    return [each.asnumpy() for each in (*found, *grads.values(), *arrays.values())]


def fused_operators(symbol, is_train=False):
    nodes = json.loads(fuse_elementwise(symbol, is_train).tojson())["nodes"]
    return [node["op"] for node in nodes if node["op"] != "null"]


def typed(name, dtype="float32"):
    return sym.Variable(name, dtype=dtype)


@pytest.mark.parametrize("seed", range(60))
def test_passes_on_equal_passes_off(seed, host):
    rng, dtype = np.random.default_rng(seed), np.float32 if seed % 4 else np.float64
    symbol = random_graph(rng, BINARY if seed % 4 else BINARY[:-1])
    arrays = {name: noise(shape, dtype, ord(name)) for name, shape in SHAPES.items()}
    requests = {name: str(rng.choice(["write", "add", "null"])) for name in symbol.list_arguments()}
    found = results(symbol, arrays, requests)
    host.passes = False
    assert_all_close(found, results(symbol, arrays, requests), 2e-5 if seed % 4 else 1e-13)


def every_operator():
    yield from ((row.name, 1, {}) for row in UNARY_ROWS)
    for row in BINARY_ROWS:
        yield from ((names.split()[0], 2, {}) for names in (row.broadcast, row.same_shape))
        for names in filter(None, (row.scalar, row.reflected)):
            for number in (2, np.float32(0.1), -np.inf, np.nan):
                yield names.split()[0], 1, {"scalar": number}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_operator_of_the_tables_is_fused_rightly_or_not_at_all(dtype, host):
    arrays = {"a": noise((3, 13), dtype), "b": np.round(noise((3, 13), dtype, 1))}
    for name, count, params in every_operator():
        inputs = [sym.Variable("a") * 2, -sym.Variable("b")][:count]
        symbol = sym.Custom(*inputs, op_type=name, **params) + 1
        requests, both = dict.fromkeys(symbol.list_arguments(), "write"), []
        for host.passes in (True, False):
            both.append(results(symbol, arrays, requests))
        tolerance = 10 * np.finfo(dtype).eps
        for found, expected in zip(*both, strict=True):
            np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=name)


def test_empty_arrays(host):
    symbol = sym.broadcast_mul(sym.Variable("a") + 1, sym.exp(sym.Variable("b")))
    arrays = {"a": np.ones((0, 3), np.float32), "b": np.ones(3, np.float32)}
    out, _, d_a, d_b, *_ = results(symbol, arrays, {"a": "write", "b": "write"})
    assert out.shape == d_a.shape == (0, 3) and d_b.tolist() == [0, 0, 0]


def test_a_tree_with_an_authors_operator_is_one_node(host):
    x, y = typed("x"), typed("y")
    net = sym.relu(sym.Custom((x - 1) * 2, sym.exp(y), op_type="blend") + x)
    assert fused_operators(net) == fused_operators(net, True) == ["_fused_elementwise"]
    a, b = noise((70, 1001), np.float32), noise((70, 1), np.float32)
    (found,) = net.eval(x=nd.array(a), y=nd.array(b))
    assert_all_close([found.asnumpy()], [np.maximum(a - 1 + np.tanh(np.exp(b)) + a, 0)], 1e-6)


def test_what_is_left_alone(host):
    x = typed("x")
    shared = x + 1
    assert fused_operators(sym.Group([shared, shared * 2])) == ["_plus_scalar", "_mul_scalar"]
    assert fused_operators(typed("n", "int32") / 2 * 2) == ["_div_scalar", "_mul_scalar"]
    assert fused_operators(typed("fc_weight") / 2 * 2) == ["_div_scalar", "_mul_scalar"]
    assert fused_operators(sym.sin(x * 2)) == ["_mul_scalar", "sin"]


def test_another_kernel_still_runs():
    with ophost.Host() as host:
        host.register(ophost.Kernel("relu", lambda op, data: data * 0 + 7))
        (found,) = (sym.relu(sym.Variable("x") * 2) + 1).eval(x=nd.ones(1))
    assert found.asscalar() == 8


def test_long_chains_and_many_inputs_are_cut(host):
    names = [f"x{index}" for index in range(50)]
    net = sum((typed(name) * 2 for name in names[1:]), typed(names[0]))
    assert set(fused_operators(net)) == {"_fused_elementwise"}
    assert net.eval(**dict.fromkeys(names, nd.ones(1)))[0].asscalar() == 99


def test_backward_of_a_residual_block_keeps_only_the_output(host):
    fused = fuse_elementwise(sym.relu(typed("x") + typed("y")), True)
    assert fused.node.prop.backward_needs == ["output"]


def test_open_extents_are_still_inferred(host):
    net = sym.broadcast_mul(sym.zeros((0, 3)) + sym.Variable("x") * 2, sym.Variable("y")) + 1
    assert net.eval(x=nd.ones((2, 3)), y=nd.ones(3))[0].asnumpy().tolist() == [[3] * 3] * 2


def test_a_wrong_shape_is_told_of_the_node_as_written(host):
    net = sym.broadcast_add(sym.elemwise_add(typed("x"), typed("y"), name="plain"), typed("x"))
    with pytest.raises(ophost.ShapeError, match="plain"):
        net.eval(x=nd.ones((2, 3)), y=nd.ones((1, 3)))


def test_an_authors_exception_and_a_missing_derivative_keep_their_errors():
    with ophost.Host():

        @ophost.elementwise
        def positive(x):
            if x < 0:
                raise KeyError("negative")
            return x

        net = positive(typed("x") - 1) * 2
        assert fused_operators(net) == ["_fused_elementwise"]
        assert "_fused_elementwise" not in fused_operators(net, True)
        assert net.eval(x=nd.array([4]))[0].asscalar() == 6
        with pytest.raises(KeyError, match="negative"):
            net.eval(x=nd.array([0]))


def test_built_in_operators_need_no_compiler():
    code = """
        import sys
        from ophost import nd, sym
        net = sym.softmax(sym.relu((sym.Variable("x") - 127.5) * 0.0078))
        print(nd.sum(net.eval(x=nd.ones((64, 1024)))[0]).asscalar(), "numba" in sys.modules)
    """
    assert run_python(code) == "64.0 False"
