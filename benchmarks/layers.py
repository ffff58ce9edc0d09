"""The layers between convolutions: each one's time, and the bytes a second that it moves.

The bytes are those of the inputs and the outputs, each counted once. Arguments choose the rows
whose names contain one of them.
"""

import functools
import math
import statistics
import sys
import time

import numpy as np

import ophost as mx
from ophost import autograd, nd, sym

IMAGES = [(16, 64, 112, 112), (3, 37, 45, 51)]


def seconds(run):
    """The best median of three rounds."""
    run()
    medians = []
    for _ in range(3):
        times, end = [], time.perf_counter() + 0.05
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return min(medians)


@functools.lru_cache(maxsize=8)
def array(shape, number=0, dtype="float32"):
    values = np.random.default_rng(number).random(shape, np.float32) * 4 + 0.1
    return nd.array(values.astype(dtype), dtype=dtype)


def nbytes(arrays):
    arrays = arrays if isinstance(arrays, list | tuple) else [arrays]
    return sum(each.size * np.dtype(each.dtype).itemsize for each in arrays)


def forward(function, *inputs):
    return lambda: function(*inputs), nbytes(inputs) + nbytes(function(*inputs))


def backward(function, data):
    """It reads the incoming gradient and one kept array, and writes a gradient."""
    data = data.copy()
    data.attach_grad()
    with autograd.record():
        out = function(data)
    head = array(out.shape, 1)
    return lambda: out.backward(head, retain_graph=True), nbytes([head, out, data])


def unary_rows():
    yield from ((name, getattr(nd, name)) for name in ("exp", "log", "sqrt"))
    yield "clip", lambda x: nd.clip(x, 1, 3)
    for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
        yield kind, functools.partial(nd.Activation, act_type=kind)


def image_rows(shape):
    """Each row's name, and a function that gives its call and its bytes."""
    (batch, channels, height, width), x, y = shape, array(shape), array(shape, 1)
    pixels, last = (batch * channels // 3, height, width), (batch, height, width, channels)

    def row(name, function, *inputs):
        return name, lambda: forward(function, *inputs)

    for name, function in unary_rows():
        yield row(name, function, x)
        yield f"{name}, backward", functools.partial(backward, function, x)
    for name in ("add", "sub", "mul", "div", "maximum", "minimum"):
        yield row(name, getattr(nd, f"broadcast_{name}"), x, y)
    yield row("mul by a number", lambda x: x * 0.5, x)
    yield row("mul by channel", nd.broadcast_mul, x, array((channels, 1, 1)))
    yield row("mul by channel, 3 last", nd.broadcast_mul, array((*pixels, 3)), array((3,)))
    yield row("add_n of 3", nd.add_n, x, y, array(shape, 2))
    for name in ("sum", "mean", "max", "min"):
        for axis in ((), (2, 3), (0, 2, 3), (1,)):
            yield row(
                f"{name} over {axis or 'all'}", functools.partial(getattr(nd, name), axis=axis), x
            )
    yield row("Concat", nd.concat, x, y)
    yield row(
        "Concat, channels last", functools.partial(nd.concat, dim=3), array(last), array(last, 1)
    )
    yield row(
        "Concat, 3 + 1 last",
        functools.partial(nd.concat, dim=3),
        array((*pixels, 3)),
        array((*pixels, 1)),
    )
    yield row("split, channels last", lambda x: nd.split(x, 2, axis=3), array((*last[:3], 24)))
    for axes in ((0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1, 3), (3, 2, 1, 0)):
        yield row(f"transpose {axes}", functools.partial(nd.transpose, axes=axes), x)
    yield row(
        "transpose to 3 last",
        lambda x: x.transpose((0, 2, 3, 1)),
        array((pixels[0], 3, height, width)),
    )
    yield row("transpose from 3 last", lambda x: x.transpose((0, 3, 1, 2)), array((*pixels, 3)))
    yield row("copy", nd.identity, x)
    yield row("cast from uint8", lambda x: nd.cast(x, "float32"), array(shape, dtype="uint8"))
    yield row("cast to float16", lambda x: nd.cast(x, "float16"), x)
    yield row(
        "UpSampling", lambda x: nd.UpSampling(x, scale=2, sample_type="nearest"), x[: min(batch, 4)]
    )
    for name, net in chains():
        for passes in (True, False):
            label = f"{name}, {'fused' if passes else 'passes off'}"
            yield label, functools.partial(bound, net, passes, x, y)


@mx.elementwise
def swish(x):
    return x / (1 + math.exp(-x))


def chains():
    x, y = sym.Variable("x"), sym.Variable("y")
    yield "(x - 127.5) * 0.0078", (x - 127.5) * 0.0078
    yield "relu(x + y)", sym.relu(x + y)
    yield "tanh(x) * sigmoid(y) + x", sym.tanh(x) * sym.sigmoid(y) + x
    yield "swish(x * 2 + y) - 1, an author's", swish(x * 2 + y) - 1


def bound(net, passes, x, y):
    mx.current_host().passes = passes
    inputs = {name: {"x": x, "y": y}[name] for name in net.list_arguments()}
    return net.bind(mx.cpu(), inputs).forward, nbytes([*inputs.values(), x])


def rows():
    layouts = [(256, 1000), (37, 1501), (65536, 2), (8732, 10), (8732, 21), (2, 21, 129, 127)]
    for shape in layouts:
        for name in ("softmax", "log_softmax"):
            function = functools.partial(getattr(nd, name), axis=1)
            yield name, shape, functools.partial(forward, function, array(shape))
            yield f"{name}, backward", shape, functools.partial(backward, function, array(shape))
    for shape in IMAGES:
        yield from ((name, shape, make) for name, make in image_rows(shape))


def main():
    print("| Row | Shape | µs | GB/s |\n| --- | --- | --- | --- |")
    for name, shape, make in rows():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            run, moved = make()
            taken = seconds(run)
            print(f"| {name} | {shape} | {taken * 1e6:.0f} | {moved / taken / 1e9:.1f} |")


if __name__ == "__main__":
    main()
