"""Time rows with one library, in a process of its own: worker.py LIBRARY FOLDER ROW...

A library's module has `forms(row)`, which yields a name and two functions for each way in which it
can do the row: one to time, and one that turns its result into a list of NumPy arrays.
"""

import importlib
import pickle
import statistics
import sys
import time
from pathlib import Path

from rows import CHAIN, ROWS

WARM_UP_SECONDS, SECONDS, LEAST_CALLS = 0.05, 0.15, 5
MODULES = {"ophost": "with_mx", "MXNet": "with_mx", "PyTorch": "with_torch"}
MODULES |= {"ONNX Runtime": "with_ort", "JAX": "with_jax", "limit": "limits"}
MODULES |= {"NumPy": "with_numpy", "bridge": "with_torch_bridge"}


def times(run, seconds, least):
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return samples


def main(library, folder, *keys):
    module = importlib.import_module(MODULES[library])
    found = {}
    for key in keys:
        row = ROWS[key]
        for form, run, to_arrays in module.forms(row, library, Path(folder)):
            arrays = to_arrays(run())
            times(run, WARM_UP_SECONDS, 1)
            seconds = statistics.median(times(run, SECONDS, LEAST_CALLS))
            # As lists of bytes, since the peers' NumPy versions cannot read each other's pickles.
            plain = [(x.tobytes(), x.dtype.name) for x in arrays]
            found[key, form] = (seconds / (CHAIN if row.group == "calls" else 1), plain)
    Path(folder, f"{library}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
