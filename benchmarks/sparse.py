"""Time sparse training steps and products with one library, under that library's own Python.

    python benchmarks/sparse.py ophost|mxnet|scipy|torch [--check]

`--check` runs each row once on small arrays, and prints a checksum in place of its time.
"""

import itertools
import statistics
import sys
import time

import numpy as np

IS_CHECK = "--check" in sys.argv
TABLES = (100, 1000) if IS_CHECK else (10_000, 10_000_000)
SECONDS = 0.15  # for each row
BATCH, WIDTH, RATE = 1024, 16, 0.01
# The matrix's rows, columns and values in each row, and the width of the dense operand.
PRODUCTS = [(1024, 100_000, 100, 1), (1024, 100_000, 100, 16), (4096, 4096, 40, 64)]
PRODUCTS += [(512, 1_000_000, 40, 32), (20_000, 20_000, 20, 128)]
if IS_CHECK:
    PRODUCTS = [(8, 50, 5, 1), (8, 50, 5, 16)]


def batches(rows):
    """Many, so that a large table's rows are not all in the cache."""
    return np.random.default_rng(0).integers(0, rows, (256, BATCH))


def operands(rows, columns, each, width, transposed):
    rng, band = np.random.default_rng(0), columns // each
    indices = (rng.integers(0, band, (rows, each)) + band * np.arange(each)).ravel()
    parts = rng.random(rows * each, np.float32), indices, np.arange(rows + 1) * each
    return parts, rng.random((rows if transposed else columns, width), np.float32)


class Mx:
    """MXNet, or ophost. A row is a function to time, which returns an array to be summed."""

    def __init__(self, name):
        self.mx = __import__(name)

    def steps(self, rows, rule):
        mx, nd = self.mx, self.mx.nd
        sizes = {"input_dim": rows, "output_dim": WIDTH}
        ids = itertools.cycle([nd.array(batch, dtype="int32") for batch in batches(rows)])
        weight, head = nd.ones((rows, WIDTH)), nd.ones((BATCH, WIDTH))
        states = [nd.zeros((rows, WIDTH)) for _ in range(2 if rule == "adam" else 0)]
        weight.attach_grad(stype="row_sparse")
        grad, update = weight.grad, getattr(nd, f"{rule}_update")
        net = mx.sym.contrib.SparseEmbedding(mx.sym.var("ids"), mx.sym.var("w"), **sizes)
        arrays = {"ids": nd.zeros(BATCH, dtype="int32"), "w": weight}
        executor = net.bind(mx.cpu(), arrays, {"w": grad}, {"ids": "null", "w": "write"})

        def finish():
            update(weight, grad, *states, lr=RATE, out=weight).wait_to_read()
            return weight

        def eager():
            with mx.autograd.record():
                vectors = nd.contrib.SparseEmbedding(next(ids), weight, **sizes)
            vectors.backward(head)
            return finish()

        def bound():
            executor.forward(is_train=True, ids=next(ids))
            executor.backward(head)
            return finish()

        return {"eager": eager, "bound": bound}

    def matrix(self, parts, shape):
        matrix = self.mx.nd.sparse.csr_matrix(parts, shape=shape)
        matrix.wait_to_read()
        return matrix

    def product(self, dense, transposed):
        nd, table = self.mx.nd, self.mx.nd.array(dense)

        def run(matrix):
            result = nd.dot(matrix, table, transpose_a=transposed)
            result.wait_to_read()
            return result

        return run

    def total(self, array):
        return array.asnumpy().sum()


class Torch:
    def __init__(self, name):
        self.torch = __import__(name)

    def steps(self, rows, rule):
        torch = self.torch
        ids, head = itertools.cycle(list(torch.from_numpy(batches(rows)))), torch.ones(BATCH, WIDTH)
        weight = torch.ones(rows, WIDTH, requires_grad=True)
        optimizer = (torch.optim.SparseAdam if rule == "adam" else torch.optim.SGD)([weight], RATE)

        def eager():
            weight.grad = None
            torch.nn.functional.embedding(next(ids), weight, sparse=True).backward(head)
            optimizer.step()
            return weight

        return {"eager": eager}

    def matrix(self, parts, shape):
        return self.torch.sparse_csr_tensor(*map(self.torch.from_numpy, parts[::-1]), shape)

    def product(self, dense, transposed):
        table = self.torch.from_numpy(dense)
        return lambda matrix: (matrix.t() if transposed else matrix) @ table

    def total(self, array):
        return array.detach().sum().item()


class SciPy:
    def __init__(self, name):
        self.sparse = __import__("scipy.sparse").sparse

    def steps(self, rows, rule):
        return {}

    def matrix(self, parts, shape):
        return self.sparse.csr_matrix(parts, shape=shape)

    def product(self, dense, transposed):
        return lambda matrix: (matrix.T if transposed else matrix) @ dense

    def total(self, array):
        return array.sum()


def report(library, name, run, prepare=tuple):
    """Print the median time of `run(*prepare())`, without that of `prepare`."""
    if IS_CHECK:
        print(f"{name:64} {library.total(run(*prepare())):12.2f}")
        return
    run(*prepare())
    samples, deadline = [], time.perf_counter() + SECONDS
    while len(samples) < 5 or time.perf_counter() < deadline:
        arguments = prepare()
        start = time.perf_counter()
        run(*arguments)
        samples.append(time.perf_counter() - start)
    print(f"{name:64} {statistics.median(samples) * 1e6:12.1f} us", flush=True)


def report_product(library, sizes, transposed):
    parts, dense = operands(*sizes, transposed)
    run, matrix = library.product(dense, transposed), library.matrix(parts, sizes[:2])
    name = "csr {}x{}, {} a row, by {} columns".format(*sizes)
    report(library, f"{name}{', transposed' * transposed}", run, lambda: [matrix])
    if transposed:  # ophost checks a matrix and ranks its columns only once
        report(library, f"{name}, transposed, new", run, lambda: [library.matrix(parts, sizes[:2])])


def main(name):
    library = {"ophost": Mx, "mxnet": Mx, "torch": Torch, "scipy": SciPy}[name](name)
    for rule, rows in itertools.product(("sgd", "adam"), TABLES):
        for form, step in library.steps(rows, rule).items():
            report(library, f"embedding step, {rule}, {form}, {rows} rows", step)
    for sizes, transposed in itertools.product(PRODUCTS, (False, True)):
        report_product(library, sizes, transposed)


if __name__ == "__main__":
    main(sys.argv[1])
