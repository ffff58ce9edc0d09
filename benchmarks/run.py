"""Time ophost beside its peers, and print the tables as Markdown. docs/speed.md has the method."""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import peers
from rows import BRIDGE, GROUPS, ROWS

HERE = Path(__file__).parent
LIMITS = ("memory", "FMA")
NO_PEERS = ("ophost", BRIDGE, *LIMITS)


def run_worker(library, python, keys, folder, bind):
    # OpenMP peers stall when two threads share a core, so alternate rounds pin them.
    settings = {"OMP_PROC_BIND": "true"} if bind and library in ("MXNet", "PyTorch") else {}
    command = [python, "-W", "ignore", HERE / "worker.py", library, folder, *keys]
    subprocess.run(command, env=os.environ | settings, check=True)
    found = pickle.loads(Path(folder, f"{library}.pickle").read_bytes())
    for (key, form), (seconds, plain) in found.items():
        yield key, form, seconds, [np.frombuffer(*array) for array in plain]


def agreement(theirs, ours):
    """The least share, over the result arrays, of elements that match."""
    shares = []
    for found, expected in zip(theirs, ours, strict=True):
        if found.size != expected.size:
            return 0
        scale = np.abs(expected).max(initial=0)
        slack = 1 if expected.dtype.kind in "iu" else 1e-3 * scale
        shares.append(np.mean(np.abs(found.astype(np.float64) - expected) <= slack))
    return min(shares)


def measure(keys, pythons, rounds):
    """For each row, the best of the rounds' medians of each form whose results match ours."""
    best, ours, differing = defaultdict(dict), {}, set()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            for library, python in pythons.items():
                print(f"Round {number + 1} of {rounds}: {library}", file=sys.stderr)
                for key, form, seconds, arrays in run_worker(
                    library, python, keys, folder, number % 2
                ):
                    ours.setdefault(key, arrays)
                    if arrays and (share := agreement(arrays, ours[key])) < ROWS[key].agreement:
                        differing.add(f"{form} is left out of {key}: {share:.1%} of results match.")
                    else:
                        best[key][form] = min(seconds, best[key].get(form, seconds))
    return best, sorted(differing)


def figure(number):
    return np.format_float_positional(number, precision=3, fractional=False, trim="-")


def calls_table(rows, best):
    forms = list(dict.fromkeys(form for row in rows for form in best[row.key]))
    yield ["µs a call", *forms]
    for row in rows:
        times = best[row.key]
        yield [row.label, *(figure(times[f] * 1e6) if f in times else "none" for f in forms)]


def operators_table(rows, best):
    unit, scale = ("µs", 1e6) if rows[0].group == "small" else ("ms", 1e3)
    yield ["Row", "Work", f"ophost, {unit}", f"Fastest peer, {unit}", "Ratio", "Share of limit"]
    ratios = []
    for row in rows:
        times = best[row.key]
        others = {form: t for form, t in times.items() if form not in NO_PEERS}
        own, peer = times["ophost"], min(others, key=others.get, default=None)
        limit = max((form for form in LIMITS if form in times), key=times.get, default=None)
        share = f"{times[limit] / own:.0%} ({limit})" if limit else ""
        versus = ["none", ""]
        if peer:
            ratios.append(times[peer] / own)
            versus = [f"{figure(times[peer] * scale)} {peer}", f"{ratios[-1]:.2f}"]
        yield [row.label, row.work, figure(own * scale), *versus, share]
    if ratios:
        yield ["**Geometric mean**", "", "", "", f"**{statistics.geometric_mean(ratios):.2f}**", ""]


def bridge_table(rows, best):
    yield ["Row", "Work", f"{BRIDGE}, ms", "torchvision, ms", "Ratio"]
    for row in rows:
        own, theirs = best[row.key][BRIDGE], best[row.key]["PyTorch"]
        yield [
            row.label,
            row.work,
            figure(own * 1e3),
            figure(theirs * 1e3),
            f"{theirs / own:.2f}",
        ]


def print_table(title, lines):
    header = next(lines)
    print(f"\n### {title}\n")
    for line in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(line)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run the rows whose 'group: label' has one of these"
    )
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--peers", nargs="*", default=list(peers.REQUIREMENTS), metavar="PEER")
    parser.add_argument("--json", type=Path, help="also save every time, in seconds, here")
    options = parser.parse_args()
    keys = [key for key in ROWS if not options.words or any(word in key for word in options.words)]
    if not keys:
        parser.error(f"no row matches; the groups are {', '.join(GROUPS)}")

    found = {peer: peers.python_of(peer) for peer in options.peers}
    pythons = dict.fromkeys(("ophost", "limit", "NumPy"), sys.executable)
    best, notes = measure(keys, pythons | {k: v for k, v in found.items() if v}, options.rounds)
    for group, rows in GROUPS.items():
        if rows := [row for row in rows if row.key in keys]:
            print_table(group, (calls_table if group == "calls" else operators_table)(rows, best))
    if bridged := [ROWS[key] for key in keys if {BRIDGE, "PyTorch"} <= best[key].keys()]:
        print_table("from PyTorch", bridge_table(bridged, best))
    notes += [
        f"{peer} is absent: it cannot be installed here." for peer in found if not found[peer]
    ]
    print("", *notes, sep="\n")
    if options.json:
        options.json.write_text(json.dumps(best, indent=1))


if __name__ == "__main__":
    main()
