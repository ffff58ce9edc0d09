"""ResNet-18 training on one and on two single-threaded ranks, and an estimate for up to 64.

Needs plugins/ophost-mpi, with `mpiexec` beside the interpreter.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import ophost as mx
from networks import resnet18
from ophost.training.rank_sync import BUCKET_BYTES

BATCH = (16, 3, 112, 112)
WARM_UP = 3
# Assumed, not measured: bytes a second, and seconds for one message.
LINKS = {
    "1 Gbit/s": (1e9 / 8, 50e-6),
    "10 Gbit/s": (1e10 / 8, 20e-6),
    "100 Gbit/s": (1e11 / 8, 2e-6),
}


def train(steps):
    """On each rank. Rank 0 prints the median seconds of a step and of backward, and the sizes."""
    kv = mx.kv.create("dist_sync")
    module = mx.mod.Module(mx.sym.SoftmaxOutput(resnet18(mx), name="softmax"))
    module.bind([("data", BATCH)], [("softmax_label", BATCH[:1])])
    module.init_params(mx.init.Xavier())
    module.init_optimizer(kv, "sgd", {"learning_rate": 0.01, "momentum": 0.9})
    rng = np.random.default_rng(kv.rank)
    images, labels = rng.normal(size=BATCH), rng.integers(1000, size=BATCH[0])
    batch = mx.io.DataBatch([mx.nd.array(images)], [mx.nd.array(labels)])
    whole, backward = [], []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        module.forward(batch)
        middle = time.perf_counter()
        module.backward()
        backward.append(time.perf_counter() - middle)
        module.update()
        whole.append(time.perf_counter() - start)
    if kv.rank == 0:
        step, backward = (statistics.median(each[WARM_UP:]) for each in (whole, backward))
        print(json.dumps({"step": step, "backward": backward, "buckets": bucket_sizes(module)}))


def bucket_sizes(module):
    """The bytes of each message, as the gradients fill them from the last layer on."""
    sizes = [0]
    for weight in reversed(module.get_params()[0].values()):
        if sizes[-1] >= BUCKET_BYTES:
            sizes.append(0)
        sizes[-1] += weight.asnumpy().nbytes
    return sizes


def measured(ranks, steps):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)]
    mpiexec += ["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    threads = dict.fromkeys(["OPHOST_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "1")
    loopback = {"UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    command = [*mpiexec, sys.executable, __file__, "--as-rank", "--steps", str(steps)]
    output = subprocess.check_output(command, env=os.environ | threads | loopback, text=True)
    return json.loads(output.splitlines()[-1])


def estimated_speedup(one, two, ranks, bandwidth, latency):
    """A ring all-reduce of each bucket, one rank to a machine. Backward hides all but the last."""
    times = [2 * (ranks - 1) * (size / ranks / bandwidth + latency) for size in one["buckets"]]
    exposed = max(math.fsum(times[:-1]) - one["backward"], 0) + times[-1]
    # A step on two ranks already includes the copies to and from shared memory.
    return ranks * one["step"] / (max(one["step"], two["step"]) + exposed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return train(options.steps)

    one, two = (measured(ranks, options.steps) for ranks in (1, 2))
    print("| Ranks | Step, ms | Backward, ms | Images a second | Speed-up |\n" + "| --- " * 5 + "|")
    for ranks, run in enumerate((one, two), 1):
        rate, speedup = ranks * BATCH[0] / run["step"], ranks * one["step"] / run["step"]
        times = f"{run['step'] * 1e3:.0f} | {run['backward'] * 1e3:.0f}"
        print(f"| {ranks} | {times} | {rate:.1f} | {speedup:.2f} |")
    sizes = ", ".join(f"{size / 1e6:.1f}" for size in one["buckets"])
    print(f"\nEach step sums {sum(one['buckets']) / 1e6:.1f} MB, in messages of {sizes} MB.\n")
    print("An estimate, not a measurement, of the speed-up with one rank on each machine:\n")
    titles = (f"{name}, {latency * 1e6:.0f} µs" for name, (_, latency) in LINKS.items())
    print("| Ranks |", " | ".join(titles), "|\n" + "| --- " * (len(LINKS) + 1) + "|")
    for ranks in (2, 4, 8, 16, 32, 64):
        cells = (f"{estimated_speedup(one, two, ranks, *link):.1f}" for link in LINKS.values())
        print(f"| {ranks} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
