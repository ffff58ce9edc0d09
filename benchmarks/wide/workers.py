"""Run rows in a library's own process, and carry on past any row that kills it."""

import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from run import agreement

BENCHMARKS = Path(__file__).parent.parent
LEAST_AGREEMENT = 0.99  # ties, and values on the edge of a step, may fall either way


def _read(path):
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def records_of(rows, library, python, measure, settings=None):
    """Each row's record, by key. It is empty if the library lacks the row, or has an "error"."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows").write_bytes(pickle.dumps(rows))
        path, records = Path(folder, "records"), []
        path.touch()
        while len(records) < len(rows):
            command = [python, "-W", "ignore", "-m", "wide.measure", library, measure, folder]
            ended = subprocess.run(
                [*command, str(len(records))],
                cwd=BENCHMARKS,
                env=os.environ | (settings or {}),
                capture_output=True,
                text=True,
                errors="replace",
            )
            records = list(_read(path))
            if len(records) < len(rows):
                if "\nModuleNotFoundError" in ended.stderr:  # no row's fault, so all would fail
                    raise RuntimeError(f"{library}'s worker cannot start:\n{ended.stderr}")
                cause = "hung" if "Timeout (" in ended.stderr else f"died ({ended.returncode})"
                records.append({"error": f"its worker {cause}"})
                with path.open("ab") as file:
                    pickle.dump(records[-1], file)
    return {row.key: record for row, record in zip(rows, records, strict=True)}


def differs(row, theirs, ours):
    if theirs["sizes"] != ours["sizes"]:
        return True
    if row.is_random or not any(ours["sizes"]):
        return False
    found, expected = ([np.frombuffer(x) for x in r["excerpts"] if x] for r in (theirs, ours))
    return agreement(found, expected) < LEAST_AGREEMENT
