"""`@elementwise`: values, gradients, the machine code, the cache and the refusals."""

import math
import platform
import re
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import ophost
from ophost import Param, autograd, elementwise, nd, sym
from ophost.runtime.broadcast import gather, layout_of
from ophost.testing import check_op
from support import run_python

pytestmark = pytest.mark.usefixtures("host")
SCALE = math.sqrt(2 / math.pi)


def gelu(x):
    return 0.5 * x * (1 + math.tanh(SCALE * (x + 0.044715 * x**3)))


def sigmoid(x, *, gain=1.5):
    return 1 / (1 + np.exp(-gain * x))


def mixture(x, *, alpha: float = 0.5, twice: bool = False, shift: int = 1):
    if x > 2:
        y = math.log1p(x) + math.sqrt(x) * math.erf(x / math.sqrt(2))
    elif -1 < x <= 2 and not twice:
        y = max(x, 0) * sigmoid(x) + math.pow(x, 3.0)
    else:
        y = alpha * np.expm1(np.clip(x, -3, 3)) + np.where(x < -2, 0, np.log(abs(x) + 1))
    return (2 * y if twice else y) + shift * float(x > 0)


@pytest.mark.parametrize("function", [gelu, mixture])
def test_float32_is_computed_in_float32_vectors_with_no_test_for_overlap(function, monkeypatch):
    monkeypatch.setattr("ophost.runtime.formula_loop.cache_beside", lambda *_: None)
    op = elementwise(function)
    x = np.linspace(-6, 6, 20_003, dtype=np.float32)
    expected = [function(value) for value in x.tolist()]
    data = nd.array(x)
    op(data, out=data)
    np.testing.assert_allclose(data.asnumpy(), expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(op(x), data.asnumpy())

    dispatcher = op.prop._value.loop(x.dtype).dispatcher
    (signature,) = dispatcher.signatures
    code = dispatcher.inspect_llvm(signature)
    loops = [part for part in code.split("\ndefine ") if "llvm.access.group" in part]
    assert loops
    for loop in loops:
        assert re.search(r"store <\d+ x float>.*llvm.access.group", loop)
        assert not re.search(r"\bdouble\b|memcheck|@(llvm\.)?(exp|log|tanh|erf|pow)", loop)
    packed = r"divps" if platform.machine() == "x86_64" else r"fdiv(\.4s|\s+v\d+\.4s)"
    assert re.search(packed, dispatcher.inspect_asm(signature))


def test_float64_is_exact_and_float16_is_widened():
    def swish(x):
        return x / (1 + math.exp(-1.1 * x))

    op, x = elementwise(swish), np.linspace(-9, 9, 101)
    assert op(x).tolist() == [swish(value) for value in x.tolist()]
    half = x.astype(np.float16)
    assert op(half).tobytes() == op(half.astype(np.float32)).astype(np.float16).tobytes()
    with pytest.raises(ophost.DTypeError, match="astype"):
        op(np.arange(3))


def test_an_operator_of_several_inputs_keeps_the_contract():
    @elementwise(
        derivative=(
            lambda b, output, rate: rate * b * output,
            lambda a, output, rate: rate * a * output,
            None,
        ),
        domain=[(-1, 1), (0, 1), (1, 2)],
    )
    def growth(a, b, mask, *, rate: Annotated[float, Param("Per step.", min=0)] = 1.0):
        return math.exp(rate * a * b) if mask > 0 else 0

    check_op("growth")
    assert growth.prop.scalar_function(1.0, 2.0, 1.0, rate=0.5) == math.e
    a, b = np.linspace(-1, 1, 7 * 3001).reshape(7, 1, 3001), np.linspace(0, 1, 3).reshape(3, 1)
    np.testing.assert_allclose(growth(a, b, np.ones(1), rate=2), np.exp(2 * a * b), rtol=1e-14)
    assert len(growth.prop._value.loop(a.dtype).dispatcher.signatures) == 1
    graph = growth(sym.var("a"), sym.var("b"), sym.var("mask"))
    assert graph.infer_shape(a=(2, 1), b=(3,), mask=(1,))[1] == [(2, 3)]
    assert graph.infer_shape_partial(a=(2, 1))[0][0] == (2, 1)
    with pytest.raises(ophost.ShapeError, match="cannot broadcast"):
        growth(np.ones(2), np.ones(3), np.ones(1))
    with pytest.raises(ophost.DTypeError, match="mask"):
        growth(np.ones(2), np.ones(2), np.ones(2, np.int8))
    with pytest.raises(ophost.ParameterError, match="at least 0"):
        growth(a, a, a, rate=-1)


def test_the_samples_show_a_derivative_that_forgets_a_parameter():
    @elementwise(derivative=lambda: 1)
    def scaled(x, *, factor=1.0):
        return factor * x

    assert scaled.prop.same_shape and scaled.prop.backward_needs == ()
    with pytest.raises(AssertionError, match="other parameters"):
        check_op("scaled")


def test_the_functions_own_exception_arrives_and_a_missing_derivative_is_an_error():
    @elementwise("checked")
    def root(x):
        if x < 0:
            raise ValueError("negative")
        return x**0.5

    with pytest.raises(ValueError, match="negative"):
        nd.checked(nd.array([4, -1]))
    x = nd.array([4])
    x.attach_grad()
    with autograd.record():
        y = root(x)
    assert y.asnumpy().tolist() == [2]
    with pytest.raises(ophost.GradientError):
        y.backward()


@given(mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=5, max_side=4))
def test_gathering_from_any_position_agrees_with_numpy(shapes):
    layout = layout_of(shapes.input_shapes, shapes.result_shape)
    for shape, strides in zip(shapes.input_shapes, layout.strides, strict=True):
        source = np.arange(math.prod(shape), dtype=np.float64)
        expected = np.broadcast_to(source.reshape(shape), shapes.result_shape).ravel()
        start = expected.size // 3
        out = np.empty(expected.size - start)
        gather(source, layout.extents, strides, start, out)
        assert out.tolist() == expected[start:].tolist()


def imports(x):
    import os

    return os.getpid()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: platform.node.size * x, "size"),
        (lambda x: x if x > 0 else None, "it returns Optional"),
        (imports, "IMPORT_NAME"),
    ],
)
def test_what_numba_cannot_compile_is_named(function, cause):
    with pytest.raises(ophost.ContractError, match=f"(?s)bad: numba cannot compile.*{cause}"):
        elementwise("bad")(function)(np.ones(2))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda *xs: 0, {}, "name each parameter"),
        (lambda: 0, {}, "at least one input"),
        (math.sin, {}, "a `def` or a lambda"),
        (lambda x, mode="a": x, {}, "float, int or bool"),
        (lambda x, outputs=1: x, {}, "cannot be named"),
        (lambda a, b: a, {"derivative": lambda a: 1}, "for each of a, b"),
        (lambda x: x, {"derivative": lambda z: 1}, "takes 'z'"),
        (lambda x: x, {"domain": (1, 2, 3)}, "domain"),
    ],
)
def test_a_bad_definition_is_refused(function, options, message):
    with pytest.raises(ophost.ContractError, match=message):
        elementwise(function, **options)


def test_it_is_cached_beside_its_file_and_works_without_one(tmp_path):
    (tmp_path / "shifts.py").write_text(
        "import ophost\n"
        "def make(amount):\n"
        "    return ophost.elementwise(f'by{amount}')(lambda x: x + amount)\n"
    )
    code = """
        import numpy as np, ophost, shifts
        x, typed = np.ones(1), {}
        exec("def twice(x): return 2 * x", typed)
        for op in (shifts.make(%d), shifts.make(%d), ophost.elementwise(typed["twice"])):
            y, stats = op(x), op.prop._value.loop(x.dtype).dispatcher.stats
            print(y[0], sum(stats.cache_hits.values()), end=" ")
    """
    cache = str(tmp_path / "cache")
    assert run_python(code % (2, 3), tmp_path, NUMBA_CACHE_DIR=cache) == "3.0 0 4.0 0 2.0 0"
    assert run_python(code % (4, 2), tmp_path, NUMBA_CACHE_DIR=cache) == "5.0 0 3.0 1 2.0 0"


def test_kernels_of_one_factory_have_cache_entries_of_their_own(tmp_path):
    (tmp_path / "factory.py").write_text(
        "import ophost\n"
        "def make(a, b):\n"
        "    inner = ophost.kernel(lambda x: a * x + b)\n"
        "    return ophost.kernel(lambda x: inner(x))\n"
    )
    code = """
        import factory
        for run in [factory.make(*pair) for pair in %s]:
            print(run(10), sum(run.dispatcher.stats.cache_hits.values()), end=" ")
    """
    runs = ([(2, 3)], [(3, 2)], [(2, 3), (3, 2), (2.0, 3)])
    printed = [run_python(code % r, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "c")) for r in runs]
    assert printed == ["23 0", "32 0", "23 1 32 1 23.0 0"]
