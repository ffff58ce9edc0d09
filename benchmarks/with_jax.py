"""The rows for JAX, each compiled with `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rows import CHAIN, head_gradient


def _call_back(x):
    return jax.pure_callback(lambda a: np.asarray(a) * 2, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


_double = jax.custom_vjp(_call_back)
_double.defvjp(lambda x: (_call_back(x), None), lambda _, grad: (_call_back(grad),))


def _chain(p, x):
    for _ in range(CHAIN):
        x = _double(x)
    return x


def _iou(p, a, b):
    sides = jnp.minimum(a[:, None, 2:], b[:, 2:]) - jnp.maximum(a[:, None, :2], b[:, :2])
    shared = jnp.maximum(sides[..., 0], 0) * jnp.maximum(sides[..., 1], 0)
    area_a, area_b = ((x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]) for x in (a, b))
    return shared / (area_a[:, None] + area_b - shared)


def _pool(p, x):
    window = (1, 1, *p["kernel"]), (1, 1, *p["stride"]), [(n, n) for n in (0, 0, *p["pad"])]
    if p["pool_type"] == "max":
        return lax.reduce_window(x, -np.inf, lax.max, *window)
    return lax.reduce_window(x, 0.0, lax.add, *window) / np.prod(p["kernel"])


def _sketch(p, data, places, signs):
    return jnp.zeros((len(data), p["out_dim"])).at[:, places[0].astype(int)].add(data * signs)


OPS = {
    "eager call": _chain,
    "bound graph": _chain,
    "box_iou": _iou,
    "Pooling": _pool,
    "fft": lambda p, x: jnp.fft.fft(x),
    "count_sketch": _sketch,
    "quadratic": lambda p, x: (p["a"] * x + p["b"]) * x + p["c"],
    "softmax": lambda p, x: jax.nn.softmax(x),
}


def forms(row, library, folder):
    if row.op not in OPS:
        return
    inputs = [jnp.asarray(x) for x in row.inputs()]

    def forward(*arrays):
        return [OPS[row.op](row.params, *arrays)]

    def train(x, head):
        outputs, pullback = jax.vjp(forward, x)
        return [*outputs, *pullback([head])]

    if row.wrt:
        inputs.append(jnp.asarray(head_gradient(forward(*inputs)[0].shape)))
    run = jax.jit(train if row.wrt else forward)

    def to_arrays(results):
        return [np.asarray(x).view("float32") for x in results]

    yield library, lambda: jax.block_until_ready(run(*inputs)), to_arrays
