"""Fuzz a parser with atheris: `python tests/fuzz.py params|symbol|parameter [libFuzzer's flags]`.

The corpus and any failing input are kept under build/fuzz. To repeat a failure, pass its file.
"""

import random
import sys
from pathlib import Path
from types import FunctionType

import atheris

from parsers import PARSERS

HOST_PARTS = ("ophost.array", "ophost.contract", "ophost.graph")
FOLDER = Path(__file__).parent.parent / "build" / "fuzz"


def instrument():
    for name, module in list(sys.modules.items()):
        if name.startswith((*HOST_PARTS, "ophost_ops")):
            own = [x for x in vars(module).values() if getattr(x, "__module__", None) == name]
            methods = [x for cls in own if isinstance(cls, type) for x in vars(cls).values()]
            # A built-in's function may be part of a kernel, and numba cannot compile the probes.
            for function in methods + (own if name.startswith(HOST_PARTS) else []):
                if isinstance(function, FunctionType):
                    atheris.instrument_func(function)


def main(name, *flags):
    read, seeds, mutate = PARSERS[name]
    corpus = FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    instrument()

    def mutator(data, size, seed):
        rng = random.Random(seed)
        return mutate(data, rng)[:size] if rng.random() < 0.7 else atheris.Mutate(data, size)

    limits = ["-max_len=8192", "-timeout=20", "-rss_limit_mb=2048", f"-artifact_prefix={corpus}-"]
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
    atheris.Setup([sys.argv[0], *limits, *flags, *inputs], read, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
