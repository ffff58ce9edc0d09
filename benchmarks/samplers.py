"""Time float32 uniform and normal: `python benchmarks/samplers.py ophost|torch|mxnet`."""

import argparse
import importlib
import statistics
import timeit

SIZES = (16, 10_000, 4_000_000)
ROUNDS = 7
# For each library, the statements that draw `size` uniform and normal numbers.
STATEMENTS = {
    "ophost": ("lib.random.uniform(shape=size)", "lib.random.normal(shape=size)"),
    "torch": ("lib.rand(size)", "lib.randn(size)"),
    "mxnet": (
        "lib.nd.random.uniform(shape=size).wait_to_read()",
        "lib.nd.random.normal(shape=size).wait_to_read()",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=STATEMENTS)
    name = parser.parse_args().library
    library = importlib.import_module(name)
    for sampler, statement in zip(("uniform", "normal"), STATEMENTS[name], strict=True):
        for size in SIZES:
            timer = timeit.Timer(statement, globals={"lib": library, "size": size})
            timer.timeit(3)
            number = max(3, 10_000_000 // (size + 1000))
            seconds = statistics.median(timer.repeat(ROUNDS, number)) / number
            print(f"{name:8}{sampler:8}{size:>10,}{seconds * 1e6:12.2f} us")


if __name__ == "__main__":
    main()
