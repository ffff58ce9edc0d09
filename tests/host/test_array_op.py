"""ArrayOp, its typed parameters, and composite operators."""

import inspect
from typing import Annotated, Literal

import numpy as np
import pytest

import ophost
from ophost import ArrayOp, Param, autograd, nd, register
from support import gradient_of, listed, variable

pytestmark = pytest.mark.usefixtures("host")


def define(name, **members):
    return register(name)(type(name, (ArrayOp,), members))


class Typed(ArrayOp):
    n: Annotated[int, Param("A count.", min=1, max=9)] = 1
    rate: float = 0.5
    flag: bool = True
    mode: Literal["a", "b"] = "a"
    shape: tuple[int, ...] = ()
    pair: tuple[float, float] = (0, 1)
    begin: tuple[int | None, ...] = ()
    axis: int | tuple[int, ...] | None = 0
    dtype: np.dtype | None = None

    def forward(self, data):
        return data * self.n


@pytest.mark.parametrize(
    "name, given, parsed",
    [
        ("n", "8", 8),
        ("n", "8L", 8),
        ("n", np.int64(3), 3),
        ("n", 2.0, 2),
        ("n", None, 1),
        ("rate", "-inf", -np.inf),
        ("rate", 2, 2.0),
        ("flag", "False", False),
        ("flag", "0", False),
        ("shape", "(8L, 3L)", (8, 3)),
        ("shape", "[3,]", (3,)),
        ("shape", "()", ()),
        ("shape", 4, (4,)),
        ("pair", "(0.1, 1e3)", (0.1, 1000.0)),
        ("begin", "(None, 32, None)", (None, 32, None)),
        ("axis", "None", None),
        ("axis", "-1", -1),
        ("axis", [0, 1], (0, 1)),
        ("dtype", np.float16, np.dtype("float16")),
    ],
)
def test_parameters_are_parsed(name, given, parsed):
    found = getattr(Typed(**{name: given}), name)
    assert found == parsed and type(found) is type(parsed)
    assert Typed(**{name: given}).kwargs == {name: str(given)}


@pytest.mark.parametrize(
    "name, given",
    [
        ("n", 0),
        ("n", 1.5),
        ("n", True),
        ("n", "nan"),
        ("n", "1+1"),
        ("rate", "fast"),
        ("flag", 2),
        ("mode", "c"),
        ("shape", "(1,,2)"),
        ("shape", (2**70,)),
        ("pair", (1, 2, 3)),
        ("dtype", "complex64"),
        ("nn", 1),
    ],
)
def test_bad_parameters_are_refused_by_name(name, given):
    register("typed")(Typed)
    with pytest.raises(ophost.ParameterError, match=f"typed: .*{name}"):
        nd.typed(nd.ones(1), **{name: given})


def test_parameters_by_position_and_in_the_signature():
    register("typed")(Typed)
    assert listed(nd.typed(nd.ones(1), 3)) == [3]
    assert list(inspect.signature(nd.typed).parameters)[:3] == ["data", "n", "rate"]
    assert "n : int, default 1\n    A count." in nd.typed.__doc__


def test_it_is_frozen():
    with pytest.raises(ophost.ReadOnlyError, match="hidden_outputs"):
        Typed().n = 2


def test_a_run_time_field_changes_without_a_new_plan(host):
    @register("scale")
    class Scale(ArrayOp):
        by: Annotated[float, Param(min=0, runtime=True)] = 1.0

        def forward(self, data):
            return data * self.by

        def backward(self, grad):
            return grad * self.by

    assert gradient_of(lambda x: nd.scale(nd.scale(x, by=2), by=3.0), [1]) == [6]
    assert len(host._plans) == 1
    assert listed(nd.scale(nd.ones(1))) == [1]
    with pytest.raises(ophost.ParameterError, match="scale: by should be at least 0"):
        nd.scale(nd.ones(1), by=-1)


def test_optional_inputs():
    define(
        "affine",
        arguments=("data", "scale", "shift"),
        optional_arguments=("scale", "shift"),
        forward=lambda self, x, a, b: x * (1 if a is None else a) + (0 if b is None else b),
        backward=lambda self, g, data, scale: (g if scale is None else g * scale, g * data, g),
    )
    x, two = nd.array([5]), nd.array([2])
    results = [nd.affine(x), nd.affine(x, two), nd.affine(x, None, two), nd.affine(x, shift=two)]
    assert [listed(each) for each in results] == [[5], [10], [7], [7]]
    assert listed(nd.affine(x, scale=None, shift=two)) == [7]
    assert gradient_of(lambda b: nd.affine(x, shift=b), [2]) == [1]
    with pytest.raises(ophost.InputError, match="missing data"):
        nd.affine(scale=two)


def test_variadic_inputs():
    define(
        "product",
        arguments=("*factors",),
        forward=lambda self, *factors: np.prod(factors, axis=0),
        backward=lambda self, grad, factors, output: [grad * output / each for each in factors],
    )
    assert gradient_of(lambda x: nd.product(x, nd.array([5]), x), [2]) == [20]
    with pytest.raises(ophost.InputError, match="product"):
        nd.product()


def test_several_outputs_a_hidden_one_and_a_state():
    @register("parts")
    class Parts(ArrayOp):
        outputs, hidden_outputs = ("above", "below"), ("mask",)
        auxiliary_states = ("calls",)

        def forward(self, data, calls, *, call):
            calls += call.is_train
            mask = (data > 0).astype(data.dtype)
            return data * mask, data * (1 - mask), mask

        def backward(self, above, below, mask):
            return above * mask + below * (1 - mask)

    calls = nd.zeros(1)
    assert [listed(y) for y in nd.parts(nd.array([-1, 2]), calls)] == [[0, 2], [-1, 0]]
    assert gradient_of(lambda x: nd.parts(x, calls)[1], [-1, 2]) == [1, 0]
    assert listed(calls) == [1]


def test_a_data_dependent_shape():
    shape = lambda self, shapes: (shapes, [(None,)])  # noqa: E731
    define("positive", infer_shape=shape, forward=lambda self, data: data[data > 0])
    assert listed(nd.positive(nd.array([1, 0, 2]))) == [1, 2]


@pytest.mark.parametrize(
    "forward, complaint",
    [
        (lambda self, data: data[:1], r"inferred shape \(2,\), but is \(1,\)"),
        (lambda self, data: data.astype("float64"), "inferred dtype float32, but is float64"),
        (lambda self, data: None, "should be a NumPy array"),
        (lambda self, data: (data, data), "but gave 2 values"),
        (lambda self: None, "cannot take the 1 arrays"),
    ],
)
def test_results_are_checked(forward, complaint):
    define("wrong", forward=forward)
    with pytest.raises(ophost.ContractError, match=f"wrong: .*{complaint}"):
        nd.wrong(nd.ones(2))


@pytest.mark.parametrize(
    "backward, complaint",
    [
        (lambda self, grad: None, "gave None for data"),
        (lambda self, grad: grad[:1], "gradient of data"),
        (lambda self, grad, weight: grad, "needs 'weight'"),
    ],
)
def test_gradients_are_checked(backward, complaint):
    define("wrong", forward=lambda self, data: data + 1, backward=backward)
    with pytest.raises(ophost.ContractError, match=complaint):
        gradient_of(nd.wrong, [1, 2])


def test_results_share_memory_with_nothing_unless_declared_views():
    define("same", forward=lambda self, data: data)
    define("twice", outputs=("a", "b"), forward=lambda self, data: (data + 1,) * 2)
    define("state", auxiliary_states=("s",), forward=lambda self, data, s: s)
    define("view", returns_view=True, forward=lambda self, data: data[:])
    x = nd.ones(2)
    a, b = nd.twice(x)
    for result in (nd.same(x), nd.state(a, x), a):
        result[:] = 9
    assert listed(x) == [1, 1] and listed(b) == [2, 2]
    nd.view(x)[0] = 5
    assert listed(x) == [5, 1]


def test_numpy_inputs_are_not_copied_and_cannot_be_written():
    mine, seen = np.ones(3), []
    define("look", forward=lambda self, data: seen.append(data) or data + 1)
    nd.look(mine)
    assert np.shares_memory(seen[0], mine) and not seen[0].flags.writeable and mine.flags.writeable
    assert nd.look(np.arange(6.0).astype(">f8")[::-2]).tolist() == [6, 4, 2]


def test_out_that_overlaps_an_input_goes_through_a_temporary():
    def forward(self, data, *, call):
        out = call.output()
        for i in range(len(data)):
            out[i] = data[-1 - i]
        return out

    define("backwards", forward=forward, writes_everything=True)
    x, plain = nd.array([1, 2, 3]), np.zeros(3, np.float32)
    assert nd.backwards(x, out=x) is x and listed(x) == [3, 2, 1]
    assert nd.backwards(x, out=plain) is plain and plain.tolist() == [1, 2, 3]
    with pytest.raises(ophost.ShapeError, match="out should be"):
        nd.backwards(x, out=nd.zeros(2))
    with pytest.raises(ophost.DTypeError, match="out should be"):
        nd.backwards(x, out=nd.zeros(3, dtype="int32"))


def test_mixed_dtypes_and_contexts_are_refused():
    define("pair", arguments=("a", "b"), forward=lambda self, a, b: a + b)
    with pytest.raises(ophost.DTypeError, match="b should be float32, but is float64"):
        nd.pair(nd.ones(1), np.ones(1))
    with pytest.raises(ophost.DeviceError, match=r"cpu\(0\) and cpu\(1\)"):
        nd.pair(nd.ones(1), nd.ones(1, ophost.cpu(1)))


def test_the_random_stream_follows_the_seed():
    define("noise", forward=lambda self, data, *, call: call.rng.random(data.shape, data.dtype))
    draws = []
    for seed in (1, 1, 2):
        ophost.random.seed(seed)
        draws.append(listed(nd.noise(nd.ones(4))))
    assert draws[0] == draws[1] != draws[2]


def test_it_can_be_driven_as_a_classic_prop():
    prop = ophost.current_host().describe("quadratic").cls(a="1")
    op = prop.createOperator(ophost.cpu(), [[1]], [0])
    x, y, grad = nd.array([3]), nd.array([100]), nd.array([100])
    op.forward(True, ["write"], [x], [y], [])
    op.backward(["add"], [nd.ones(1)], [x], [y], [grad], [])
    assert listed(y) == [9] and listed(grad) == [106]
    assert prop.declareBackwardDependency([0], [1], [2]) == [0, 1]


class TestComposite:
    def test_shapes_and_gradient_follow(self, host):
        @ophost.composite
        def energy(data, weight, *, scale: float = 1.0):
            return (data * data * weight).sum(axis=1) * scale

        weight = nd.array([[1, 10]])
        assert listed(energy(nd.array([[1, 2]]), weight, scale="2")) == [82]
        assert gradient_of(lambda x: nd.energy(x, weight=weight), [[1, 2]]) == [[2, 40]]
        assert host.describe("energy").cls().inferShape([(5, 2), (1, 2)])[1] == [(5,)]

    def test_in_a_graph_its_inputs_keep_their_own_dtypes(self):
        pick = ophost.composite("pick_rows")(lambda data, rows: data.take(rows).astype("float16"))
        symbol = pick(ophost.sym.var("data"), ophost.sym.var("rows"))
        executor = symbol.simple_bind(None, type_dict={"rows": "int32"}, data=(2, 1), rows=(1,))
        (picked,) = executor.forward(data=np.array([[0.5], [1.5]]), rows=np.array([1]))
        assert listed(picked) == [[1.5]]
        assert symbol.infer_type(data="float32", rows="int32")[1] == [picked.dtype] == [np.float16]

    def test_it_binds_with_a_data_dependent_step_and_inference_draws_nothing(self):
        shape = lambda self, shapes: (shapes, [(None,)])  # noqa: E731
        define("positive", infer_shape=shape, forward=lambda self, data: data[data > 0])
        noisy = ophost.composite("noisy")(lambda x: nd.random.uniform(shape=1) * nd.positive(x))
        ophost.random.seed(0)
        executor = noisy(ophost.sym.var("x")).simple_bind(None, x=(3,))
        found = listed(executor.forward(x=np.array([1, 0, 1]))[0])
        ophost.random.seed(0)
        assert found == listed(nd.random.uniform(shape=1)) * 2

    def test_several_outputs_none_of_which_is_the_input(self):
        @ophost.composite("both", outputs=("same", "double"))
        def pair(data):
            return data, data * 2

        x = variable([1])
        with autograd.record():
            same, double = nd.both(x)
        autograd.backward([same, double])
        same[:] = 0
        assert listed(x.grad) == [3] and listed(x) == [1]

    def test_the_gradient_of_a_captured_array_is_not_lost_silently(self):
        weight = variable([2])
        captures = ophost.composite("captures")(lambda data: data * weight)
        with pytest.raises(ophost.GradientError, match="Make it an input"):
            gradient_of(captures, [1])
        with autograd.record(), pytest.raises(ophost.GradientError, match="Make it an input"):
            (captures(nd.ones(1)) + weight).backward()
