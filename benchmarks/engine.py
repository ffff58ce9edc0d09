"""The engine: the cost of a push, overlap of waiting operators, and of branches that compute."""

import asyncio
import functools
import operator
import time

import ophost as mx
from ophost import engine, nd, sym

PUSHES = 100_000
WAIT = 0.05


@mx.register("wait_a_while")
class WaitAWhile(mx.ArrayOp):
    async def forward(self, data):
        await asyncio.sleep(WAIT)
        return data + 1


def best(function, repeats):
    """The shortest of some runs, in seconds, after one to warm up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def pushes(count):
    variables = [engine.new_variable() for _ in range(count)]
    for number in range(PUSHES):
        engine.push(int, write=variables[number % count])
    engine.wait_for_all()


def waiting_operators():
    x = nd.ones(4)
    graph = functools.reduce(operator.add, [sym.wait_a_while(sym.var("x") * n) for n in range(8)])
    yield "eagerly", lambda: nd.add_n(*[nd.wait_a_while(x) for _ in range(8)])
    yield "in a graph", graph.bind(mx.cpu(), {"x": x}).forward


def branch(batch, width):
    """The forward pass of eight dense layers, on arrays of its own."""
    symbol = sym.var("data")
    for _ in range(8):
        symbol = sym.tanh(sym.FullyConnected(symbol, num_hidden=width))
    executor = symbol.simple_bind(mx.cpu(), grad_req="null", data=(batch, width))
    for array in executor.arg_arrays:
        array[:] = 1 / width
    return executor.forward


def in_turn(first, second):
    first()
    second()


def side_by_side(first, second):
    done = engine.new_variable()
    engine.push(first, write=done)
    second()
    engine.wait_for_var(done)


def main():
    print("| Pushes on | µs each, until done |\n| --- | --- |")
    for count in (1, 64):
        seconds = best(functools.partial(pushes, count), 3)
        print(f"| {count} variables | {seconds / PUSHES * 1e6:.1f} |")

    print(f"\n| 8 operators that wait {WAIT * 1e3:.0f} ms | ms |\n| --- | --- |")
    for label, function in waiting_operators():
        print(f"| {label} | {best(function, 5) * 1e3:.1f} |")

    print("\n| Two branches: batch, width | In turn, µs | On two threads |\n| --- | --- | --- |")
    for batch, width in ((1, 16), (1, 256), (16, 64), (64, 128), (256, 256)):
        pair = branch(batch, width), branch(batch, width)
        one, two = (best(functools.partial(way, *pair), 200) for way in (in_turn, side_by_side))
        print(f"| {batch}, {width} | {one * 1e6:.0f} | {two * 1e6:.0f} |")


if __name__ == "__main__":
    main()
