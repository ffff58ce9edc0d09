"""Measure rows with one library: python -m wide.measure LIBRARY MEASURE FOLDER FIRST

It reads the folder's `rows`, from number FIRST, and appends a record of each to `records`. So if a
row kills it, the number of records tells which.
"""

import faulthandler
import math
import os
import pickle
import sys
import time
import tracemalloc

import numpy as np

from wide import calls
from wide.cases import Case
from worker import times

SECONDS, LONG_CALL_SECONDS, HUNG_SECONDS = 0.003, 0.02, 60
COMPARED = 1000  # elements of each result


def _as_numpy(result):
    if hasattr(result, "asnumpy"):
        return result.asnumpy()
    return result.detach().numpy() if hasattr(result, "detach") else np.asarray(result)


def _excerpt(array):
    """Bytes, since the peers' NumPy versions cannot read each other's pickles."""
    places = np.linspace(0, array.size - 1, min(array.size, COMPARED)).astype(int)
    return np.nan_to_num(array.ravel()[places].astype(np.float64), posinf=0, neginf=0).tobytes()


def _seconds(run):
    """The quickest call, as a few calls are too few for a median to shed the stalls."""
    [warm_up] = times(run, 0, 1)
    return min(warm_up, *times(run, SECONDS, 1 if warm_up > LONG_CALL_SECONDS else 4))


def _peak_bytes(run):
    import ophost

    ophost.cpu().empty_cache()  # or else the pool would serve the call from untraced memory
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _record(row, library, measure):
    run = calls.prepare(row, library) if isinstance(row, Case) else row.make(library, *row.details)
    if run is None:
        return {}
    start = time.perf_counter()
    result = run()
    first_call = time.perf_counter() - start
    arrays = [] if result is None else [_as_numpy(x) for x in calls.listed(result)]
    record = {"sizes": [x.size for x in arrays], "excerpts": [_excerpt(x) for x in arrays]}
    del result, arrays
    if measure != "once":
        record["seconds"] = _seconds(run)
    if measure == "cold":
        record["compile"] = max(first_call - record["seconds"], 0)
    if measure == "growth":
        record["peak"] = _peak_bytes(run)
        record["elements"] = sum(record["sizes"]) + sum(math.prod(x.shape) for x in row.inputs)
    return record


def main(library, measure, folder, first):
    os.chdir(folder)
    with open("rows", "rb") as rows, open("records", "ab", buffering=0) as records:
        for row in pickle.load(rows)[int(first) :]:
            faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
            try:
                record = _record(row, library, measure)
            except Exception as error:  # whatever a library raises, it only loses this row
                lines = str(error).strip().splitlines() or [""]
                record = {"error": f"{type(error).__name__}: {lines[-1][:200]}"}
            records.write(pickle.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
