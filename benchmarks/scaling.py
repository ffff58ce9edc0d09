"""The time to load, infer and bind a graph, as it grows: it should be the same for each node."""

import time

import ophost as mx


def chain(nodes):
    symbol = mx.sym.Variable("data")
    for _ in range(nodes // 5):  # a layer, its weight and bias, an activation and a shortcut
        symbol = symbol + mx.sym.relu(mx.sym.FullyConnected(symbol, num_hidden=4))
    return symbol.tojson()


def timed(function, *args, **keywords):
    start = time.perf_counter()
    return function(*args, **keywords), time.perf_counter() - start


def main():
    mx.sym.load_json(chain(10)).simple_bind(mx.cpu(), data=(2, 4))  # loads the plugins
    print("| Nodes | Load, µs a node | Infer | Bind |\n| --- | --- | --- | --- |")
    for nodes in (1_000, 10_000, 100_000):
        symbol, load = timed(mx.sym.load_json, chain(nodes))
        _, infer = timed(symbol.infer_shape, data=(2, 4))
        _, bind = timed(symbol.simple_bind, mx.cpu(), data=(2, 4))
        print(f"| {nodes:,} |", *(f"{t / nodes * 1e6:.0f} |" for t in (load, infer, bind)))


if __name__ == "__main__":
    main()
