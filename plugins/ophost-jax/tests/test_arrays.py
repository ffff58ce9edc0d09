"""Dtypes, devices, arguments, and shapes that depend on the values."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ophost_jax import ops
from ophost_jax.arrays import as_input

import ophost
from ophost import nd

X = np.array([3, -1, 2, 0], np.float32)


def test_calls_are_written_as_for_nd(run):
    assert run(lambda a, b: ops.elemwise_sub(rhs=b, lhs=a))(X, X - 1).tolist() == [1] * 4
    assert run(lambda x: ops.clip(x, 0, 2))(X).tolist() == [2, 0, 2, 0]
    assert "ROIAlign" in dir(ops.contrib)
    assert {"kernel", "is_train"} <= inspect.signature(ops.Pooling).parameters.keys()


@pytest.mark.parametrize(
    "call, error, match",
    [
        (lambda x: ops.rellu(x), ophost.UnknownOperatorError, "relu"),
        (lambda x: ops.dot(x, x[:2]), ophost.ShapeError, "dot"),
        (lambda x: ops.relu([1.0]), ophost.InputError, "list"),
        (lambda x: ops.relu(nd.ones(1)), ophost.InputError, "NDArray"),
        (lambda x: ops.relu(np.ma.array(X)), ophost.DTypeError, "mask"),
        (lambda x: ops.relu(x, out=x), ophost.ParameterError, "out="),
        (lambda x: ops.clip(x, a_min=x[0], a_max=1), ophost.ParameterError, "a_min"),
    ],
)
def test_a_bad_call_is_refused_where_it_is_made(call, error, match, run):
    with pytest.raises(error, match=match):
        run(call)(jnp.asarray(X))


def test_bfloat16_is_widened(run):
    x = jnp.asarray(X + 250, jnp.bfloat16)
    assert_array_equal(run(ops.square)(x), (X + 250) ** 2, strict=True)
    grad = run(jax.grad(lambda x: ops.square(x).sum()))(x)
    assert_array_equal(grad, 2 * x, strict=True)
    _, (count,) = run(lambda x: ops.counting(x, x[:1], is_train=True))(x)
    assert (count.dtype, count[0]) == (jnp.bfloat16, 254)


def test_float16_with_a_hidden_output(run):
    def total(x):
        return ops.Dropout(x, p=0.5, is_train=True, rng_key=1).sum()

    value, grad = run(jax.value_and_grad(total))(jnp.ones(16, jnp.float16))
    assert (grad.dtype, grad.sum(), set(grad.tolist())) == (jnp.float16, value, {0, 2})


@pytest.mark.parametrize("dtype", ["complex64", "float8_e4m3fn", "float8_e5m2", "int4", "key"])
def test_an_unsupported_dtype_is_named(dtype, run):
    x = jax.random.split(jax.random.key(0)) if dtype == "key" else jnp.ones(2, dtype)
    with pytest.raises(ophost.DTypeError, match=f"relu: input 1 .* but is {dtype}"):
        run(ops.relu)(x)


def test_an_unsupported_device_is_named():
    device = SimpleNamespace(platform="gpu", name="cuda:0")
    array = SimpleNamespace(dtype=X.dtype, devices=lambda: [device])
    with pytest.raises(ophost.DeviceError, match=r"on the CPU, but is on .*cuda:0"):
        as_input(array, "input 1")


@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_results_follow_x64(x64, run):
    with jax.enable_x64(x64):
        for name in ("float", "int"):
            y = run(lambda x, name=name: ops.Cast(x, dtype=f"{name}64"))(X)
            assert_array_equal(y, X.astype(f"{name}{64 if x64 else 32}"), strict=True)
        grad = run(jax.grad(lambda x: ops.Cast(x, dtype="float64").sum()))(X)
        assert_array_equal(grad, np.ones_like(X), strict=True)
        ranks = run(jax.grad(lambda x: ops.ranked(x) @ jnp.arange(4.0)))(X)
        assert ranks.tolist() == [3, 0, 2, 1]


def test_integers_are_never_wrapped_to_32_bits(run, raises):
    with jax.enable_x64(False):
        with raises(ophost.DataError, "jax_enable_x64"):
            run(lambda x: ops.Cast(x * 2.0**40, dtype="int64"))(X).block_until_ready()
        with pytest.raises(ophost.DataError, match="input 1 holds 4294967296"):
            ops.negative(np.array([2**32]))


def test_subnormals_are_not_flushed(run):
    tiny = np.array([1e-40], np.float32)
    assert np.asarray(run(ops.elemwise_add)(tiny, tiny)) == tiny + tiny > 0


def test_a_result_does_not_share_a_numpy_input():
    x = np.ones(1 << 16, np.float32)
    y, backward = jax.vjp(lambda w: ops.elemwise_mul(w, x), jnp.ones(x.shape))
    x[:] = 5
    assert y.max() == backward(y)[0].max() == 1


def test_a_data_dependent_shape_needs_no_bound_outside_a_trace():
    assert [y.tolist() for y in ops.positives(X)] == [[3, 2], [0, 2]]
    assert jax.grad(lambda x: (ops.positives(x)[0] ** 2).sum())(X).tolist() == [6, 0, 4, 0]
    ophost.composite("doubled")(lambda data: nd.positives(data)[0] * 2)
    assert ops.doubled(X).tolist() == [6, 4]
    with pytest.raises(ophost.ShapeError, match="depends on the values"):
        jax.jit(ops.doubled)(X)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_a_trace_asks_for_a_bound(transform):
    with pytest.raises(ophost.ShapeError, match=r"shape of values depends .* bound="):
        transform(ops.positives)(X)


@pytest.mark.parametrize("bound", [3, (3,), {"values": 3, "indices": [3]}])
def test_a_bound_pads_the_outputs(bound, run):
    values, indices = run(lambda x: ops.positives(x, bound=bound))(X)
    assert [each.tolist() for each in values] == [[3, 2, 0], [2]]
    assert indices.trimmed().tolist() == [0, 2]
    assert indices.mask().tolist() == [True, True, False]


def test_padding_takes_no_gradient_in_a_batch(run):
    def total(x):
        values, _ = ops.positives(x, bound=4)
        return values.values @ jnp.arange(1.0, 5), values

    grads, values = run(jax.vmap(jax.grad(total, has_aux=True)))(np.stack([X, -X, 0 * X]))
    assert grads.tolist() == [[1, 0, 2, 0], [0, 1, 0, 0], [0] * 4]
    assert values.mask().sum(1).tolist() == [2, 1, 0]
    with pytest.raises(ophost.ShapeError, match="mask"):
        values.trimmed()


def test_an_output_beyond_its_bound_is_an_error(run, raises):
    with raises(ophost.ShapeError, r"bound \(1,\), but is \(2,\)"):
        jax.block_until_ready(run(lambda x: ops.positives(x, bound=1))(X))


@pytest.mark.parametrize("bound", [-1, 2.5, True, (2, 2), (), {"values": 3}])
def test_a_bad_bound_is_refused(bound):
    with pytest.raises(ophost.ParameterError, match="bound"):
        ops.positives(X, bound=bound)


def test_a_needless_bound_is_refused():
    with pytest.raises(ophost.ParameterError, match="fixed shape"):
        ops.relu(X, bound=4)


def test_the_manual_runs():
    page = Path(__file__).parents[1] / "README.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": __name__})
