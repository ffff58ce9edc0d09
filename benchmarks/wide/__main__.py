"""Time every operator, interface and command briefly, beside the peers that have it."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import peers
from run import print_table
from wide import interfaces, report
from wide.cases import SIZES, TENFOLD, Case
from wide.catalogue import cases_of, public_operators
from wide.processes import commands_without_row, records_of_processes
from wide.workers import differs, records_of

PEERS = ("MXNet", "NumPy", "PyTorch", "JAX")
LARGE = {"large": SIZES["large"]}


class Run:
    def __init__(self, options):
        self.options = options
        self.notes = defaultdict(list)  # for each remark, the rows that it applies to

    def is_wanted(self, key):
        words, required = self.options.words, self.options.only
        is_named = not words or any(word in key for word in words)
        return is_named and all(word in key for word in required)

    def cases(self, sizes, dtypes, every_sample):
        found = []
        for op in public_operators():
            cases = list(cases_of(op, sizes, dtypes, every_sample))
            if lacking := [size for size in sizes if all(case.size != size for case in cases)]:
                self.notes[f"No row at size {', '.join(lacking)}"].append(op)
            found += cases
        return found

    def records(self, rows, library, python, measure, settings=None):
        """Those of the rows that ran."""
        measure = "once" if self.options.once else measure
        return self.ran(records_of(rows, library, python, measure, settings), library)

    def ran(self, records, library):
        for key, record in records.items():
            if error := record.get("error"):
                # A peer refuses many calls, each in its own words.
                cause = error if library == "ophost" or "its worker" in error else "it refuses"
                self.notes[f"{library} is absent, as {cause}"].append(key)
        return {key: record for key, record in records.items() if record and "error" not in record}

    def pythons(self):
        found = {"ophost": sys.executable}
        for peer in self.options.peers:
            if python := sys.executable if peer == "NumPy" else peers.python_of(peer):
                found[peer] = python
            else:
                self.notes["Cannot be installed here"].append(peer)
        return found

    def best_times(self, rows, pythons):
        best, ours = {row.key: {} for row in rows}, {}
        for number in range(self.options.rounds):
            for library, python in pythons.items():
                offered = [row for row in rows if _offers(library, row)]
                if library != "ophost":
                    offered = [row for row in offered if row.key in ours]
                print(f"Round {number + 1}: {library}, {len(offered)} rows", file=sys.stderr)
                # OpenMP peers stall when two threads share a core, so alternate rounds pin them.
                is_pinned = library in ("MXNet", "PyTorch") and number % 2 == 0
                settings = {"OMP_PROC_BIND": "true"} if is_pinned else {}
                records = self.records(offered, library, python, "time", settings)
                if library == "ophost":
                    ours = records
                for row in (row for row in offered if row.key in records):
                    record, times = records[row.key], best[row.key]
                    if differs(row, record, ours[row.key]):
                        self.notes[f"{library} is left out, as its results differ"].append(row.key)
                    elif seconds := record.get("seconds"):
                        times[library] = min(seconds, times.get(library, seconds))
        return best

    def speed(self):
        cases = self.cases(SIZES, ("float32", "float64"), self.options.every_sample)
        rows = [row for row in (*cases, *interfaces.ROWS) if self.is_wanted(row.key)]
        pythons = self.pythons()
        best, whole = self.best_times(rows, pythons), defaultdict(dict)
        for key, found in records_of_processes(self.is_wanted, pythons, self.options.once).items():
            for library, record in found.items():
                if self.ran({key: record}, library):
                    whole[key][library] = record.get("seconds")
        self.notes["No row"] += commands_without_row()
        tables = {
            "Geometric means of the peer's time over ophost's": report.summary(rows, best),
            "The worst rows against MXNet": report.worst(rows, best, against_mxnet=True),
            "The worst rows against the fastest peer": report.worst(rows, best, False),
            "Whole processes": report.processes(whole),
        }
        return best | whole, tables

    def cold(self):
        """Each operator gets a process and an empty cache, so it pays for numba's start-up too."""
        seconds = {}
        for op in filter(self.is_wanted, public_operators()):
            print(op, file=sys.stderr)
            rows = [*cases_of(op, {"tiny": None}, ["float32"], every_sample=True)]
            rows += cases_of(op, LARGE, ["float32"])
            with tempfile.TemporaryDirectory() as cache:
                settings = {"NUMBA_CACHE_DIR": cache}
                records = self.records(rows, "ophost", sys.executable, "cold", settings)
            seconds[op] = {"tiny": 0, "large": 0}
            for row in rows:
                seconds[op][row.size] += records.get(row.key, {}).get("compile", 0)
        return seconds, {"The longest compile times": report.cold(seconds)}

    def growth(self):
        cases = self.cases(LARGE | TENFOLD, ["float32"], self.options.every_sample)
        rows = [case for case in cases if self.is_wanted(_sizeless(case))]
        records, pairs = self.records(rows, "ophost", sys.executable, "growth"), defaultdict(list)
        for row in rows:
            if "peak" in records.get(row.key, ()):
                pairs[_sizeless(row)].append(records[row.key])
        factors = {key: _growth(*pair) for key, pair in pairs.items() if len(pair) == 2}
        title = f"Of {len(factors)} rows, those that grow faster than their inputs and outputs"
        return factors, {title: report.growth(factors)}


def _offers(library, row):
    return library != "JAX" if isinstance(row, Case) else library in row.libraries


def _sizeless(case):
    return case.key.replace(f" {case.size} ", " ")


def _growth(large, tenfold):
    factors = {name: tenfold[name] / large[name] for name in ("elements", "seconds", "peak")}
    return factors | {"bytes": tenfold["peak"]}


def _print_notes(notes):
    """Each row by its first word, which is its operator. The JSON has them in full."""
    for remark, keys in notes.items():
        counts = defaultdict(int)
        for key in dict.fromkeys(keys):
            counts[key if ":" in key else key.split()[0]] += 1
        if counts:
            names = (f"{name} ({count})" if count > 1 else name for name, count in counts.items())
            print(f"\n{remark}: {', '.join(names)}.")


def main():
    parser = argparse.ArgumentParser(prog="python -m wide", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run the rows whose name, as 'sum large float32 train', has one")
    add("--only", nargs="+", default=[], metavar="WORD", help="and which has all of these")
    add("--peers", nargs="*", default=PEERS, choices=PEERS, metavar="PEER")
    add("--rounds", type=int, default=1)
    add("--every-sample", action="store_true", help="scale all samples, not just the first")
    add("--once", action="store_true", help="call each row once and compare, but time nothing")
    add("--json", type=Path, help="also save every figure (times in seconds) and note here")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--cold", action="store_true", help="each operator's compile time, with an empty cache")
    instead("--growth", action="store_true", help="time and memory at ten times the large size")
    options = parser.parse_args()

    run = Run(options)
    figures, tables = (run.cold if options.cold else run.growth if options.growth else run.speed)()
    if options.once:
        print("Each row was called once.")
    else:
        for title, lines in tables.items():
            print_table(title, lines)
    _print_notes(run.notes)
    if options.json:
        options.json.write_text(json.dumps({"figures": figures, "notes": run.notes}, indent=1))


if __name__ == "__main__":
    main()
