"""Operators under jit, grad, vmap and JAX's loops."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import ophost_jax
import pytest
from numpy.testing import assert_array_equal
from ophost_jax import ops

import ophost
from ophost import nd

X = np.array([3, -1, 2], np.float32)


def square(x):
    return ops.Custom(x, op_type="square")


@pytest.fixture(params=["classic", "array", "composite"])
def squared(request):
    @ophost.register("array")
    class Array(ophost.ArrayOp):
        def forward(self, data):
            return data * data

        def backward(self, grad, data):
            return 2 * data * grad

    ophost.composite("composite")(lambda data: nd.Custom(data, op_type="square") * 1)
    return square if request.param == "classic" else getattr(ops, request.param)


def in_new_process(script, **environment):
    path = os.pathsep.join([str(Path(ophost_jax.__file__).parents[1]), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


def test_value_and_gradient(squared, run):
    value, grad = run(jax.value_and_grad(lambda x: squared(squared(x)).sum()))(X)
    assert value == 98
    assert_array_equal(grad, 4 * X**3)
    assert run(jax.grad(lambda x: squared(x)[0]))(3.0) == 6


def test_vmap_along_any_axis_equals_a_loop(run):
    batch = jnp.arange(24.0).reshape(2, 4, 3) % 7
    weight = jnp.arange(15.0).reshape(5, 3)

    def layer(x, w):
        return ops.FullyConnected(ops.ranked(x[0]) + x, w, num_hidden=5, no_bias=True)

    both = jax.value_and_grad(lambda x, w: square(layer(x, w)).sum(), (0, 1))
    mapped = run(jax.vmap(both, in_axes=(1, None)))(batch, weight)
    looped = jax.tree.map(lambda *y: jnp.stack(y), *(both(batch[:, i], weight) for i in range(4)))
    jax.tree.map(assert_array_equal, mapped, looped)
    total = run(jax.grad(lambda w: square(jax.vmap(layer, (1, None))(batch, w)).sum()))(weight)
    assert_array_equal(total, looped[1][1].sum(0))


def test_nested_and_empty_vmap(squared):
    x = jnp.arange(12.0).reshape(2, 3, 2)
    assert_array_equal(jax.vmap(jax.vmap(squared, 1, 1))(x), x * x)
    assert jax.vmap(squared)(x[:0]).shape == (0, 3, 2)


def test_jacobian_checkpoint_and_cond(squared, run):
    assert_array_equal(run(jax.jacrev(squared))(X), np.diag(2 * X))
    branch = jax.checkpoint(lambda x: jax.lax.cond(x[0] > 0, squared, jnp.negative, x).sum())
    assert_array_equal(run(jax.grad(branch))(X), 2 * X)


def test_forward_mode_is_refused(squared, run):
    with pytest.raises(TypeError, match="forward-mode"):
        run(lambda x: jax.jvp(squared, (x,), (x,)))(X)
    with pytest.raises(TypeError, match="forward-mode"):
        run(jax.jacfwd(squared))(X)


def test_forward_mode_passes_an_operator_without_a_gradient(run):
    def scaled(x):
        return x * ops.argmin(x, axis=0) * 2

    assert_array_equal(run(lambda x: jax.jvp(scaled, (x,), (x,)))(X)[1], 2 * X)


def test_second_derivatives_are_refused(squared, run):
    def first(x):
        return jax.grad(lambda x: (squared(x) * x).sum())(x).sum()

    def in_the_cotangent(weight):
        return jax.vjp(squared, X)[1](weight)[0].sum()

    for second in (jax.grad(first), jax.jacfwd(first), jax.grad(in_the_cotangent)):
        with pytest.raises(ophost.GradientError, match="no second derivative"):
            run(second)(X)


def test_only_declared_dependencies_are_saved():
    _, backward = jax.vjp(lambda x: ops.transpose(ops.tanh(x)), jnp.ones((2, 3)))
    assert [saved.shape for saved in jax.tree.leaves(backward)] == [(2, 3)]


def test_unused_outputs_and_inputs_without_a_gradient(run):
    first = run(jax.grad(lambda x: ops.split(x, num_outputs=3, axis=0)[1].sum()))
    assert first(X).tolist() == [0, 1, 0]
    taken = run(jax.grad(lambda x, ids: ops.take(x, ids).sum(), (0, 1)))(X, jnp.array([2.0, 2.0]))
    assert [grad.tolist() for grad in taken] == [[0, 0, 2], [0, 0]]


def test_a_missing_backward_is_an_error(run, raises):
    @ophost.register("one_way")
    class OneWay(ophost.ArrayOp):
        def forward(self, data):
            return data + 1

    with raises(ophost.GradientError, "one_way"):
        run(jax.grad(lambda x: ops.one_way(x).sum()))(X).block_until_ready()


def test_an_authors_error_names_the_operator_and_does_no_harm(run, raises):
    @ophost.register("picky")
    class Picky(ophost.ArrayOp):
        def forward(self, data):
            if data[0] < 0:
                raise KeyError("boom")
            return data

    picky = run(ops.picky)
    with raises(KeyError, r"boom'\n.*operator 'picky'"):
        picky(-X).block_until_ready()
    assert_array_equal(picky(X), X)


def test_a_compiled_function_stays_on_the_host_that_traced_it(squared):
    compiled = jax.jit(jax.grad(lambda x: squared(x).sum())).lower(X).compile()
    with ophost.Host():
        assert_array_equal(compiled(X), 2 * X)


def test_an_operator_may_hold_on_to_its_input(run):
    seen = []

    @ophost.register("spy")
    class Spy(ophost.ArrayOp):
        def forward(self, data):
            seen.append(data)
            return data

    spy = run(lambda x: ops.spy(x + 1) - x)
    for value in range(5):
        spy(jnp.full(50_000, value)).block_until_ready()
    assert [set(each.tolist()) for each in seen] == [{1}, {2}, {3}, {4}, {5}]


def test_a_long_loop():
    def step(_, x):
        return ops.negative(x) + 1

    assert_array_equal(jax.jit(lambda x: jax.lax.fori_loop(0, 5001, step, x))(X), 1 - X)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose the cores")
def test_large_parallel_calls_do_not_hang_on_one_core():
    in_new_process("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, jax.numpy as jnp
        from ophost_jax import ops

        step = jax.jit(lambda x: ops.negative(x + 1) + ops.negative(x @ x * 0) + ops.negative(-x))
        x = jnp.ones((500, 500))
        for _ in range(50):
            x = step(x)
        assert (x == -1).all()
    """)


def test_a_script_may_end_with_calls_still_queued():
    in_new_process("""
        import time
        import jax, jax.numpy as jnp
        import ophost
        from ophost_jax import ops

        @ophost.register("slow")
        class Slow(ophost.ArrayOp):
            def forward(self, data):
                time.sleep(0.3)
                return data

        slow, x = jax.jit(ops.slow), jnp.ones((900, 900))
        for _ in range(4):
            slow(x @ x)
    """)


def test_several_cpu_devices():
    script = """
        import jax, jax.numpy as jnp
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from ophost_jax import ops

        x, w = jnp.arange(8.0).reshape(4, 2), jnp.ones((1, 2))
        second = jax.devices()[1]
        assert ops.negative(jax.device_put(x, second)).devices() == {second}
        mesh = Mesh(jax.devices(), "rows")
        spread = jax.device_put(x, NamedSharding(mesh, P("rows")))
        for run in (jax.jit, lambda f: f):
            assert run(lambda x: ops.sum(x, axis=0))(spread).tolist() == [12, 16]

        product = jax.shard_map(
            lambda x, w: ops.broadcast_mul(x, w),
            mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"),
        )
        d_x, d_w = jax.jit(jax.grad(lambda x, w: (product(x, w) * x).sum(), (0, 1)))(x, w)
        assert (d_x == 2 * x).all() and d_w.tolist() == [[56, 84]], (d_x, d_w)
    """
    in_new_process(script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
